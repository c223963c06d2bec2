"""Published policies and whole recipes, made of the other ops."""
