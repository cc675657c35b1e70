import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import examples
import perfkit
from counting import counted

MESH = jax.sharding.Mesh(np.array(jax.devices()), "x")
SPLIT, WHOLE = jax.NamedSharding(MESH, jax.P("x")), jax.NamedSharding(MESH, jax.P())


def outcome(jit, function, make_arguments, options):
    """Everything that a caller could observe."""
    args, kwargs = make_arguments()
    try:
        step = jit(function, **options)
        result = step(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return type(error), None
    leaves = [(x.tolist(), x.dtype, x.weak_type, x.committed, x.sharding) for x in jax.tree.leaves(result)]
    is_deleted = [x.is_deleted() for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
    return (leaves, jax.tree.structure(result), is_deleted), step


def given(*args, **kwargs):
    return lambda: jax.tree.map(
        lambda x: jnp.array(x) if isinstance(x, range) else x, (args, kwargs), is_leaf=lambda x: isinstance(x, range)
    )


def counts_up(layer, x):
    layer.bias[...] += 1
    return layer(x), layer.bias[...]


CASES = {
    "bools are traced": (lambda flag: (~flag, True), given(True), {}),
    "static by name": (lambda x, n: x**n, given(range(4), n=2), {"static_argnums": 1}),
    "static none": (lambda x, n: x if n is None else -x, given(1.0, None), {"static_argnames": "n"}),
    "donation": (lambda x, y: x + y, given(range(4), y=range(4)), {"donate_argnames": "y"}),
    "no donation unasked": (examples.linen_step, lambda: ((*examples.linen_state(), examples.batch()), {}), {}),
    "committed": (jnp.sin, lambda: ((jax.device_put(jnp.ones(2), jax.devices()[0]),), {}), {}),
    "shardings": (lambda x: [x, x], given(range(4)), {"in_shardings": SPLIT, "out_shardings": [WHOLE, SPLIT]}),
    "unused": (lambda x, y: x, given(range(2), range(3)), {"keep_unused": True, "inline": True}),
    "modules are pytrees": (counts_up, lambda: ((nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2)), {}), {}),
    "nothing": (lambda: None, given(), {}),
    "text argument": (lambda x: 1, given("text"), {}),
    "text result": (lambda: "text", given(), {}),
    "unhashable static": (lambda x: 1, given([1]), {"static_argnums": 0}),
    "keywords with shardings": (lambda x: x, given(x=range(4)), {"in_shardings": SPLIT}),
    "wrong position": (lambda x: x, given(1), {"static_argnums": 3}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_jax_jit_both_when_it_compiles_and_when_it_loads(name):
    expected, _ = outcome(jax.jit, *CASES[name])
    for source in "compiled", "disk":
        perfkit.cache.clear_cache()
        actual, step = outcome(perfkit.ejit, *CASES[name])
        if name == "no donation unasked":  # Its treedef holds a new bound method each time.
            assert (actual[0], actual[2]) == (expected[0], expected[2])
        else:
            assert actual == expected
        if step is not None:
            assert (step.status().source, step.status().traced) == (source, source == "compiled")


def test_other_shardings_for_one_function_are_another_executable():
    for sharding in SPLIT, WHOLE, SPLIT:
        assert perfkit.ejit(jnp.sin, out_shardings=sharding)(jnp.ones(4)).sharding == sharding


def test_backend_is_passed_on():
    with pytest.warns(DeprecationWarning, match="backend"):
        assert perfkit.ejit(jnp.sin, backend="cpu")(1.0).committed


def test_it_composes_and_has_jits_methods():
    @perfkit.ejit(static_argnums=1)
    def power(x, n):
        return x**n

    assert (power(3.0, 2), jax.grad(power)(3.0, 2), jax.jit(power, static_argnums=1)(3.0, 3)) == (9, 6, 27)
    assert power.lower(3.0, 2).compile()(3.0) == 9 and power.eval_shape(3.0, 2).shape == ()
    assert "integer_pow" in str(power.trace(3.0, 2).jaxpr)


@pytest.mark.parametrize("clear", [lambda step: step.clear_cache(), lambda step: jax.clear_caches()])
def test_clearing_picks_up_a_changed_closure(clear):
    factor = 2
    step = copy.deepcopy(perfkit.ejit(lambda x: x * factor))
    step(1.0)
    factor = 3
    assert step(1.0) == 2
    clear(step)
    assert step(1.0) == 3


def test_a_failing_cache_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setenv("PERFKIT_CACHE_DIR", __file__)
    step = perfkit.ejit(jnp.negative)
    with pytest.warns(perfkit.CacheWarning), counted() as counts:
        assert [float(step(1.0)), float(step(2.0))] == [-1, -2]
    assert counts["compiles"] == 1
