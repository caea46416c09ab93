"""Turns each kind of input file into rows. docs/commands.md describes the kinds."""
