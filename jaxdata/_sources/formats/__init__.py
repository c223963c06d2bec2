"""File formats: containers of records, `tf.Example`, and images."""
