"""Hashes that are equal in every process."""

import hashlib
import types
from typing import Any

import jax

from perfkit._compat import executables
from perfkit._text import hash_text
from perfkit.cache import _access, _bytecode, _data, _manifest, _partitioning, _policy
from perfkit.cache._values import Digest, Digester, captured, is_plain_instance


def check_lowered(lowered: Any) -> None:
    if type(lowered) is not jax.stages.Lowered:
        raise TypeError(f"This takes what jax.jit(f).lower(...) returns, not a {type(lowered).__qualname__}.")


def get_hash_of_lowering(lowered_func: jax.stages.Lowered) -> str:
    """The SHA-256 of a lowered program, in hex. It covers the constants that JAX keeps out of the text."""
    if not isinstance(lowered_func, jax.stages.Lowered):
        check_lowered(lowered_func)
    constants = list(map(_data.hash_array, executables.constants(lowered_func)))
    return _manifest.digest_of(_partitioning.exact_text(lowered_func), constants)


def get_safe_hash_int(text: Any, algorithm: str = "md5") -> int:
    """The hash of `str(text)` by one of `hashlib`'s algorithms, as an integer."""
    choices = sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake"))
    if algorithm not in choices:
        raise ValueError(f"algorithm={algorithm!r} is not one of {', '.join(choices)}.")
    data = str(text).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.new(algorithm, data, usedforsecurity=False).digest())


class _ValueDigester(Digester):
    """Goes by value alone, and looks at once into what a fingerprint would read only on demand."""

    def label(self, owner: Any, name: str) -> str:
        return name

    def digest(self, value: Any) -> Digest:
        is_whole = type(value) is bool or (type(value) is float and value.is_integer())
        return super().digest(int(value) if is_whole else value)

    def _compute(self, value: Any, cls: type) -> Digest:
        if cls is dict:
            return self._join("dict", list(value.items()), ordered=False)
        if (
            cls is types.FunctionType
            and _policy.origin_of_code(value.__globals__, value.__code__) is _policy.Origin.USER
        ):
            return self._join(_bytecode.digest(value.__code__), captured(value))
        digest = super()._compute(value, cls)
        if digest.text == "opaque":
            text = repr(value)
            return Digest(_access.type_name(cls) if " at 0x" in text else text)
        return (
            self._join(digest.text, (_access.attributes(value),))
            if cls is not object and is_plain_instance(cls)
            else digest
        )


def hash_fn(obj: Any) -> int:
    """A hash of `obj`'s type and attribute values, which can serve as a class's `__hash__`.

    Equal numbers and equal dictionaries hash alike. Arrays count by content, and functions by their code,
    defaults and closures. An object whose state Python cannot read, such as a lock, counts only by its type.
    """
    return int(hash_text(_ValueDigester({}).digest(obj).text)[:15], 16)
