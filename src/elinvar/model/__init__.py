"""Model architectures, written over the back end's operations, and the loading of their weights."""
