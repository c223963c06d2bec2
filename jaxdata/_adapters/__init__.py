"""Sources that are made from something else: arrays, Python objects, or another source."""
