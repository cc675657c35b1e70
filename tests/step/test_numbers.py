"""Python numbers and bools as arguments. The reference is the function itself, or the jit that it was written for."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perfkit
from counting import counted, note_trace

X = np.arange(1, 7, dtype=np.float32)


def inside_jit(step):
    return lambda x, *numbers: jax.jit(lambda x: step(x, *numbers))(x)


WAYS = pytest.mark.parametrize("way", [lambda step: step, inside_jit], ids=["executable", "inside jit"])


@WAYS
def test_an_inverted_bool_is_logical_beside_one_that_is_branched_on(way):
    def target(x, done, negate):
        return (-x if negate else x) * ~done

    step = perfkit.compile(target)
    for done, negate in (True, False), (False, False), (False, True), (True, True):
        np.testing.assert_array_equal(way(step)(X, done, negate), jax.jit(target, static_argnums=2)(X, done, negate))
    assert len(step.history()) <= 2


def test_a_bool_that_one_branch_ignores_is_still_logical_in_the_other():
    step = perfkit.compile(lambda x, masks, done: x * ~done if masks else x)
    assert [step(2.0, masks, True) for masks in (False, True, False)] == [2, 0, 2]


NEEDS_ITS_VALUE = {
    "branch": (lambda x, n: x if n > 2 else -x, 2, 3),
    "shape": (lambda x, n: jnp.ones(n) * x[0], 2, 3),
    "shape in a tuple": (lambda x, shape: x.reshape(shape), (2, 3), (3, 2)),
    "slice": (lambda x, n: x[:n], 2, 3),
    "range": (lambda x, n: sum(x**power for power in range(n)), 2, 3),
    "key of a dictionary": (lambda x, n: x * {2: 5.0, 3: 7.0}[n], 2, 3),
    "static argument of an inner jit": (lambda x, n: jax.jit(jnp.roll, static_argnums=1)(x, n), 2, 3),
    "branch in a scan": (lambda x, up: jax.lax.scan(lambda c, y: (c + y if up else c - y, c), 0.0, x)[1], True, False),
    "is True": (lambda x, flag: 2 * x if flag is True else x, False, True),
    "is True, and read too": (lambda x, flag: jnp.where(flag, x, -x) * (2 if flag is True else 1), False, True),
    "isinstance": (lambda x, rate: x * (rate if isinstance(rate, float) else 1), 2.0, 3.0),
    "text": (lambda x, k: x * len(f"top{k}"), 5, 10),
    "dropout": (lambda x, off: nnx.Dropout(0.5)(x, deterministic=off, rngs=nnx.Rngs(0)), True, False),
    "negative exponent": (lambda x, n: x * 2**-n, 1, 3),
}


@WAYS
@pytest.mark.parametrize("name", NEEDS_ITS_VALUE)
def test_a_number_whose_value_is_needed_becomes_static_and_no_other(name, way):
    body, *values = NEEDS_ITS_VALUE[name]

    def scaled(x, value, scale):
        return body(x, value) * scale

    step = perfkit.compile(scaled)
    for value, scale in (values[0], 1.0), (values[1], 2.0), (values[0], 3.0):
        np.testing.assert_allclose(way(step)(X, value, scale), scaled(jnp.asarray(X), value, scale), rtol=1e-6)
    assert len(step.history()) == (0 if way is inside_jit else 2)


def test_static_numbers_are_found_again_without_a_trace_and_explained():
    def take(x, n, flip):
        note_trace()
        return x[:n][:: -1 if flip else 1]

    first, second = perfkit.compile(take), perfkit.compile(take)
    first(X, 2, True), first(X, 3, True)
    assert first.status().reason == "n changed from static 2 to static 3"
    with counted() as counts:
        assert [second(X, n, True).tolist() for n in (2, 3)] == [[2, 1], [3, 2, 1]]
    assert (counts["traces"], counts["compiles"]) == (0, 0)
    second.audit()
    assert [status.audited for status in second.history()] == [True, True]


def test_changing_numbers_compile_once_whether_or_not_they_are_read():
    step = perfkit.compile(lambda x, count, rate, unread: x * rate * (count % 3 + 1))
    assert [step(1.0, n, 0.5 * n, n) for n in range(1, 5)] == [1, 3, 1.5, 4]
    assert len(step.history()) == 1


def test_a_product_that_outgrows_32_bits_stays_right_and_compiles_once():
    def rate(peak, step, tokens, start):
        return peak * ((step // 2 * tokens - start * tokens) / 1e9)

    for _ in range(2):  # Traced, then found without a trace.
        step = perfkit.compile(rate)
        for count in 3, 8191, 8194, 10**6, -(10**5):
            arguments = jnp.float32(2), count, 524288, 4096
            assert step(*arguments) == pytest.approx(float(rate(*arguments)), rel=1e-6)
        assert len(step.history()) == 1
    assert not step.status().traced


WRAPS = {
    "remainder": lambda x, a, b: x * (a * b % 1001),
    "comparison": lambda x, a, b: jnp.where(a * b > 0, x, -x),
    "power": lambda x, a, b: x * (a**2 / b),
    "traced exponent": lambda x, a, b: x * (2 ** (a // 2000) / b),
    "shift": lambda x, a, b: x * ((a << 20) / b),
    "NumPy factor": lambda x, a, b: x * (a * np.int64(1 << 20) / b),
    "in a scan": lambda x, a, b: jax.lax.scan(lambda c, y: (c, y * (a * b / 1e9)), 0, x)[1],
    "in a gradient": lambda x, a, b: jax.grad(jax.checkpoint(lambda x: (x * x).sum() * (a * b / 1e9)))(x),
    "with a shape": lambda x, a, b: x * (a * b * x.shape[0] // 10**9),
}


@WAYS
@pytest.mark.parametrize("name", WRAPS)
def test_arithmetic_on_python_ints_never_wraps(name, way):
    step = perfkit.compile(WRAPS[name])
    for a in 3, 70001, 4:
        np.testing.assert_allclose(way(step)(X, a, 40000), eqx.filter_jit(WRAPS[name])(X, a, 40000), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "jit"),
    [
        (lambda n: jax.random.bits(jax.random.fold_in(jax.random.key(n * 7919), n * 1_000_003)), jax.jit),
        (
            lambda n: jnp.where(n * 524288 > 10**9, 1, 2) + jnp.where(n * n * 1024 <= n * 3000000, 10, 20),
            eqx.filter_jit,
        ),
    ],
    ids=["seed", "comparison"],
)
def test_a_counter_that_seeds_or_is_compared_compiles_once(body, jit):
    step, counts = perfkit.compile(body), [3, 2929, 2930, 4096, 8193, 400_000]
    assert [step(n) for n in counts] == [jit(body)(n) for n in counts]
    assert len(step.history()) == 1


def test_static_and_oversized_numbers_come_back_as_they_are():
    step = perfkit.compile(lambda state: {**state, "sum": state["x"][: state["n"]].sum(), "seen": state["n"] * 2**40})
    once = step({"x": X, "n": 2})
    assert (once.pop("seen"), step(once)["sum"]) == (2**41, 3)


def test_a_bool_that_is_used_as_an_array_is_traced():
    step = perfkit.compile(lambda x, done: x * done.astype(jnp.float32))
    assert [step(2.0, done) for done in (True, False)] == [2, 0] and len(step.history()) == 1


def test_arrays_wrap_as_in_jax():
    def mix(seed):
        return seed * 1103515245 / 2

    assert perfkit.compile(mix)(jnp.int32(7)) == jax.jit(mix)(jnp.int32(7))


def test_an_int_past_32_bits_is_refused_on_a_later_call_too():
    step = perfkit.compile(lambda tokens: tokens / 2)
    assert step(4) == 2
    with pytest.raises(TypeError, match=r"tokens.*Pass it as a float"):
        step(2**31 + 4)


def test_a_lowered_step_keeps_to_its_static_numbers():
    compiled = perfkit.compile(lambda x, n, scale: x[:n] * scale).lower(X, 2, 1.0).compile()
    assert compiled(X, 2, 3.0).tolist() == [3, 6]
    with pytest.raises(TypeError, match="lowered for other"):
        compiled(X, 3, 3.0)


def test_an_error_that_no_static_number_cures_is_the_users_own():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument x"):
        perfkit.compile(lambda x, limit: x if x.sum() > limit else -x)(X, 2.0)
    with pytest.raises(TypeError, match="incompatible shapes"):
        perfkit.compile(lambda x, scale: x * scale + jnp.ones(4))(X, 2.0)
