"""Runs the grammars of requests in sandbox processes, beside the steps."""
