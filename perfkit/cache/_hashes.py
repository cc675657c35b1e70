"""Hashes that are equal in every process."""

import hashlib
from typing import Any

import jax

from perfkit._compat import executables
from perfkit.cache import _data, _manifest
from perfkit.cache._values import Digester


def check_lowered(lowered: Any) -> None:
    if type(lowered) is not jax.stages.Lowered:
        raise TypeError(f"This takes what jax.jit(f).lower(...) returns, not a {type(lowered).__qualname__}.")


def get_hash_of_lowering(lowered_func: jax.stages.Lowered) -> str:
    """The SHA-256 of a lowered program, in hex. It covers the constants that JAX keeps out of the text."""
    if not isinstance(lowered_func, jax.stages.Lowered):
        check_lowered(lowered_func)
    return _manifest.digest_of(lowered_func.as_text(), list(map(_data.hash_array, executables.constants(lowered_func))))


def get_safe_hash_int(text: Any, algorithm: str = "md5") -> int:
    """The hash of `str(text)` by one of `hashlib`'s algorithms, as an integer."""
    choices = sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake"))
    if algorithm not in choices:
        raise ValueError(f"algorithm={algorithm!r} is not one of {', '.join(choices)}.")
    data = str(text).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.new(algorithm, data, usedforsecurity=False).digest())


def hash_fn(obj: Any) -> int:
    """A hash of `obj`'s type and attribute values, which can serve as a class's `__hash__`.

    Arrays count by content, and functions by their code, defaults and closures. An object whose state
    Python cannot read, such as a lock, counts for nothing.
    """
    return int(_data.hash_text(Digester({}, is_eager=True).digest(obj).text)[:15], 16)
