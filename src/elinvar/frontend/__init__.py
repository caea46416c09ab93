"""All that happens before and after the worker: inputs, submission, recovery and routing."""
