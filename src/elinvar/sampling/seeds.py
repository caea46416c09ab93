"""Seeds that Elinvar makes. They are below 2**53, so that JavaScript keeps them whole."""

import hashlib
import secrets

_BITS = 53


def random_seed() -> int:
    return secrets.randbits(_BITS)


def derived_seed(seed: int, index: int) -> int:
    """The seed of sample `index`. The first keeps the request's own."""
    if index == 0:
        return seed
    digest = hashlib.blake2b(f"{seed % 2**64}:{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _BITS)
