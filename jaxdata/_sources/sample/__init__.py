"""The sample of Fashion-MNIST that ships in the package. It needs neither tfds nor a network."""
