"""The program that `perfkit doctor` runs twice: three steps of training, which the second run takes up after two."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from perfkit.checkpoint import Checkpointer
from perfkit.step import compile


def _make_state() -> tuple[nnx.Linear, Any]:
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


def _train(model: nnx.Linear, optimizer: Any, batch: Any) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: ((model(batch) - batch) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def _main(directory: str) -> None:
    devices = [device.device_kind for device in jax.devices()]
    step = compile(_train, strict=True)
    began = time.perf_counter()
    times = []
    with Checkpointer(directory) as checkpointer:
        state, start = checkpointer.restore_or_init(_make_state)
        for index in range(start, 3):
            batch = np.random.default_rng(index).normal(size=(8, 16)).astype(np.float32)
            loss = float(step(*state, batch))
            times.append(time.perf_counter() - began)
            if index == 1:
                checkpointer.save(2, state)
    status = step.history()[0]
    outcome = {"source": status.source, "traced": status.traced, "reason": status.reason, "seconds": times[0]}
    print(json.dumps({"backend": jax.default_backend(), "devices": devices, "loss": loss.hex(), **outcome}))


if __name__ == "__main__":
    _main(sys.argv[1])
