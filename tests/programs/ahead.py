"""Compiles for hardware that is not attached. `sys.argv[1]` names a function here, whose result is printed."""

import functools
import json
import os
import pickle
import socket
import sys
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "recipes"))

import fsdp
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import topologies
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from examples import nnx_step
from perfkit import kernels
from perfkit.distributed import _meshes
from perfkit.kernels import _attention, _cross_entropy

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
}
"""


def make_mesh(topology="v5e:2x2"):
    return perfkit.DistributedUtils.create_mesh((-1,), ("data",), topology=topology)


def gpt_arguments(mesh):
    state = perfkit.shard(nnx.eval_shape(lambda: fsdp.make_state(2, 64, 512)), mesh, "fsdp")
    return *state, perfkit.shard_batch(jax.ShapeDtypeStruct((64, 513), np.int32), mesh)


def figure(compiled):
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


def gpt(budget, shipment):
    """`budget` is bytes, or "share" for four fifths of the figure without remat."""
    before, mesh = dict(os.environ), make_mesh()
    if os.path.exists(shipment):
        perfkit.import_cache(pickle.loads(Path(shipment).read_bytes()))
    arguments, seen = gpt_arguments(mesh), {}
    if budget == "share":
        budget = int(0.8 * perfkit.compile(fsdp.train_step, mesh=mesh).precompile(*arguments).memory_bytes)
    status = (step := perfkit.compile(fsdp.train_step, mesh=mesh, memory_budget=int(budget))).precompile(*arguments)
    if status.source == "compiled":
        seen["figure"] = figure(step.lower(*arguments).compile())
        Path(shipment).write_bytes(pickle.dumps(perfkit.export_cache()))
    seen.update(budget=budget, source=status.source, remat=status.remat, memory_bytes=status.memory_bytes)
    return {**seen, "is_environment_kept": before == dict(os.environ), "backend": jax.default_backend()}


def offload():
    mesh = make_mesh()
    compiled = perfkit.compile(fsdp.train_step, mesh=mesh, remat="offload").lower(*gpt_arguments(mesh)).compile()
    return {"host_bytes": compiled.memory_analysis().host_temp_size_in_bytes}


def candidates():
    """Compiles the value and gradient of each, as a search on the real slice would."""
    mesh, seen = make_mesh(), {}

    def shaped(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("data")))

    def build(module, function, *arguments):
        def gradient(config, *arguments):
            return jax.value_and_grad(lambda x: function(x, *arguments[1:], **config).sum())(arguments[0])

        fields, field_for = [], module._OPERATION.field_for
        vars(module._OPERATION)["field_for"] = lambda site: fields.append(field_for(site)) or fields[-1]
        perfkit.compile(functools.partial(gradient, {}), mesh=mesh).lower(*arguments)
        for entrant in fields[0].entrants:
            step = perfkit.compile(functools.partial(gradient, entrant.config), mesh=mesh)
            seen[entrant.label] = "tpu_custom_call" in step.lower(*arguments).compile().as_text()

    def attend(x, **config):
        local = functools.partial(kernels.attention, is_causal=True, **config)
        return jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)(x, x, x)

    build(_attention, attend, shaped(4, 1024, 2, 128))
    build(_cross_entropy, kernels.linear_cross_entropy, shaped(4096, 128), shaped(512, 128), shaped(4096, dtype="i4"))
    return seen


def errors():
    def message(action):
        try:
            action()
        except ValueError as error:
            return str(error)

    mesh, table = make_mesh(), np.arange(4096.0)
    seen = {name: message(lambda name=name: make_mesh(name)) for name in ("v9z:2x2", "v5e:3x5", "v5e:2x2x2", "v5p:2x2")}
    seen["sizes"] = {name: make_mesh(name).size for name in ("v5e:1x1", "v6e:4x4", "v5p:2x2x1", "v4:2x2x1")}
    seen["shard"] = message(lambda: perfkit.shard({"w": np.ones(4)}, mesh, "replicated"))
    step = perfkit.compile(lambda x: x @ table, mesh=mesh, tune=True)
    seen["call"] = message(lambda: step(np.ones((4, 4096))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen["source"] = step.precompile(jax.ShapeDtypeStruct((4, 4096), np.float32)).source
    return {**seen, "warnings": [str(warning.message) for warning in caught]}


def describe(platform, path):
    """Stands in for `save_topology` on the real machine."""
    if platform == "tpu":
        devices = list(make_mesh().devices.flat)
    else:
        jax.devices()
        devices = topologies.get_topology_desc("gpus", "cuda", target_config=H100, topology="1x1x2").devices
    _meshes.save_topology(path, devices)
    return small("v5e:2x2") if platform == "tpu" else {}


def small(topology):
    def make():
        model = nnx.Sequential(*(nnx.Linear(256, 256, rngs=nnx.Rngs(0)) for _ in range(2)))
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    state = perfkit.shard(nnx.eval_shape(make), mesh := make_mesh(topology), "fsdp")
    status = perfkit.compile(nnx_step, mesh=mesh).precompile(*state, jax.ShapeDtypeStruct((8, 256), np.float32))
    return {"source": status.source, "memory_bytes": status.memory_bytes, "devices": mesh.size}


def flags():
    perfkit.xla.apply_xla_flags("tpu")
    status = perfkit.compile(jnp.sum, mesh=make_mesh()).precompile(jax.ShapeDtypeStruct((8,), np.float32))
    return {"flags": os.environ["LIBTPU_INIT_ARGS"].split(), "source": status.source}


assert [name for _, name in socket.if_nameindex() if not name.endswith("0")] == ["lo"]
print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
