"""Examining a checkpoint directory for the `perfkit` command.

`survey_run` describes a step as JSON. Nothing here restores the checkpoint, changes it, or unpickles anything in it.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from etils import epath

from perfkit._compat import orbax
from perfkit._text import first_line
from perfkit.cache import (
    Manifest,
    blobs_in,
    bundle_bytes,
    judge_artifact,
    manifests_in,
    own_key,
    parse_starts,
    records_in,
    starts_to_json,
)
from perfkit.checkpoint import _directory, _integrity, _layout
from perfkit.checkpoint._accounts import parse_ledger, parse_profiles
from perfkit.checkpoint._integrity import failing_as
from perfkit.checkpoint._items import read_bundle_item
from perfkit.checkpoint._layout import StoredLeaf
from perfkit.errors import CheckpointError
from perfkit.tuning import Outcome, Trial

_STEP_NAME = re.compile(r"(?:.*_)?([0-9]{1,30})")
_THREEFRY_KEY_BYTES = 8
_RBG_KEY_BYTES = 16
_STAGE_KEY_LENGTH = 16  # A trial's label names a tunable call by this many characters of its key.
_MARKS_OF_A_STEP = orbax.STEP_METADATA, orbax.ITEM_METADATA, f"*/{orbax.ITEM_METADATA}"


class FoundSteps(NamedTuple):
    """The steps in a directory."""

    complete: dict[int, Path]  # In order.
    unfinished: list[str]
    is_numbered: bool = True  # False for one step that has been renamed, whose number is lost.

    def pick(self, step: int | None) -> tuple[int, Path]:
        """Give the number and path of `step`, by default the latest."""
        if step is None:
            step = max(self.complete)
        if step not in self.complete:
            raise CheckpointError(f"There is no step {step}. The latest steps are {list(self.complete)[-10:]}.")
        return step, self.complete[step]


def survey_run(directory: Path, step: int | None, *, reads_data: bool = False) -> dict[str, Any]:
    """Describe a run and one of its steps, by default the latest, as JSON.

    Damaged weights raise `CheckpointError`, and whatever else is damaged is listed under `faults`. With `reads_data`,
    every array is read and checked.
    """
    steps = find_steps(directory)
    step, path = steps.pick(step)
    key = own_key()
    found: dict[str, Any] = {
        "directory": str(directory),
        "steps": [],
        "unfinished": steps.unfinished,
        "step": None,
        "weights": survey_weights(path),
        "verified": None,
        "own_signer": None,
        "executables": [],
        "tuning": [],
        "starts": [],
        "faults": [],
        **_survey_times(path),
    }
    if steps.is_numbered:
        found["steps"] = list(steps.complete)
        found["step"] = step
    if reads_data:
        found["verified"] = _verify(path)
    if key is not None:
        found["own_signer"] = key.signer
    for name in orbax.item_names(path):
        if not (path / name).exists():
            found["faults"].append(f"The item {name} is missing.")
    for item in bundle_items(path):
        _survey_bundle(item, key, found)
    return found


def _survey_times(step: Path) -> dict[str, Any]:
    """A step's ledger and profiles."""
    with _reading(step):
        notes = _layout.read_notes(_integrity.state_item(epath.Path(step)))
        if notes is None:
            return {"ledger": None, "profiles": {}}
        ledger = parse_ledger(notes.get("ledger"))
        return {"ledger": None if ledger is None else vars(ledger), "profiles": parse_profiles(notes.get("profiles"))}


