"""A GGUF file, presented as the Hugging Face folder that it was made from."""
