"""Reading and writing safetensors files, and the index of a folder of shards."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from perfkit import _files
from perfkit._compat import orbax
from perfkit._text import listed, printable, summary
from perfkit.errors import CheckpointError
from perfkit.weights._tensors import Tensor

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
NO_PICKLES = "perfkit never reads pickles, which can run code. Convert the weights to safetensors."
MAX_INDEX_BYTES = 100 * 10**6  # As the format allows a header.

# Those that the library gives as NumPy arrays.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
}


def open_file(file: Path) -> dict[str, Tensor]:
    """Describe a file's tensors, in the order of their data. Only the header is read."""
    if not os.path.isfile(file):
        raise CheckpointError(f"{_shown(file)} is missing, or is not a plain file.")
    with _reading(file):
        # A mapped file would count towards the process's memory, and end it if the file were cut short meanwhile.
        opened: Any = safetensors.safe_open(file, "numpy", backend="pread")
    tensors = {}
    for name in opened.offset_keys():
        header = opened.get_slice(name)
        code = header.get_dtype()
        dtype = np.dtype(_DTYPES[code]) if code in _DTYPES else code
        read = functools.partial(_read, file, opened, name, code)
        tensors[name] = Tensor((name,), tuple(header.get_shape()), dtype, read)
    return tensors


def _read(file: Path, opened: Any, name: str, code: str) -> np.ndarray:
    if code not in _DTYPES:
        raise CheckpointError(f"{printable(name)} in {_shown(file)} is {code}, which safetensors cannot give NumPy.")
    with _reading(file):
        return opened.get_tensor(name)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError) as error:
        advice = NO_PICKLES if file.suffix in PICKLE_SUFFIXES else "If it is a download, fetch it again."
        raise CheckpointError(
            f"{_shown(file)} cannot be read. It is cut short, damaged, or no safetensors file "
            f"({printable(summary(error))}). {advice}"
        ) from None


def open_index(index: Path) -> dict[str, Tensor]:
    """Describe the tensors that an index lists, each from the shard that it names."""
    weight_map = _read_weight_map(index)
    shards = {}
    for shard in dict.fromkeys(weight_map.values()):
        # By its name alone, since every file of the Hugging Face cache is a link out of its folder.
        place = PureWindowsPath(shard)
        if place.anchor or ".." in place.parts:
            raise CheckpointError(f"{_shown(index)} points outside its folder, to {printable(shard)}.")
        shards[shard] = open_file(index.parent / shard)
    absent = [f"{name} in {shard}" for name, shard in weight_map.items() if name not in shards[shard]]
    if absent:
        raise CheckpointError(f"{_shown(index)} lists tensors that are not there: {listed(absent, 5)}.")
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def _read_weight_map(index: Path) -> dict[str, str]:
    try:
        contents = json.loads(_files.read(index, MAX_INDEX_BYTES))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{_shown(index)} is no index of shards ({summary(error)}).") from None
    weight_map = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f'{_shown(index)} is no index of shards: it needs a "weight_map" from names to files.')
    return weight_map


def write_file(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write a file whole or not at all. A file that is there stays as it was until the new one is on the disk."""
    if file.exists() and not file.is_file():
        raise CheckpointError(f"{_shown(file)} is a folder or a special file. Name a file, such as model{SUFFIX}.")
    if any((folder / orbax.STEP_METADATA).exists() for folder in file.resolve().parents):
        raise CheckpointError(f"{_shown(file)} is inside a checkpoint. Name a file outside it.")
    # The library copies each array's memory as it lies, whatever its strides are.
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    for name, array in dense.items():
        _check_storable(name, array)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".perfkit-", dir=file.parent) as scratch:
            draft = Path(scratch) / "draft"
            safetensors.numpy.save_file(dense, draft)
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            # The library's file is for its owner alone. This one gets the mode of any new file, or of the old one.
            ordinary = Path(scratch) / "ordinary"
            ordinary.touch()
            shutil.copymode(file if file.exists() else ordinary, draft)
            os.replace(draft, file)
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{_shown(file)} cannot be written, and is as it was ({summary(error)}).") from error


def _check_storable(name: str, array: np.ndarray) -> None:
    if name == "__metadata__":
        raise ValueError("The name __metadata__ is the format's own. Give that array another with names=.")
    try:
        safetensors.TensorSpec(dtype=array.dtype.name, shape=(0,), data_ptr=0, data_len=0)
    except safetensors.SafetensorError:
        raise CheckpointError(f"{printable(name)} has the dtype {array.dtype}, which safetensors lacks.") from None


def _shown(file: Path) -> str:
    return printable(str(file))
