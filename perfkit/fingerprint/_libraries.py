"""What identifies the files of an installed library."""

import functools
import hashlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from pathlib import Path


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
        for source in sorted(_sources(root)):
            with open(source, "rb", buffering=0) as stream:
                digest.update(source.removeprefix(str(root.parent)).encode() + stream.read())
    return digest.hexdigest()


def _sources(root: Path) -> Iterator[str]:
    if not root.is_dir():
        yield str(root)
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
