"""`read_parquet`."""
