"""Answers a file of requests. docs/formats.md describes both files."""
