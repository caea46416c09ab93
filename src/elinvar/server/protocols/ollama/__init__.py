"""The ollama routes."""
