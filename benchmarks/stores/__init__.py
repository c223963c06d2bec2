"""Reading from an object store, measured on a real S3 server on loopback."""
