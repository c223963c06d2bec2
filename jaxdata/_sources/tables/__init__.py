"""Tables: CSV and Parquet, on pyarrow."""
