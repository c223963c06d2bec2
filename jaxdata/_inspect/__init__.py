"""Ways to look at a Dataset, time it, check it, and hand it to Keras."""
