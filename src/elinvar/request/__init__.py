"""Plain data that the frontend and the worker share."""
