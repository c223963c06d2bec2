"""Datasets of tensorflow-datasets: found, prepared and read without TensorFlow."""
