"""Calls a step with a `custom_partitioning` rule, and prints where its executable came from."""

import json

import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

import perfkit


def partition(mesh, arguments, result):
    return mesh, lambda x: 2 * x, result.sharding, (arguments[0].sharding,)


kernel = custom_partitioning(lambda x: x)
kernel.def_partition(partition=partition, sharding_rule="i -> i")
mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",))
step = perfkit.compile(lambda x: kernel(x).sum(), mesh=mesh)
total = float(step(perfkit.shard_batch(np.ones(4, np.float32), mesh)))
print(json.dumps({"result": [total, step.status().source, step.status().traced]}))
