"""Examining a checkpoint directory for the `perfkit` command, and copying it without its executables.

`survey_run` describes a step as JSON, and `strip_checkpoint` makes a copy for publishing. Neither restores the
checkpoint, changes it, or unpickles anything in it.
"""

import contextlib
import math
import os
import re
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from etils import epath

from perfkit._compat import orbax
from perfkit._compat.orbax import ocp
from perfkit._text import first_line
from perfkit.cache import (
    Manifest,
    blobs_in,
    bundle_bytes,
    bundle_of_records,
    judge_artifact,
    manifests_in,
    own_key,
    parse_starts,
    records_in,
    starts_to_json,
)
from perfkit.checkpoint import _directory, _integrity, _layout
from perfkit.checkpoint._integrity import failing_as
from perfkit.checkpoint._items import read_bundle_item
from perfkit.checkpoint._layout import StoredLeaf
from perfkit.errors import CheckpointError
from perfkit.tuning import Outcome, Trial

_STEP_NAME = re.compile(r"(?:.*_)?([0-9]{1,30})")
_KEY_BYTES = 8
_MARKS_OF_A_STEP = orbax.STEP_METADATA, orbax.ITEM_METADATA, f"*/{orbax.ITEM_METADATA}"


class _FoundSteps(NamedTuple):
    complete: dict[int, Path]  # In order.
    unfinished: list[str]
    is_numbered: bool = True  # False for one step that has been renamed, whose number is lost.

    def pick(self, step: int | None) -> tuple[int, Path]:
        """By default the latest."""
        step = max(self.complete) if step is None else step
        if step not in self.complete:
            raise CheckpointError(f"There is no step {step}. The latest steps are {list(self.complete)[-10:]}.")
        return step, self.complete[step]


def survey_run(directory: Path, step: int | None, *, reads_data: bool = False) -> dict[str, Any]:
    """JSON. Damaged weights raise `CheckpointError`, and whatever else is damaged is listed under `faults`."""
    steps = _find_steps(directory)
    step, path = steps.pick(step)
    key = own_key()
    found: dict[str, Any] = {
        "directory": str(directory),
        "steps": list(steps.complete) * steps.is_numbered,
        "unfinished": steps.unfinished,
        "step": step if steps.is_numbered else None,
        "weights": _survey_weights(path),
        "verified": _verify(path) if reads_data else None,
        "own_signer": key and key.signer,
        **{name: [] for name in ("executables", "tuning", "starts", "faults")},
    }
    found["faults"] += [f"The item {name} is missing." for name in orbax.item_names(path) if not (path / name).exists()]
    for item in _bundle_items(path):
        try:
            bundle = _read_bundle(item)
            manifests = manifests_in(bundle)
            blobs = blobs_in(bundle)
            for _, sealed in manifests:
                verdict, manifest = judge_artifact(bundle_bytes(sealed), key, blobs)
                found["executables"].append({**verdict, **_plan_of(manifest)})
            records, starts = records_in(bundle)
        except (CheckpointError, ValueError) as error:
            found["faults"].append(f"The item {item.name} cannot be read in full: {error}")
        else:
            found["tuning"] += filter(None, (_search_of(record, records) for record in records.values()))
            found["starts"] += map(starts_to_json, parse_starts(starts).values())
    return found


