"""The engine: it schedules tokens, runs the model on them, and turns the results into events."""
