"""Whatever `save` accepts comes back whole."""

import collections
import enum
import functools
import math
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import perfkit
from examples import assert_same


def saved(directory, state, **options):
    with perfkit.Checkpointer(directory) as checkpointer:
        assert checkpointer.save(1, state, **options)
    return perfkit.Checkpointer(directory)


def linear(seed=0):
    return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))


class Scaler:
    __slots__ = ("scales",)

    def __init__(self):
        self.scales = {"first": np.ones(2)}

    def __call__(self, x):
        return x * self.scales["first"]


class Wrapper:
    def __init__(self):
        self.weight = jnp.ones(2)

    def __call__(self, x):
        return x * self.weight


def closing_over(weight):
    return lambda x: x @ weight


class Holder(nnx.Module):
    def __init__(self, function):
        self.function = function


HIDING = {
    "compiled model": lambda: perfkit.compile(linear()),
    "compiled method": lambda: perfkit.compile(linear().__call__),
    "nnx.jit": lambda: nnx.jit(linear()),
    "jax.jit": lambda: jax.jit(closing_over(jnp.ones(2))),
    "partial": lambda: functools.partial(jnp.dot, b=jnp.ones(2)),
    "object": Scaler,
    "method": lambda: Scaler().__call__,
    "closure": lambda: closing_over(jnp.ones(2)),
    "in an Equinox module": lambda: eqx.nn.Lambda(closing_over(jnp.ones(2))),
    "in an NNX module": lambda: Holder(functools.partial(jnp.dot, jnp.ones(2))),
    "Partial of a model": lambda: jax.tree_util.Partial(linear()),
    "Partial of an Equinox model": lambda: jax.tree_util.Partial(eqx.nn.LayerNorm(2)),
    "cached_partial": lambda: nnx.cached_partial(nnx.jit(lambda model, x: model(x)), linear()),
    "vmap": lambda: jax.vmap(linear()),
    "own wrapper": lambda: functools.update_wrapper(Wrapper(), closing_over),
    "Ref in a deque": lambda: functools.partial(len, collections.deque([jax.new_ref(jnp.ones(2))])),
    "namespace in a module": lambda: Holder(types.SimpleNamespace(average=jnp.ones(2))),
    "list in a module": lambda: Holder([perfkit.compile(linear())]),
    "metadata": lambda: nnx.Param(jnp.ones(2), scale=np.ones(2)),
    "variable in an NNX module's closure": lambda: Holder(closing_over(linear().kernel)),
}


@pytest.mark.parametrize("name", HIDING)
def test_weights_inside_a_callable_are_refused(tmp_path, name):
    with perfkit.Checkpointer(tmp_path) as checkpointer, pytest.raises(TypeError, match=r"state\['f'\].*cannot reach"):
        checkpointer.save(1, {"f": HIDING[name](), "epoch": 0})
    assert checkpointer.all_steps() == []


def test_a_constant_in_a_module_is_accepted_while_it_is_the_one_that_init_gave(tmp_path):
    def make(value=1.0):
        return Holder(functools.partial(jnp.dot, np.full(2, value))), jnp.ones(1)

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        state, _ = checkpointer.restore_or_init(make)
        checkpointer.save(1, state)
        saved(tmp_path / "wrapped", {"epoch": 0, "model": state[0]})
        state[0].function.args[0][:] = 5
        with pytest.raises(TypeError, match="cannot reach"):
            checkpointer.save(2, state)
        assert checkpointer.restore_or_init(make)[0][0].function(jnp.ones(2)) == 2
        with pytest.warns(perfkit.PerfkitWarning, match=r"state\[0\].function holds other arrays"):
            checkpointer.restore_or_init(lambda: make(3.0))


def test_callables_that_hide_nothing_are_accepted(tmp_path):
    def make(seed):
        model = linear(seed)
        tx = optax.adamw(optax.constant_schedule(jnp.asarray(0.1)), mask=jnp.ones(2, bool))
        functions = [jax.nn.relu, jnp.tanh, tx, perfkit.compile(lambda x: x), nnx.initializers.normal(), Scaler]
        partial = jax.tree_util.Partial(jnp.dot, jnp.full(2, seed))
        return {"model": model, "forward": perfkit.compile(model), "partial": partial, "functions": functions}

    restored, _ = saved(tmp_path, make(1)).restore_or_init(lambda: make(0))
    for name in "forward", "partial":
        assert_same(restored[name](jnp.ones(2)), make(1)[name](jnp.ones(2)))


