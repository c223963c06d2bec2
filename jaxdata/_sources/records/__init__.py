"""Binary records: TFRecord, ArrayRecord, fixed length, CIFAR and IDX."""
