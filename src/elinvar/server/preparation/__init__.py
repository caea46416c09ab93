"""Turns the bytes of a request into what its route needs, in sandbox processes and within the limits."""
