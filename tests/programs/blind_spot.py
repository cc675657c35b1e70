"""blind_spot.py DIRECTORY same|apart: one step of a run, which depends on something that guards cannot see."""

import json
import sys

import jax.numpy as jnp

import perfkit

ONE = [0]
OTHER = {"same": ONE, "apart": [0]}[sys.argv[2]]
advance = perfkit.compile(lambda total: total + (1 if ONE is OTHER else 10))

with perfkit.Checkpointer(sys.argv[1]) as checkpointer:
    total, first = checkpointer.restore_or_init(lambda: jnp.zeros(()))
    total = advance(total)
    try:
        checkpointer.save(first + 1, total)
        outcome = "saved"
    except perfkit.StaleExecutableError:
        outcome = "stale"
print(json.dumps({"first": first, "total": float(total), "outcome": outcome}))
