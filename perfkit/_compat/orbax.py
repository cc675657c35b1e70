"""The parts of Orbax's on-disk layout that its API offers only slowly, or not at all."""

import json
import warnings
from typing import Any

with warnings.catch_warnings():
    # Orbax names a class that the newest JAX deprecates, which stops a program that treats warnings as errors.
    warnings.filterwarnings("ignore", ".*SingleDeviceSharding is deprecated", DeprecationWarning)
    import orbax.checkpoint as ocp

TEMPORARY_STEPS = "*.orbax-checkpoint-tmp*"


def custom_metadata(item: Any) -> Any:
    """A pytree item's custom metadata. Orbax's own reader opens every array first, which takes as long as a restore."""
    return json.loads((item / "_METADATA").read_text()).get("custom_metadata")


def step_directory(manager: ocp.CheckpointManager, step: int) -> Any:
    return manager._get_read_step_directory(step, manager.directory)


def new_step_directory(manager: ocp.CheckpointManager, step: int) -> Any:
    return manager._get_write_step_directory(step, manager.directory)


def forget_steps(manager: ocp.CheckpointManager, steps: set[int]) -> None:
    manager._checkpoints.delete_if(lambda info: info.step in steps)
