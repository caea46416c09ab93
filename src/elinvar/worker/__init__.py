"""The worker: it builds an engine, steps it, and reports to the frontend."""
