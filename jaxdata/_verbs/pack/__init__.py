"""`pack`: rows of one length, each filled with several documents."""
