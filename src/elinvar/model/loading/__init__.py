"""From a folder to a model with packed weights, and its fingerprint."""
