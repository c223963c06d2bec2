"""Opens files, local or remote, and tells their damage from faults of the way to them."""
