"""Reading and writing perfkit's own files, which other processes may be using at the same time.

A write goes to a temporary file that only the user can read, which is then renamed. A read has a size limit, and
refuses pipes and devices.
"""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".partial"


def make_private_directory(path: Path) -> None:
    """Make a directory that only the user can open. Unlike with `mkdir(parents=True)`, so are its new parents."""
    if not path.is_dir():
        if not path.parent.exists():
            make_private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


def write(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write a file atomically, so that readers see all of `data` or none. Without `replace`, the first writer wins."""
    make_private_directory(path.parent)
    descriptor, temporary = tempfile.mkstemp(suffix=TEMPORARY_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if not replace:  # Nobody will write this file again, so a power cut must not leave it empty.
                file.flush()
                os.fsync(file.fileno())
        if replace:
            os.replace(temporary, path)
        elif not path.exists():
            try:
                os.link(temporary, path)
            except OSError:  # Another writer came first, or the file system has no links.
                if not path.exists():
                    os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def read(path: Path, limit: int) -> bytes:
    """Read a whole file. Raises `ValueError` if it has over `limit` bytes, or is not a plain file."""
    with _plain_file(path) as (file, size):
        if size > limit:
            raise ValueError(f"it has {size:,} bytes, and at most {limit:,} are allowed")
        return file.read(size)


def read_line(path: Path, limit: int) -> bytes:
    """Read a plain file's first line, cut at `limit` bytes."""
    with _plain_file(path) as (file, _):
        return file.readline(limit)


@contextlib.contextmanager
def _plain_file(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Open a plain file for reading, and give it with its size."""
    # Without O_NONBLOCK, opening a pipe would block.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a plain file")
        with open(descriptor, "rb", closefd=False) as file:
            yield file, status.st_size
    finally:
        os.close(descriptor)
