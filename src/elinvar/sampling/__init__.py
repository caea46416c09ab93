"""A request's sampling settings, and the rules that turn them into the sampler's input."""
