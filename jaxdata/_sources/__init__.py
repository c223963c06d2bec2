"""Where data comes from. Each entry point builds a Dataset."""
