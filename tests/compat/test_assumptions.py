"""The behaviour of JAX, Flax and Python that `perfkit._compat` relies on or works around."""

import contextlib
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import serialize_executable

from counting import counted, note_trace
from perfkit._compat import arrays, memory, pytrees, safe_compile, tracing
from perfkit._compat import nnx as compat_nnx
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
    _abstract.template_of_function(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    assert searches == [] and vars(jax.core.Tracer)["sharding"] is before


def test_a_donated_array_can_be_revived_whatever_its_successors_weak_type_and_placement():
    old = jnp.asarray(1.0)
    new = jax.jit(lambda x: x + jnp.float32(1), donate_argnums=0)(old)
    assert old.is_deleted()
    arrays.revive(old, arrays.alias(jax.device_put(new, jax.devices()[1])))
    assert old == 2


def test_flattening_shows_every_node_to_is_leaf_in_order():
    tree, met = ([1, None], {"a": 2}), []
    treedef = pytrees.Registry().flatten(tree, met.append)[1]
    assert met == [tree, tree[0], 1, None, tree[1], 2] and treedef.num_nodes == len(met)


def test_an_empty_variable_is_read_through_getattr():
    variable = nnx.Param(jnp.ones(2), note="kept")

    @contextlib.contextmanager
    def filled():
        compat_nnx.fill_if_empty(variable, jnp.zeros(3))
        yield

    compat_nnx.empty([variable])
    read = compat_nnx.waiting_when_empty(nnx.Variable.__getattr__, filled)
    assert (read(variable, "note"), read(variable, "_raw_value").shape, variable[...].shape) == ("kept", (3,), (3,))


def test_the_settings_of_a_call_can_be_restored_and_end_with_the_block():
    mesh, rules = jax.make_mesh((2,), ("rows",)), (("batch", "rows"),)
    with jax.set_mesh(mesh), jax.enable_x64(True), nnx.logical_axis_rules(rules):
        ambience, inside = tracing.capture_ambience(), tracing.context_key()
    outside = tracing.context_key()
    with tracing.restored_ambience(ambience):
        assert tracing.context_key() == inside != outside and tracing.capture_ambience().axis_rules == rules
    assert tracing.context_key() == outside


@pytest.mark.parametrize("rows", [32769, 65537])
def test_only_jax_0_10_needs_the_safe_options(rows):
    points = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    matrix = points[:3]
    lengths = jax.jit(lambda m, points: jax.vmap(lambda point: jnp.square(m @ point).sum())(points))
    expected = np.square(points @ matrix.T).sum(1)
    np.testing.assert_allclose(safe_compile.with_safe_options(lengths)(matrix, points), expected, rtol=1e-3, atol=1e-4)
    assert (safe_compile.with_safe_options(lengths) is lengths) == (jax.__version_info__ >= (0, 11))
