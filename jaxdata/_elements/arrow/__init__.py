"""The form that records of tables take, whatever they are read from. It imports pyarrow."""
