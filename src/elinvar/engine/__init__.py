"""Requests, the scheduler, the step, and the two fronts that run it."""
