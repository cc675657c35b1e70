"""What identifies an installed library: its files, and whatever has been patched into it."""

import functools
import hashlib
import importlib.metadata
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perfkit.cache import _policy

_PATCHABLE = frozenset({"einops", "equinox", "flax", "jax", "optax"})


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
    """User functions that have been assigned into a library's modules or classes."""
    return dict(sorted(_patches(), key=lambda patch: patch[0]))


def _patches() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if _policy.package_of(name) not in _PATCHABLE:
            continue
        for key, value in list(getattr(module, "__dict__", {}).items()):
            if type(value) is types.FunctionType:
                if _is_users(value) and not _is_plain_import(key, value):
                    yield f"{name}.{key}", value
            elif issubclass(type(value), type) and vars(value).get("__module__") == name:
                for attribute, member in vars(value).items():
                    if type(member) is types.FunctionType and _is_users(member):
                        yield f"{name}.{key}.{attribute}", member


def _is_users(function: types.FunctionType) -> bool:
    name = function.__globals__.get("__name__")
    return name is not None and _origin(name) is _policy.Origin.USER


_origin = functools.lru_cache(maxsize=4096)(_policy.origin_of_module)


def _is_plain_import(key: str, function: types.FunctionType) -> bool:
    """Libraries import functions from their own dependencies."""
    return function.__globals__.get(key) is function and _policy.is_installed(function.__code__.co_filename)
