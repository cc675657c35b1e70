import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import perfkit
from perfkit._compat import executables, safe_compile

VALUES = np.arange(24).reshape(8, 3) % 2
DTYPES = jnp.int4, jnp.uint4, jnp.int2, jnp.float4_e2m1fn


def flip(state):
    return [(1 - leaf.astype(jnp.float32)).astype(leaf.dtype) for leaf in state]


def assert_values(state, values):
    assert [leaf.dtype for leaf in state] == list(DTYPES)
    for leaf in state:
        np.testing.assert_array_equal(np.asarray(leaf, np.float32), values)


def test_compiled_and_loaded_executables_take_sharded_arrays_of_under_8_bits():
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("a",))
    state = perfkit.shard([VALUES.astype(dtype) for dtype in DTYPES], mesh, [(".", P("a"))])

    compiled = safe_compile.compile_safely(jax.jit(lambda *leaves: flip(leaves)).lower(*state))
    loaded = executables.load(executables.serialize(compiled, False), 4, 4, executables.devices_of(compiled))
    assert_values(loaded(*state), 1 - VALUES)

    step = perfkit.compile(flip, mesh=mesh, donate_argnums=0)
    assert_values(step(step(step(state))), 1 - VALUES)
