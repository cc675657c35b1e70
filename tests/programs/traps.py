"""traps.py SCALE [die]: functions that are hard to store, each with what it gave and what it cost."""

import json
import os
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback, serialize_executable

import perfkit
from counting import counted

SCALE = float(sys.argv[1])
devices = np.array(jax.devices())
if sys.argv[2:] == ["die"]:
    serialize_executable.deserialize_and_load = lambda *args, **kwargs: os.abort()


def on_mesh(chosen):
    return jax.device_put(np.arange(4, dtype=np.float32), jax.NamedSharding(jax.sharding.Mesh(chosen, "x"), jax.P("x")))


def lapack(x):
    matrix = jnp.diag(x + 1)
    return (
        jnp.linalg.solve(matrix, jnp.linalg.svd(matrix)[1] + jnp.linalg.eigh(matrix)[0]) + jnp.linalg.qr(matrix)[1][0]
    )


def prints(x):
    jax.debug.print("printed {}", x[1], ordered=True)
    return x


def calls_back(x):
    x = jax.pure_callback(lambda value: np.asarray(value) * np.float32(SCALE), jax.typeof(x), x)
    return io_callback(lambda value: np.asarray(value) + np.float32(SCALE), jax.typeof(x), x)


def accumulates(x):
    TOTAL[...] += x
    return TOTAL[...]


X, LARGE, TOTAL = np.arange(4, dtype=np.float32), np.full(5000, SCALE, np.float32), jax.new_ref(jnp.ones(4))
swap = jax.shard_map(
    lambda x: x[::-1], mesh=jax.sharding.Mesh(devices[:2], "x"), in_specs=jax.P("x"), out_specs=jax.P("x")
)
cases = {
    "lapack": (lapack, X),
    "permuted mesh": (jnp.cumsum, on_mesh(devices[[2, 0, 3, 1]])),
    "submesh": (jnp.cumsum, on_mesh(devices[[3, 1]])),
    "another device": (jnp.cumsum, jax.device_put(X, devices[2])),
    "shard_map": (swap, on_mesh(devices[:2])),
    "typed key": (lambda key: jax.random.normal(jax.random.split(key)[1], (2,)), jax.random.key(0)),
    "large constant": (lambda x: (x[1] * LARGE)[:2], X),
    "debug.print": (prints, X),
    "callbacks": (calls_back, X),
    "error_if": (lambda x: eqx.error_if(x, x[0] < 0, "negative"), X),
    "closed-over ref": (accumulates, X),
}
report = {}
for name, (function, argument) in cases.items():
    step = perfkit.compile(function)
    with counted() as counts, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jax.block_until_ready(step(argument))
    report[name] = {
        "value": np.asarray(result).tolist(),
        "devices": sorted(device.id for device in result.devices()),
        "warnings": [str(warning.message) for warning in caught],
        **{field: getattr(step.status(), field) for field in ("source", "traced", "reason")},
        **counts,
    }
    if name == "error_if":
        try:
            jax.block_until_ready(step(X - 1))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            report[name]["fired"] = "negative" in str(error)
print(json.dumps({"cases": report}))
