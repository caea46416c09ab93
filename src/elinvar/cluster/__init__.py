"""Replicas and shards on Ray, behind the engine's and the back end's own interfaces.

Ray reads some settings when it is imported, so only `connection` may be the first to import it.
"""
