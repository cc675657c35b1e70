"""How long a save keeps training from its next step, beside a plain asynchronous Orbax manager.

Also what the checksums and the search for NaNs add to a whole save and to a restore.
"""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import figures
import gpt
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from turns import taking_turns

import perfkit
from perfkit.checkpoint import _integrity

BATCH = np.zeros((2, 33), np.int32)
ROUNDS = 20


def compare(layers: int, width: int, scratch: Path) -> None:
    step = perfkit.compile(gpt.stock_step)
    stock = ocp.CheckpointManager(scratch / "stock", options=ocp.CheckpointManagerOptions(max_to_keep=1))
    blocked, stepped, whole = defaultdict(list), defaultdict(list), defaultdict(list)
    with perfkit.Checkpointer(scratch / "ours", max_to_keep=1) as ours, stock:
        state, _ = ours.restore_or_init(lambda: gpt.make_state(layers, width, context=32))
        contenders = {
            "perfkit": (lambda n: ours.save(n, state), ours.wait),
            "Orbax": (
                lambda n: stock.save(n, args=ocp.args.StandardSave(jax.tree.leaves(state))),
                stock.wait_until_finished,
            ),
        }
        for number in range(1, ROUNDS + 2):
            for name, (save, wait) in list(contenders.items())[:: (-1) ** number]:
                float(step(*state, BATCH))
                began = time.perf_counter()
                save(number)
                blocked[name].append(1e3 * (time.perf_counter() - began))
                float(step(*state, BATCH))
                stepped[name].append(1e3 * (time.perf_counter() - began))
                wait()
                whole[name].append(1e3 * (time.perf_counter() - began))
    title = f"Saves, {size_of(state)}"
    notes = {
        name: f"next loss after {figures.spread(stepped[name][1:])}, written after {figures.spread(whole[name][1:])}"
        for name in blocked
    }
    figures.show(title, {name: own[1:] for name, own in blocked.items()}, "ms blocked", against="Orbax", notes=notes)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """A checkpointer that is made and used within writes as Orbax does by default, and looks for no NaN."""
    plain = ocp.BasePyTreeCheckpointHandler
    with (
        mock.patch.object(_integrity, "has_nan", lambda _: False),
        mock.patch.object(
            ocp,
            "BasePyTreeCheckpointHandler",
            lambda use_zarr3, compression_spec, **options: plain(**options),
        ),
    ):
        yield


def checks(layers: int, width: int, scratch: Path) -> None:
    state = gpt.make_state(layers, width, context=32)
    perfkit.compile(gpt.stock_step, cache=False)(*state, BATCH)  # Moments of zero would compress to nothing.
    perfkit.cache.clear_cache()
    contexts = {"checked": contextlib.nullcontext, "unchecked": unchecked}
    saves, restores = defaultdict(list), defaultdict(list)
    for number in range(1, ROUNDS + 2):
        for name, context in list(contexts.items())[:: (-1) ** number]:
            with context(), perfkit.Checkpointer(scratch / name, max_to_keep=1) as checkpointer:
                began = time.perf_counter()
                checkpointer.save(number, state)
                checkpointer.wait()
                saves[name].append(1e3 * (time.perf_counter() - began))
            with perfkit.Checkpointer(scratch / name) as checkpointer:
                began = time.perf_counter()
                checkpointer.restore(state)
                restores[name].append(1e3 * (time.perf_counter() - began))
    for title, times in ("Whole saves", saves), ("Restores", restores):
        times = {name: own[1:] for name, own in times.items()}
        figures.show(f"{title}, {size_of(state)}", times, "ms", against="unchecked")


def size_of(state: Any) -> str:
    leaves = jax.tree.leaves(state)
    return f"{len(leaves)} arrays of {sum(leaf.nbytes for leaf in leaves) / 1e6:.0f} MB"


def not_due(scratch: Path) -> None:
    stock = ocp.CheckpointManager(scratch / "stock", options=ocp.CheckpointManagerOptions(save_interval_steps=100))
    with perfkit.Checkpointer(scratch / "ours", save_interval_steps=100) as ours, stock:
        state = [jnp.ones(2)]
        calls = {
            "perfkit": lambda n=101: ours.save(n, state),
            "Orbax": lambda n=101: stock.save(n, args=ocp.args.StandardSave(state)),
        }
        for call in calls.values():
            call(100)
        ours.wait()
        stock.wait_until_finished()
        figures.show("Saves that are not due", taking_turns(calls, repeats=200, per_second=1e6), "us", against="Orbax")


if __name__ == "__main__":
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of every wait.
    with figures.benchmark() as folder:
        compare(12, 64, folder / "many")
        compare(4, 1024, folder / "large")
        checks(12, 64, folder / "many checked")
        checks(4, 1024, folder / "large checked")
        not_due(folder / "idle")
