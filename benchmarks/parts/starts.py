"""A first start that saves a checkpoint, and a new process that resumes from it."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import gpt
import jax
import numpy as np

import perfkit
from parts import measuring
from parts.row import Row

BATCH = np.random.default_rng(0).integers(256, size=(4, 65), dtype=np.int32)
STEPS = 3  # Before the save, and after it.


def state_maker(row: Row) -> Callable[[], Any]:
    layers, width = row.sized(cpu=(1, 32), accelerator=(2, 256))
    return functools.partial(gpt.make_state, layers, width, context=64)


def start(row: Row, checkpointer: perfkit.Checkpointer, source: str) -> tuple[Any, Any, list[float]]:
    """The step, the state and the losses after `STEPS` steps."""
    step = perfkit.compile(gpt.stock_step)
    began = time.perf_counter()
    state, _ = checkpointer.restore_or_init(state_maker(row))
    losses = [float(step(*state, BATCH))]
    status = step.status()
    row.report(first_loss_seconds=time.perf_counter() - began, source=status.source, why=status.reason or None)
    row.check_equal("source", status.source, source)
    row.check_equal("traced", status.traced, source == "compiled")
    losses += [float(step(*state, BATCH)) for _ in range(STEPS - 1)]
    return step, state, losses


def cold(row: Row) -> None:
    jax.devices()  # Starting the backend is not timed.
    with perfkit.Checkpointer(row.scratch / "run") as checkpointer:
        _, state, losses = start(row, checkpointer, "compiled")
        checkpointer.save(STEPS, state)

    plain = measuring.PlainStep(gpt.stock_step, state_maker(row)(), BATCH)
    expected = [float(plain()) for _ in range(2 * STEPS)]
    row.report(plain_losses=expected)
    check_losses(row, losses, expected[:STEPS])


def resume(row: Row) -> None:
    expected = row.figure_of("start.cold", "plain_losses")
    os.environ["PERFKIT_CACHE_DIR"] = str(row.scratch / "empty.cache")  # It has only the checkpoint to go on.
    jax.devices()
    with perfkit.Checkpointer(row.scratch / "run") as checkpointer:
        step, _, losses = start(row, checkpointer, "checkpoint")
        row.report(cold_seconds=row.figure_of("start.cold", "first_loss_seconds"))
        check_losses(row, losses, expected[STEPS:])
        step.audit()
    row.check_equal("audited", step.status().audited, True)


def check_losses(row: Row, losses: list[float], expected: list[float]) -> None:
    row.check_at_most("loss_error", measuring.error(losses, expected), measuring.float32_tolerance(row))
    # A few steps can move the loss by less than that tolerance. Their progress depends on the optimizer's state.
    row.check_at_most("progress_error", measuring.error(np.diff(losses), np.diff(expected)), 0.1)
