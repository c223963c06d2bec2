"""The classic sets that only Keras hosts: boston_housing, imdb and reuters."""
