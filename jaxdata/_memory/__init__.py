"""Sources for what is already in the process: arrays, other libraries' objects, generators."""
