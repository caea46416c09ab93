"""The engine: it schedules a step, runs the model, and updates the jobs."""