def _survey_bundle(item: Path, key: Any, found: dict[str, Any]) -> None:
    """Add an item's executables, searches and starts to `found`."""
    try:
        bundle = read_bundle(item)
        manifests = manifests_in(bundle)
        blobs = blobs_in(bundle)
        for _, sealed in manifests:
            verdict, manifest = judge_artifact(bundle_bytes(sealed), key, blobs)
            found["executables"].append({**verdict, "remat": _remat_of(manifest)})
        records, starts = records_in(bundle)
    except (CheckpointError, ValueError) as error:
        found["faults"].append(f"The item {item.name} cannot be read in full: {error}")
        return
    for record in records.values():
        search = _describe_search(record, records)
        if search is not None:
            found["tuning"].append(search)
    found["starts"] += [starts_to_json(entry) for entry in parse_starts(starts).values()]


def local_path(text: str) -> Path:
    """Turn a directory from the command line into an absolute path. URLs are refused."""
    if "://" in text:
        raise CheckpointError(f"{text} is not a local directory. Copy or mount it first.")
    if not text:
        raise CheckpointError('The directory is an empty string. For the current one, pass ".".')
    return Path(_directory.resolve(text))


def find_steps(directory: Path) -> FoundSteps:
    """List the steps in a run's directory, or in one step's. Raises `CheckpointError` if none is complete."""
    if not directory.exists():
        raise CheckpointError(f"{directory} does not exist.")
    if not directory.is_dir():
        raise CheckpointError(f"{directory} is not a directory.")
    directory = directory.resolve()
    named = [path for path in directory.iterdir() if _STEP_NAME.fullmatch(path.name) and path.is_dir()]
    folders = [path for path in named if orbax.looks_like_a_step(path)]
    unfinished = sorted(path.name for path in directory.glob(orbax.TEMPORARY_STEPS))
    if directory.match(orbax.TEMPORARY_STEPS):
        folders = []
        unfinished = [directory.name]
    elif not folders and _is_one_step(directory):
        if not directory.name.isdecimal() and _is_finished(directory):
            return FoundSteps({0: directory}, [], is_numbered=False)
        folders = [directory]

    complete = {}
    for folder in folders:
        if _is_finished(folder):
            complete[_number_of(folder)] = folder
        else:
            unfinished.append(folder.name)
    if not complete and unfinished:
        raise CheckpointError(f"{directory} holds only a half-written checkpoint ({unfinished[-1]}).")
    if not complete:
        raise CheckpointError(f"{directory} holds no Orbax checkpoint.")
    unfinished += sorted(path.name for path in named if _is_barely_begun(path))
    return FoundSteps(dict(sorted(complete.items())), unfinished)


def has_steps(directory: Path) -> bool:
    """Whether a directory is a run or one of its steps, complete or not."""
    if _is_one_step(directory) or any(directory.glob(orbax.TEMPORARY_STEPS)):
        return True
    return any(_STEP_NAME.fullmatch(path.name) and orbax.looks_like_a_step(path) for path in directory.iterdir())


def _is_one_step(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _MARKS_OF_A_STEP)


def _number_of(step: Path) -> int:
    match = _STEP_NAME.fullmatch(step.name)
    if match is None:
        return 0
    return int(match[1])


def _is_barely_begun(step: Path) -> bool:
    """Whether an interrupted copy left it. It is no step yet, but is in the way of saving that step."""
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


def survey_weights(step: Path) -> dict[str, Any]:
    """List a step's arrays and their sizes. Raises `CheckpointError` unless all of their files are there."""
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
    with_nan = seal["nan"] if seal else None
    return {"has_checksums": seal is not None, "arrays_with_nan": with_nan}


def _bytes(leaf: StoredLeaf) -> int:
    if leaf.kind != "key":
        itemsize = jnp.dtype(leaf.dtype).itemsize
    elif leaf.dtype == "key<fry>":
        itemsize = _THREEFRY_KEY_BYTES
    else:
        itemsize = _RBG_KEY_BYTES
    return math.prod(leaf.shape) * itemsize


def bundle_items(step: Path) -> list[Path]:
    """List the items that hold executables. In a checkpoint of the user's own manager, they can have any name."""
    items = [item for item in sorted(step.iterdir()) if item.is_dir()]
    return [item for item in items if item.name == "perfkit" or _holds_a_bundle(item)]


