"""Built-in Python models, each of which runs one format of model file."""
