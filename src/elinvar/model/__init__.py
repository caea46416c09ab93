"""The decoder, written once over a back end's operations, and a small file for each family."""
