"""Adapters and new weights: reading them, and what each request runs on. docs/training.md describes them."""
