"""A patch to a library is seen, whether the stored executable was made with it or without."""

import contextlib
import functools
import inspect
import sys
import textwrap
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.interpreters import ad, mlir

import perfkit
from perfkit._compat import insides, tracing

X = np.array([-1.0, 2.0], np.float32)
LINEAR = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
NAME = "".join(["re", "lu"])
BATCHERS = insides.rule_tables()[4]
LOWERINGS = insides.lowering_tables()["any platform"]


def afresh(function, *args, **options):
    """The result and status of a call that has only the disk cache to go by."""
    perfkit.cache.clear_cache()
    step = perfkit.compile(function, **options)
    return step(*args), step.status()


def linear(x):
    return LINEAR(x)


def edited(function, old, new):
    """As people patch a function: by running an edited copy of its source in its module."""
    found = {}
    exec(textwrap.dedent(inspect.getsource(function)).replace(old, new), function.__globals__, found)
    return found[function.__name__]


@contextlib.contextmanager
def replaced_defaults(function, defaults):
    before, function.__defaults__ = function.__defaults__, defaults
    yield
    function.__defaults__ = before


@contextlib.contextmanager
def relu_with_doubled_slope():
    with mock.patch.dict(vars(jax.nn.relu)):
        jax.nn.relu.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
        yield


@contextlib.contextmanager
def lowering_sin_as(function):
    with mock.patch.dict(LOWERINGS):
        mlir.register_lowering(jax.lax.sin_p, mlir.lower_fun(function, multiple_results=False))
        yield


PATCHES = {
    "partialmethod": (
        linear,
        lambda: mock.patch.object(nnx.Linear, "__call__", functools.partialmethod(lambda self, x, k: x * k, k=5)),
    ),
    "mock": (linear, lambda: mock.patch.object(nnx.Linear, "__call__", return_value=X)),
    "autospec": (linear, lambda: mock.patch.object(nnx.Linear, "__call__", autospec=True, return_value=X)),
    "a library's function as a method": (
        linear,
        lambda: mock.patch.object(nnx.Linear, "__call__", staticmethod(jnp.tanh)),
    ),
    "edited source": (
        linear,
        lambda: mock.patch.object(nnx.Linear, "__call__", edited(nnx.Linear.__call__, "return y", "return -y")),
    ),
    "a function that another calls": (
        lambda x: optax.losses.sigmoid_binary_cross_entropy(x, x),
        lambda: mock.patch.object(jax.nn, "log_sigmoid", jax.nn.softplus),
    ),
    "a function fetched by name": (
        lambda x: getattr(jax.nn, NAME)(x),
        lambda: mock.patch.object(jax.nn, "relu", jax.nn.silu),
    ),
    "default": (lambda x: jax.nn.gelu(x), lambda: replaced_defaults(jax.nn.gelu, (False,))),
    "default inside a jit": (
        lambda x: jax.nn.leaky_relu(x),
        lambda: replaced_defaults(jax.nn.leaky_relu.__wrapped__, (0.5,)),
    ),
    "class attribute": (
        lambda x: x * hasattr(LINEAR, "gain"),
        lambda: mock.patch.object(nnx.Module, "gain", 2, create=True),
    ),
    "new override": (
        lambda x: eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin)])(x),
        lambda: mock.patch.object(eqx.nn.Lambda, "__call__", eqx.nn.Identity.__call__),
    ),
    "number": (lambda x: jax.nn.gelu(x), lambda: mock.patch.object(np, "pi", 3.0)),
    "jvp rule": (
        lambda x: jax.jvp(jnp.tan, (x,), (x,))[1],
        lambda: mock.patch.dict(ad.primitive_jvps, {jax.lax.tan_p: ad.primitive_jvps[jax.lax.cos_p]}),
    ),
    "transpose rule": (
        lambda x: jax.grad(lambda x: (-x).sum())(x),
        lambda: mock.patch.dict(ad.primitive_transposes, {jax.lax.neg_p: lambda cotangent, x: [3 * cotangent]}),
    ),
    "batching rule": (
        lambda x: jax.vmap(jnp.tan)(x),
        lambda: mock.patch.dict(BATCHERS, {jax.lax.tan_p: BATCHERS[jax.lax.sin_p]}),
    ),
    "lowering rule": (lambda x: jnp.sin(x), lambda: lowering_sin_as(lambda x, **_: x * 3)),
    "another primitive's lowering rule": (
        lambda x: jnp.sin(x),
        lambda: mock.patch.dict(LOWERINGS, {jax.lax.sin_p: LOWERINGS[jax.lax.tan_p]}),
    ),
    "defjvp": (lambda x: jax.grad(lambda x: jax.nn.relu(x).sum())(x), relu_with_doubled_slope),
}


def by_jit(function):
    with tracing.fresh_trace_caches():
        return jax.jit(lambda x: function(x))(X).tolist()


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_seen_when_it_comes_and_when_it_goes(name, tmp_path, monkeypatch):
    function, patch = PATCHES[name]
    results = []
    for order, contexts in enumerate([(contextlib.nullcontext, patch), (patch, contextlib.nullcontext)]):
        monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path / str(order)))
        for context in contexts:
            with context():
                results.append(afresh(function, X)[0].tolist())
    with patch():
        patched = by_jit(function)
    plain = by_jit(function)
    assert plain != patched
    assert results == [plain, patched, patched, plain]
    assert not afresh(function, X)[1].traced


def test_a_patch_that_stays_keeps_its_guards_and_what_it_reads_counts():
    factors = [2]
    with mock.patch.object(nnx.Linear, "__call__", functools.partialmethod(lambda self, x: x * factors[0])):
        seen = []
        for factors[0] in 2, 2, 3:
            result, status = afresh(linear, X)
            seen.append((result[1], status.traced))
    assert seen == [(4, True), (4, False), (6, True)]


@pytest.mark.parametrize("name", ["flax", "jax.nn", "optax.mine", "chex", "math"])
@pytest.mark.parametrize("is_imported", [False, True])
def test_code_under_a_librarys_name_is_the_users(name, is_imported, tmp_path, monkeypatch):
    module = type(sys)(name)
    module.__file__ = str(tmp_path / f"{name}.py")
    if is_imported and name not in sys.modules:
        monkeypatch.setitem(sys.modules, name, module)
    exec(compile("def scale(x):\n    return x * FACTOR", module.__file__, "exec"), vars(module))
    scale = module.scale
    seen = []
    for module.FACTOR in 2, 2, 3:
        result, status = afresh(lambda x: scale(x), X)
        seen.append((result[1], status.traced))
    assert seen == [(4, True), (4, False), (6, True)]
