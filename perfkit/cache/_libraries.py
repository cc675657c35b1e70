"""What identifies an installed library: its files, and whatever has been patched into it."""

import functools
import hashlib
import importlib.metadata
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perfkit.cache import _access, _policy

_PATCHABLE = frozenset({"chex", "einops", "equinox", "flax", "jax", "optax"})
# What those import for themselves.
_DEPENDENCIES = frozenset("etils filelock flatbuffers msgpack orbax rich tensorflow tensorstore toolz yaml".split())
_WRAPPERS: dict[type, str] = {
    functools.partial: "func",
    property: "fget",
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
}


@functools.cache
def files_digest(package: str) -> str:
    """From the hashes that the installer recorded, as people rebuild under one version number."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None:
        return "no files"
    root = Path(file).parent if Path(file).stem == "__init__" else Path(file)
    digest = hashlib.blake2b(digest_size=16)
    recorded = [
        line
        for distribution in importlib.metadata.distributions(name=package, path=[str(root.parent)])
        for line in (distribution.read_text("RECORD") or "").splitlines()
        if line.startswith(root.name) and "sha256=" in line and ".dist-info/" not in line and ".pyc," not in line
    ]
    if recorded:
        digest.update("\n".join(sorted(recorded)).encode())
    else:  # An editable install, or a checkout on the path.
        for source in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            digest.update(source.relative_to(root.parent).as_posix().encode() + source.read_bytes())
    return digest.hexdigest()


def patches() -> dict[str, Any]:
    """User callables that have been assigned into a library's modules or classes."""
    return dict(sorted(_patches(), key=lambda patch: patch[0]))


def _patches() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if _policy.package_of(name) not in _PATCHABLE:
            continue
        for key, value in list(getattr(module, "__dict__", {}).items()):
            if not issubclass(type(value), type):
                if _is_users(value):
                    yield f"{name}.{key}", value
            elif vars(value).get("__module__") == name:
                yield from ((f"{name}.{key}.{part}", held) for part, held in vars(value).items() if _is_users(held))
            elif _is_foreign(vars(value).get("__module__")):
                yield f"{name}.{key}", value


def _is_users(value: Any, depth: int = 4) -> bool:
    """Whether `value` is the user's callable, or wraps one."""
    cls = type(value)
    if cls is types.FunctionType:
        if _is_foreign(value.__globals__.get("__name__")):
            return True
        inner = value.__dict__.get("__wrapped__")
    elif cls in _WRAPPERS:
        inner = getattr(value, _WRAPPERS[cls])
    elif callable(value):
        if _is_foreign(cls.__module__):
            return True
        inner = _access.own_dict(value).get("__wrapped__")
    else:
        return False
    return inner is not None and depth > 0 and _is_users(inner, depth - 1)


@functools.lru_cache(maxsize=4096)
def _is_foreign(module: Any) -> bool:
    if not isinstance(module, str) or module not in sys.modules:  # Extensions make up names for their types.
        return False
    return _policy.origin_of_module(module) is _policy.Origin.USER and _policy.package_of(module) not in _DEPENDENCIES
