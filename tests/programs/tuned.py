"""tuned.py DIRECTORY: one more step of a run whose default setting fails, and whose kernels are tuned."""

import json
import sys

import jax.numpy as jnp
import numpy as np
from flax import nnx

import perfkit
import towers
import tunables
from counting import counted, note_trace


@perfkit.autotune(hyperparams={"method": ["broken", "slow", "fast"]})
def activate(x, method="broken"):
    return tunables.activate(x, method)


@perfkit.compile(tune=True, hyperparams={"parts": [(1,), (2,)]}, check=False)
def step(model, optimizer, x, parts=(1,)):
    note_trace()

    def loss_of(model, x):
        return perfkit.kernels.linear_cross_entropy(activate(model(x)), jnp.eye(8), x.argmax(-1))

    loss, gradients = perfkit.value_and_grad(loss_of, microbatches=parts[0])(model, x)
    optimizer.update(model, gradients)
    return loss


with perfkit.Checkpointer(sys.argv[1]) as checkpointer:
    state, first = checkpointer.restore_or_init(lambda: towers.with_optimizer(nnx.Linear(8, 8, rngs=nnx.Rngs(0))))
    with counted() as counts:
        loss = step(*state, towers.inputs(first))
    checkpointer.save(first + 1, state)
print(json.dumps({"chosen": repr(step.status().hyperparams), "is_finite": bool(np.isfinite(loss)), **counts}))
