"""`load` for datasets on the Hugging Face Hub that are stored as Parquet."""