def test_a_train_states_static_fields_come_from_like(tmp_path):
    def make(value):
        apply = functools.partial(jnp.dot, jnp.ones(2))  # A frozen base model.
        return TrainState.create(apply_fn=apply, params=jnp.full(2, value), tx=optax.sgd(0.1))

    restored = saved(tmp_path, make(3.0)).restore(make(0.0))
    assert restored.apply_fn(restored.params) == 6


def test_numbers_in_an_equinox_module_come_from_the_checkpoint_and_its_mode_from_like(tmp_path):
    like = eqx.nn.Linear(1, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)
    restored = saved(tmp_path, (like[0], eqx.nn.Dropout(0.25))).restore(like)
    assert (restored[1].p, restored[1].inference) == (0.25, True)


EXTRAS = [
    {"shape": (2, (3,)), "by epoch": {1: 0.5, "1": None, (2, 3): [True], None: -0.0}},
    {"__tuple__": [1], "__items__": ()},
    ["\udcff\0", math.inf, 2**200, {}],
    (),
]


@pytest.mark.parametrize("extra", EXTRAS)
def test_extra_and_metrics_come_back_as_they_were(tmp_path, extra):
    checkpointer = saved(tmp_path, jnp.ones(1), extra=extra, metrics=extra)
    assert repr(checkpointer.extra()) == repr(checkpointer.metrics()) == repr(extra)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"at": collections.namedtuple("Position", "epoch")(1)}, r"extra\['at'\] is a Position"),
        ([enum.IntEnum("Phase", "warm").warm], r"extra\[0\] is a Phase"),
        ({"seen": {1}}, "is a set"),
        (np.arange(2), "Arrays belong in the state"),
        (np.datetime64(1, "ns"), "datetime64"),
        (functools.reduce(lambda inner, _: [inner], range(200), []), "nested more than 100 deep"),
    ],
)
def test_an_extra_that_would_not_come_back_is_refused(tmp_path, extra, message):
    with perfkit.Checkpointer(tmp_path) as checkpointer, pytest.raises(TypeError, match=message):
        checkpointer.save(1, jnp.ones(1), extra=extra)


@pytest.mark.slow
def test_every_dtype_comes_back_or_is_refused(tmp_path):
    exotic = [name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat", "int", "uint"))]
    exotic.remove("float8_e8m0fnu")  # It has no zero.
    dtypes = [*"?bBhHiIqQefdFDgG", ">f4", *(getattr(ml_dtypes, name) for name in exotic)]
    accepted = []
    for number, dtype in enumerate(map(np.dtype, dtypes)):
        array = np.ones(3, dtype)
        try:
            checkpointer = saved(tmp_path / str(number), array)
        except TypeError:
            continue
        restored = checkpointer.restore(np.zeros(3, dtype))
        assert (restored.dtype, restored.tobytes()) == (dtype, array.tobytes())
        accepted.append(dtype.name)
    assert {"bool", "bfloat16", "complex128", "float8_e4m3fn", "float8_e5m2", "int4"} <= set(accepted)


def test_a_masked_array_is_refused(tmp_path):
    with pytest.raises(TypeError, match="MaskedArray"):
        saved(tmp_path, np.ma.masked_less(np.arange(3), 1))


@pytest.mark.parametrize("like", ["function", "state", "mesh"])
@pytest.mark.slow
def test_hijax_variables_come_back_as_such(tmp_path, like):
    def make(seed=0):
        with nnx.var_defaults(hijax=True):
            model = linear(seed)
        model.tied = model.kernel
        return model

    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x") if like == "mesh" else None
    restored = saved(tmp_path, make(1)).restore(make() if like == "state" else make, mesh=mesh)
    assert type(restored.kernel) is type(make().kernel) and restored.tied is restored.kernel
    assert_same(perfkit.compile(restored)(jnp.ones(2)), make(1)(jnp.ones(2)))


@pytest.mark.parametrize("how", ["sharding", "space", "mesh"])
@pytest.mark.parametrize("size", [8, 2**19])
def test_offloaded_state_stays_in_host_memory(tmp_path, how, size):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x") if how == "mesh" else None
    place = jax.memory.Space.Host
    if how == "sharding":
        place = jnp.ones(1).sharding.with_memory_kind("pinned_host")
    elif how == "mesh":
        place = jax.NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")

    def make(value=0.0):
        return [jax.device_put(jnp.full(size, value), place), jnp.ones(4)]

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        fresh, _ = checkpointer.restore_or_init(make, mesh=mesh)
        checkpointer.save(1, make(1.0))
        restored, _ = checkpointer.restore_or_init(make, mesh=mesh)
    for state in fresh, restored:
        assert [array.sharding.memory_kind for array in state] == ["pinned_host", "device"]
    assert np.asarray(restored[0]).all()
