"""What trainers call: the routes of vLLM and SGLang for adapters, new weights and pauses."""
