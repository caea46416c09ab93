"""The wire protocols. Each translates requests for the engine and events for its clients."""
