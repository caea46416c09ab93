"""Fingerprints as release 0.1.0 wrote them."""

import re


def base_of(fingerprint):
    """The start of a fingerprint, up to the model's digest. Further digests must follow it."""
    return re.match(r"(.*-[0-9a-f]{16})-[0-9a-f]{8}\.", fingerprint)[1]
