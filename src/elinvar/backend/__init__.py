"""The operations that a model is written in (`base`), and their implementations."""
