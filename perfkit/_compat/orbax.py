"""The parts of Orbax's on-disk layout that its API offers only slowly, or not at all.

A step is a folder with one folder for each item. A pytree item holds its structure as JSON, and its arrays in
TensorStore's OCDBT format. Import `ocp` from here, which silences a warning of Orbax's import.
"""

import json
import warnings
from pathlib import Path
from typing import Any

with warnings.catch_warnings():
    # Orbax names a class that the newest JAX deprecates, which stops a program that treats warnings as errors.
    warnings.filterwarnings("ignore", ".*SingleDeviceSharding is deprecated", DeprecationWarning)
    import orbax.checkpoint as ocp  # noqa: F401 - imported from here

TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"
TEMPORARY_STEPS = f"*{TEMPORARY_SUFFIX}*"
STEP_METADATA = "_CHECKPOINT_METADATA"
ITEM_METADATA = "_METADATA"
COMMIT_MARK = "commit_success.txt"
ARRAY_INDEX = "manifest.ocdbt"
_STATE_ITEMS = ("state", "default", "pytree")  # The last two are where Orbax's v0 and v1 put a tree without a name.


def looks_like_a_step(path: Any) -> bool:
    """Whether the folder holds any of the files or items that Orbax writes for a step."""
    return any((path / name).exists() for name in (STEP_METADATA, COMMIT_MARK, *_STATE_ITEMS))


def state_item(step: Any) -> Any:
    """The folder of the step's weights, or None.

    Orbax's checkpointers, without a manager, write a tree straight into the step.
    """
    if (step / ITEM_METADATA).exists():
        return step
    for name in _STATE_ITEMS:
        if (step / name).is_dir():
            return step / name
    return None


def metadata_files(item: Any) -> list[str]:
    """The files of a pytree item that a restore may read, and that have no checksums of their own."""
    folder = item / "array_metadatas"
    per_process = []
    if folder.exists():
        per_process = [f"{folder.name}/{path.name}" for path in folder.iterdir()]
    return [name for name in (ITEM_METADATA, "_sharding", *sorted(per_process)) if (item / name).exists()]


def may_be_whole(step: Any) -> bool:
    """Whether Orbax got as far as the last file of a step's weights."""
    item = state_item(step)
    return item is not None and (item / ITEM_METADATA).exists() and (item / ARRAY_INDEX).exists()


def custom_metadata(item: Any) -> Any:
    """A pytree item's custom metadata. Orbax's own reader opens every array first, which takes as long as a restore."""
    return json.loads((item / ITEM_METADATA).read_text()).get("custom_metadata")


def top_level_keys(item: Path) -> set[str]:
    """The keys at the top of a pytree item, without opening its arrays."""
    leaves = json.loads((item / ITEM_METADATA).read_text())["tree_metadata"].values()
    return {leaf["key_metadata"][0]["key"] for leaf in leaves}


def is_committed(step: Path) -> bool:
    """Whether the save finished. Early versions of Orbax wrote no metadata, and only renamed the directory."""
    metadata = step / STEP_METADATA
    return not metadata.exists() or json.loads(metadata.read_text()).get("commit_timestamp_nsecs") is not None


def item_names(step: Any) -> list[str]:
    """The items that the step was saved with."""
    file = step / STEP_METADATA
    if not file.exists():
        return []
    handlers = json.loads(file.read_text()).get("item_handlers")
    if not isinstance(handlers, dict):
        return []
    return list(handlers)


def forget_items(step: Path, names: set[str]) -> None:
    """Remove these items from the step's metadata. Their folders stay."""
    file = step / STEP_METADATA
    if not file.exists() or not names:
        return
    metadata = json.loads(file.read_text())
    handlers = metadata.get("item_handlers")
    if not isinstance(handlers, dict):
        return
    metadata["item_handlers"] = {name: handler for name, handler in handlers.items() if name not in names}
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(json.dumps(metadata))
    draft.replace(file)


def check_files(item: Path) -> None:
    """Raises if a file that a pytree item's index names is missing or cut short. No array is read."""
    import tensorstore

    if not json.loads((item / ITEM_METADATA).read_text()).get("use_ocdbt"):
        return
    if not (item / ARRAY_INDEX).exists():
        raise FileNotFoundError(f"{item.name}/{ARRAY_INDEX} is missing")
    store = tensorstore.KvStore.open({"driver": "file", "path": f"{item}/"}).result()
    pending = [tensorstore.ocdbt.dump(store).result()["versions"][-1]["root"].get("location")]
    while pending:
        location = pending.pop()
        if location is None:  # The value is stored in the index itself.
            continue
        kind, folder, name, offset, length = location.split(":")
        file = item / (folder + name)
        if not file.is_file() or file.stat().st_size < int(offset) + int(length):
            raise FileNotFoundError(f"{item.name}/{folder}{name} is missing or cut short")
        if kind == "btreenode":
            entries = tensorstore.ocdbt.dump(store, location).result()["entries"]
            pending += [entry.get("location") or entry.get("indirect_value") for entry in entries]


def stop_caching_listings(path: Any) -> None:
    """Turn off the cache of listings in the file system behind `path`, for all of `epath` in this process.

    fsspec keeps a listing for ever, and answers `exists` and `stat` from it too. It then misses what TensorStore,
    another rank or another job writes. Orbax also looks for such files in the middle of a save, so clearing the cache
    now and then would not do.
    """
    backend = path._backend
    if hasattr(backend, "fs"):  # The local disk's and TensorFlow's have none.
        listings = backend.fs(path).dircache
        listings.use_listings_cache = False
        listings.clear()