def _holds_a_bundle(item: Path) -> bool:
    try:
        keys = orbax.top_level_keys(item)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):  # No pytree item.
        return False
    if keys == {"format", "records"}:  # As `strip_checkpoint` leaves it.
        return True
    return {"format", "manifests"} <= keys and bool(keys & {"blobs", "pool"})


def read_bundle(item: Path) -> dict[str, Any]:
    """Read an item of executables. Raises `CheckpointError` if it is damaged."""
    with _reading(item):
        orbax.check_files(item)
        return read_bundle_item(epath.Path(item))


def _remat_of(manifest: Manifest | None) -> dict[str, str]:
    """Each block's remat policy, as far as the manifest has it. Anyone may have written the manifest."""
    if manifest is None or not isinstance(manifest.calling, dict):
        return {}
    remat = manifest.calling.get("remat")
    if not isinstance(remat, dict):
        return {}
    return {block: str(policy) for block, policy in remat.items()}


def _describe_search(record: dict[str, Any], records: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a tuning record as JSON. None for one of a call that has no trials."""
    outcome = Outcome.from_json(record)
    function = str(record.get("function")).partition("@")[0]
    if isinstance(record.get("pins"), dict):
        return {"function": function, **_describe_step_search(record, outcome, records)}
    if not outcome.trials:
        return None
    trials = sorted(outcome.trials.items(), key=lambda entry: entry[1].seconds)
    return {
        "function": function,
        "call": str(record.get("call")).partition(" #")[0],
        "winner": outcome.winner,
        "trials": [_describe_trial(label, trial, label == outcome.winner) for label, trial in trials],
    }


def _describe_step_search(record: dict[str, Any], outcome: Outcome, records: dict[str, Any]) -> dict[str, Any]:
    """Describe the search of a whole step.

    It has stages: the step's own hyperparameters, each tunable call, and remat. A trial's label is "STAGE: CANDIDATE".
    """
    winners = {"hyperparams": record.get("hyperparams")}
    functions = {}
    for key, label in record["pins"].items():
        stage = key[:_STAGE_KEY_LENGTH]
        winners[stage] = label
        function = records.get(key, {}).get("function", "a call")
        functions[stage] = str(function).partition("@")[0]
    chosen = [f"{stage}: {label}" for stage, label in winners.items()]
    chosen.append(_chosen_remat_label(record, outcome))

    def by_stage_and_time(label: str) -> tuple[str, float]:
        return label.partition(": ")[0], outcome.trials[label].seconds

    trials = []
    for label in sorted(outcome.trials, key=by_stage_and_time):
        stage, _, candidate = label.partition(": ")
        readable = label
        if stage in functions:
            readable = f"{functions[stage]}: {candidate}"
        trials.append(_describe_trial(readable, outcome.trials[label], label in chosen))
    labels = [label for label in winners.values() if label and isinstance(label, str)]
    return {"call": "the whole step", "winner": "; ".join(dict.fromkeys(labels)), "trials": trials}


def _chosen_remat_label(record: dict[str, Any], outcome: Outcome) -> str:
    policies: set[str] = set()
    if isinstance(record.get("remat"), dict):
        policies = {str(policy) for policy in record["remat"].values()}
    uniform = f"remat: {', '.join(policies)} for every block"
    if uniform in outcome.trials:
        return uniform
    return "remat: least recomputation"


def _describe_trial(candidate: str, trial: Trial, is_chosen: bool) -> dict[str, Any]:
    described: dict[str, Any] = {
        "candidate": candidate,
        "chosen": is_chosen,
        "seconds": None,
        "std": 0.0,
        "error": None,
    }
    if trial.error:
        described["error"] = trial.error
    else:
        described["seconds"] = trial.seconds
    if 0 <= trial.std < math.inf:
        described["std"] = trial.std
    return described
