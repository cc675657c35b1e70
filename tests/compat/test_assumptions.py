"""The behaviour of JAX, Flax and Python that `perfkit._compat` relies on or works around."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import serialize_executable

from counting import counted, note_trace
from perfkit._compat import memory, pytrees, tracing
from perfkit.state import _abstract


def test_a_loaded_executable_serializes_into_one_that_cannot_run():
    def copy(compiled):
        parts = serialize_executable.serialize(compiled)
        return serialize_executable.deserialize_and_load(*parts, execution_devices=jax.devices()[:1])

    loaded = copy(jax.jit(lambda x: jnp.sin(x) + 1).lower(jnp.ones(4)).compile())
    with pytest.raises(jax.errors.JaxRuntimeError, match="NOT_FOUND"):
        copy(loaded)(jnp.ones(4)).block_until_ready()


def test_an_executable_accepts_the_wrong_weak_type():
    half = jnp.ones(2, jnp.float16)
    compiled = jax.jit(jnp.multiply).lower(half, 2.0).compile()
    assert compiled(half, jnp.float32(2)).dtype != jax.jit(jnp.multiply)(half, jnp.float32(2)).dtype


def test_fresh_trace_caches_retrace_inner_code_and_leave_the_program_alone():
    inner = jax.jit(lambda x: (note_trace(), x * 2)[1])
    text = jax.jit(lambda x: inner(x)).lower(1.0).as_text()
    with counted() as counts, tracing.fresh_trace_caches():
        assert jax.jit(lambda x: inner(x)).lower(1.0).as_text() == text
    assert counts["traces"] == 1


def test_the_cpu_backend_cannot_donate_host_memory_that_it_adopted():
    raw = np.ones(4096 + 64, np.uint8)
    host = raw[-raw.ctypes.data % 64 :][:4096].view(np.float32)
    result = jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(host, may_alias=False))
    assert result.unsafe_buffer_pointer() != host.ctypes.data and host[0] != result[0]


def test_identities_are_ids():
    for items in [], [None, 1.5, [], pytest]:
        assert list(memoryview(memory.identities(items)).cast("P")) == list(map(id, items))


def test_our_registry_agrees_with_jaxs():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Record:
        value: int
        name: str = dataclasses.field(metadata={"static": True})

    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    tree = [mlp, mlp.layers[0].__call__, eqx.nn.Identity(), Record(1, "a"), jax.tree_util.Partial(max, 1), {2: None}]
    (expected, treedef), registry = jax.tree.flatten(tree), pytrees.Registry()
    adopted = registry.adopt(treedef, iter([registry.leaf] * treedef.num_leaves))
    leaves, ours = registry.flatten(tree)
    assert ours == adopted and list(map(id, leaves)) == list(map(id, expected))
    assert eqx.tree_equal(adopted.unflatten(leaves), tree)


def test_tracing_an_init_does_not_search_the_trace_for_each_key(monkeypatch):
    searches, before = [], vars(jax.core.Tracer)["sharding"]
    monkeypatch.setattr(
        "jax._src.interpreters.partial_eval.DynamicJaxprTracer._origin_msg", lambda _: searches.append(1)
    )
    _abstract.of_function(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    assert searches == [] and vars(jax.core.Tracer)["sharding"] is before
