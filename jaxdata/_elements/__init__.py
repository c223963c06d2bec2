"""Elements on the host: pytrees, specs, and columns that hold many elements at once."""
