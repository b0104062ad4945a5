"""Short fingerprints, by which a model knows the images that it was trained on."""

import hashlib
from collections.abc import Sequence

__all__ = ["fingerprint", "is_among"]


def fingerprint(signature: bytes) -> bytes:
    """Return the fingerprint of the image that has this `relatives.signature`."""
    return hashlib.blake2b(signature, digest_size=16).digest()


def is_among(candidates: Sequence[bytes], seen: Sequence[bytes]) -> list[bool]:
    """Return whether each fingerprint is of the same image as one of `seen`."""
    known = set(seen)
    return [candidate in known for candidate in candidates]
