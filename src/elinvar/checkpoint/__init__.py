"""Finding and reading a model's files."""
