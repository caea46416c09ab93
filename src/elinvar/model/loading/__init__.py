"""From a model's files to its forward pass, with packed weights."""