def strip_checkpoint(source: Path, destination: Path, step: int | None) -> dict[str, Any]:
    """The destination appears whole or not at all. It is a run's directory, or a step's if the names say so."""
    found = _find_steps(source)
    steps = found.complete if step is None else dict([found.pick(step)])
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise CheckpointError(f"{destination} already exists, and is never overwritten. Name a new directory.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise CheckpointError(f"{destination} is inside {source}. Name a directory outside it.")
    for path in steps.values():
        _survey_weights(path)

    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    is_one_step = not found.is_numbered or [path.name for path in steps.values()] == [destination.name]
    result: dict[str, Any] = {"destination": str(destination), "steps": list(steps) * found.is_numbered}
    result.update(executables_removed=0, records_kept=0, faults=[])
    with tempfile.TemporaryDirectory(prefix=".perfkit-strip-", dir=destination.parent) as scratch:
        run = Path(scratch) / "run"
        for path in steps.values():
            _copy_step(path, run if is_one_step else run / path.name, result)
        for mark in run.rglob(orbax.COMMIT_MARK):  # Orbax writes the author's paths into them.
            mark.write_text("Checkpoint commit was successful.")
        if destination == Path.cwd().resolve():  # Replacing it would leave the user's shell in a deleted directory.
            for path in run.iterdir():
                os.replace(path, destination / path.name)
        else:
            os.replace(run, destination)
    return result


def local_path(text: str) -> Path:
    if "://" in text:
        raise CheckpointError(f"{text} is not a local directory. Copy or mount it first.")
    if not text:
        raise CheckpointError('The directory is an empty string. For the current one, pass ".".')
    return Path(_directory.resolve(text))


def _find_steps(directory: Path) -> _FoundSteps:
    """`directory` is a run's, or one step's. At least one step is complete."""
    if not directory.is_dir():
        raise CheckpointError(f"{directory} {'is not a directory' if directory.exists() else 'does not exist'}.")
    directory = directory.resolve()
    named = [path for path in directory.iterdir() if _STEP_NAME.fullmatch(path.name) and path.is_dir()]
    folders = [path for path in named if orbax.looks_like_a_step(path)]
    unfinished = sorted(path.name for path in directory.glob(orbax.TEMPORARY_STEPS))
    if directory.match(orbax.TEMPORARY_STEPS):
        folders, unfinished = [], [directory.name]
    elif not folders and (any(any(directory.glob(name)) for name in _MARKS_OF_A_STEP)):
        if not directory.name.isdecimal() and _is_finished(directory):
            return _FoundSteps({0: directory}, [], is_numbered=False)
        folders = [directory]
    complete = {}
    for folder in folders:
        if _is_finished(folder):
            complete[int(number[1]) if (number := _STEP_NAME.fullmatch(folder.name)) else 0] = folder
        else:
            unfinished.append(folder.name)
    if not complete:
        found = f"only a half-written checkpoint ({unfinished[-1]})" if unfinished else "no Orbax checkpoint"
        raise CheckpointError(f"{directory} holds {found}.")
    unfinished += sorted(path.name for path in named if _is_barely_begun(path))
    return _FoundSteps(dict(sorted(complete.items())), unfinished)


def _is_barely_begun(step: Path) -> bool:
    """As an interrupted copy leaves it. It is no step yet, but is in the way of saving that step."""
    return step.name.isdecimal() and all(item.name == "perfkit" for item in step.iterdir())


def _is_finished(step: Path) -> bool:
    try:
        return orbax.is_committed(step) and not any(step.glob(orbax.TEMPORARY_STEPS))
    except (ValueError, AttributeError, RecursionError):  # Its metadata is cut short, or is something else.
        return False


@contextlib.contextmanager
def _reading(step: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises bare Exceptions.
        if isinstance(error, CheckpointError) and not _integrity.is_damage(error):
            raise
        raise CheckpointError(f"{step} is damaged or half-written: {first_line(error)}") from error


def _survey_weights(step: Path) -> dict[str, Any]:
    """Raises `CheckpointError` unless all of their files are there."""
    with _reading(step):
        item = _integrity.state_item(epath.Path(step))
        orbax.check_files(Path(item))
        contents = _layout.read_contents(item)
        arrays: list[dict[str, Any]] = [
            {"path": ".".join(names), "shape": list(leaf.shape), "dtype": leaf.dtype, "bytes": _bytes(leaf)}
            for names, leaf in contents.leaves.items()
            if leaf.kind != "literal" and leaf.dtype != "str"
        ]
    by_dtype: Counter[str] = Counter()
    for array in arrays:
        by_dtype[array["dtype"]] += array["bytes"]
    return {
        "elements": sum(math.prod(array["shape"]) for array in arrays),
        "bytes": by_dtype.total(),
        "bytes_by_dtype": dict(by_dtype.most_common()),
        "arrays": arrays,
    }


def _verify(step: Path) -> dict[str, Any]:
    """Read every array of the weights. Raises `CheckpointError` if one is damaged."""
    with failing_as(f"{step} cannot be read"):
        damage = _integrity.find_damage(epath.Path(step))
        if damage is not None:
            raise CheckpointError(f"{step} is damaged: {damage}.")
        seal = _integrity.read_seal(_integrity.state_item(epath.Path(step)))
    return {"has_checksums": seal is not None, "arrays_with_nan": seal["nan"] if seal else None}


def _bytes(leaf: StoredLeaf) -> int:
    size = _KEY_BYTES * (1 if leaf.dtype == "key<fry>" else 2) if leaf.kind == "key" else jnp.dtype(leaf.dtype).itemsize
    return math.prod(leaf.shape) * size


def _bundle_items(step: Path) -> list[Path]:
    """With a manager of one's own, the item can have any name."""

    def holds_a_bundle(item: Path) -> bool:
        try:
            keys = orbax.top_level_keys(item)
            return ({"format", "manifests"} <= keys and bool(keys & {"blobs", "pool"})) or keys == {"format", "records"}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):  # No pytree item.
            return False

    return [
        item for item in sorted(step.iterdir()) if item.is_dir() and (item.name == "perfkit" or holds_a_bundle(item))
    ]


def _read_bundle(item: Path) -> dict[str, Any]:
    """Raises `CheckpointError`."""
    with _reading(item):
        orbax.check_files(item)
        return read_bundle_item(epath.Path(item))


def _plan_of(manifest: Manifest | None) -> dict[str, Any]:
    """As far as the manifest has it. Anyone may have written it."""
    calling = manifest.calling if manifest and isinstance(manifest.calling, dict) else {}
    remat = calling["remat"] if isinstance(calling.get("remat"), dict) else {}
    return {"remat": {block: str(policy) for block, policy in remat.items()}}


def _search_of(record: dict[str, Any], records: dict[str, Any]) -> dict[str, Any] | None:
    """A step's search has stages: its own hyperparameters, each call by the start of its key, and remat."""
    outcome, pins = Outcome.from_json(record), record.get("pins")
    if not isinstance(pins, dict):
        if not outcome.trials:
            return None
        call, winner, chosen, stages = str(record.get("call")).partition(" #")[0], outcome.winner, [outcome.winner], {}
    else:
        stages = {key[:16]: str(records.get(key, {}).get("function", "a call")).partition("@")[0] for key in pins}
        labels = {"hyperparams": record.get("hyperparams"), **{key[:16]: label for key, label in pins.items()}}
        call, chosen = "the whole step", [f"{stage}: {label}" for stage, label in labels.items()]
        policies = {str(policy) for policy in record["remat"].values()} if isinstance(record.get("remat"), dict) else ()
        uniform = f"remat: {', '.join(policies)} for every block"
        chosen.append(uniform if uniform in outcome.trials else "remat: least recomputation")
        winner = "; ".join(dict.fromkeys(label for label in labels.values() if label and isinstance(label, str)))

    def readable(label: str) -> str:
        stage, _, rest = label.partition(": ")
        return f"{stages[stage]}: {rest}" if stage in stages else label

    def order(entry: tuple[str, Trial]) -> tuple[str, float]:
        return entry[0].partition(": ")[0] if isinstance(pins, dict) else "", entry[1].seconds

    trials = [
        {
            "candidate": readable(label),
            "chosen": label in chosen,
            "seconds": None if trial.error else trial.seconds,
            "std": trial.std if 0 <= trial.std < math.inf else 0.0,
            "error": trial.error or None,
        }
        for label, trial in sorted(outcome.trials.items(), key=order)
    ]
    return {"function": str(record.get("function")).partition("@")[0], "call": call, "winner": winner, "trials": trials}


def _copy_step(source: Path, copy: Path, result: dict[str, Any]) -> None:
    items = _bundle_items(source)
    _copy(source, copy, set(items))
    dropped = set()
    for item in items:
        try:
            bundle = _read_bundle(item)
            result["executables_removed"] += len(bundle.get("manifests", {}))
            records, _ = records_in(bundle)
        except (CheckpointError, ValueError) as error:
            records = {}
            result["faults"].append(f"The tuning records of step {source.name} are left out: {error}")
        if records:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as writer:
                writer.save(epath.Path(copy / item.name), args=ocp.args.PyTreeSave(bundle_of_records(records)))
            (copy / item.name / orbax.STEP_METADATA).unlink(missing_ok=True)
            result["records_kept"] += len(records)
        else:
            dropped.add(item.name)
    orbax.forget_items(copy, dropped)


def _copy(source: Path, copy: Path, left_out: set[Path]) -> None:
    """A link could lead to anything on this machine, and the copy is meant to be published."""
    copy.mkdir(parents=True)
    for path in source.iterdir():
        mode = path.lstat().st_mode
        if path in left_out:
            continue
        if stat.S_ISDIR(mode):
            _copy(path, copy / path.name, left_out)
        elif stat.S_ISREG(mode):
            shutil.copyfile(path, copy / path.name)
        else:
            raise CheckpointError(
                f"{path} is a link or a special file, which is not copied. Replace it by a plain one."
            )
