"""Checks any OpenAI-compatible server for answers that depend on their neighbours."""
