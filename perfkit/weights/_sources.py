"""Opening whatever `load_weights` is given: a safetensors file, a folder of shards, a run, or one step's folder."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from perfkit._checks import check_count
from perfkit._text import listed, printable
from perfkit.checkpoint import StepReader, has_steps
from perfkit.errors import CheckpointError, CheckpointMismatchError
from perfkit.weights import _safetensors
from perfkit.weights._tensors import Tensor, split, suggest

_USUAL_STEM = "model"


class Source(NamedTuple):
    """Tensors by name, and what messages call the place that they are in."""

    label: str
    tensors: Mapping[str, Tensor]


def local_file(path: Any, argument: str) -> Path:
    """Check that the `argument` is a path on this machine."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be a path, not a {type(path).__name__}.")
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"{argument}={text!r} is not a local path. Download or mount it, and pass the path.")
    if argument != "source" and text.endswith(("/", os.sep)):
        raise ValueError(f"{argument}={text!r} names a folder. Name a file, such as {text}model{_safetensors.SUFFIX}.")
    return Path(text).expanduser().absolute()


def open_source(path: Path, step: int | None) -> Source:
    """Describe the tensors at `path`, without reading any."""
    label = printable(str(path))
    if not path.exists():
        raise FileNotFoundError(f"{label} does not exist. To load a model from a hub, download it first.")
    file = _file_in(path) if path.is_dir() else path
    if file is None:
        return open_step(path, step)
    if step is not None:
        raise ValueError(f"step={step} is for a run, but {label} has safetensors.")
    if file.suffix == ".json":
        return Source(label, _safetensors.open_index(file))
    return Source(label, _safetensors.open_file(file))


def open_step(directory: Path, step: int | None) -> Source:
    """Describe the arrays of a run's `step`, by default the latest. They are named by their paths."""
    if step is not None:
        check_count("step", step, 0)
    reader = StepReader(directory, step)
    tensors = {}
    for path, (shape, dtype) in reader.types.items():
        name = "/".join(path)
        tensors[name] = Tensor((name,), shape, dtype, functools.partial(reader.read, path))
    for other, path in reader.aliases.items():  # Tensors with one `read` are one array.
        name = "/".join(other)
        tensors[name] = tensors["/".join(path)]._replace(names=(name,))
    return Source(printable(str(reader.directory)), tensors)


def _file_in(folder: Path) -> Path | None:
    """The index or the one safetensors file with a folder's weights. None for a run, even with an export in it."""
    if has_steps(folder):
        return None
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    for suffix in _safetensors.INDEX_SUFFIX, _safetensors.SUFFIX:
        found = [name for name in names if name.endswith(suffix)]
        if _USUAL_STEM + suffix in found:
            return folder / (_USUAL_STEM + suffix)
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise CheckpointError(
                f"{printable(str(folder))} has {listed(found, 5)}, and it is unclear which to load. Name a file, "
                f"or if they are shards, put {_USUAL_STEM}{_safetensors.INDEX_SUFFIX} beside them."
            )
    pickles = [name for name in names if name.endswith(_safetensors.PICKLE_SUFFIXES)]
    if pickles:
        raise CheckpointError(f"{printable(str(folder))} has only {listed(pickles, 3)}. {_safetensors.NO_PICKLES}")
    raise CheckpointError(f"{printable(str(folder))} holds no safetensors file, and no complete checkpoint.")


def check_at(at: Any) -> None:
    """Raise unless `at` could name a subtree."""
    if at is not None and type(at) not in (str, int):
        raise TypeError(f'at must be a path, such as "0" or "model/encoder", not {at!r}.')


def subtree(source: Source, at: str | int | None) -> Source:
    """The tensors below `at`, named from there."""
    prefix = str("" if at is None else at).strip("./")
    if not prefix:
        return source
    parts = split(prefix)
    tensors = {}
    for name, tensor in source.tensors.items():
        if split(name)[: len(parts)] == parts:
            rest = name[len(prefix) + 1 :] or "value"  # As a state that is one array is stored.
            tensors[rest] = tensor._replace(names=(rest,))
    if not tensors:
        known = list(dict.fromkeys("/".join(split(name)[: len(parts)]) for name in source.tensors))
        raise CheckpointMismatchError(
            f"{source.label} has nothing at {prefix!r}{printable(suggest(prefix, known))}. It has: {listed(known, 20)}."
        )
    return Source(f"{source.label} at {prefix!r}", tensors)
