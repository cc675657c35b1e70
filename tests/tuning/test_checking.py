import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perfkit
from tunables import activate, activation, delayed, traced_methods

X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(8, 2)
FAST = {"method": "fast"}


def test_when_the_default_fails_most_candidates_decide_what_is_right():
    def function(x, method="broken"):
        return activate(x, method)

    (tuned := perfkit.autotune(function, hyperparams={"method": ["broken", "wrong", "slow", "fast"]}))(X)
    assert tuned.optimal_hyperparams == FAST


def test_when_every_candidate_fails_one_error_has_each_cause():
    @perfkit.autotune(hyperparams={"size": [3, 5]})
    def reshape(x, size):
        return x.reshape(size, -1)

    with pytest.raises(RuntimeError, match=r"(?s)size=3: \w+Error.*size=5: \w+Error"):
        reshape(X)


def test_the_check_can_be_waived():
    (tuned := activation(["slow", "wrong"], check=False))(X)
    assert tuned.optimal_hyperparams == {"method": "wrong"}


@pytest.mark.parametrize(
    ("methods", "cause"), [(["wrong"], "differs"), (["broken"], "no such kernel"), (["wrong gradient"], "differs")]
)
@pytest.mark.slow
def test_a_default_outside_the_grid_stays_when_only_it_works(methods, cause, capsys):
    np.testing.assert_allclose(activation(methods)(X), np.tanh(X), rtol=1e-5)
    assert cause in capsys.readouterr().err
    assert traced_methods(lambda: activation(methods)(X)) == {"slow"}


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y.at[-1, -1].add(0.05),
        lambda y: y.at[0, 0].set(jnp.nan),
        lambda y: y.astype(jnp.bfloat16).astype(y.dtype),
        lambda y: y.astype(jnp.float16),
        lambda y: y[1:],
        lambda y: (y,),
    ],
)
@pytest.mark.slow
def test_small_faults_are_caught(fault):
    @perfkit.autotune(hyperparams={"is_faulty": [False, True]})
    def function(x, is_faulty=False):
        return fault(jnp.tanh(x)) if is_faulty else jnp.tanh(delayed(x, 100))

    function(np.tile(X, (200, 4)))
    assert [index for index, _ in function.timing_results] == [0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_rounding_is_no_fault_even_where_the_result_is_nothing_else(dtype):
    @perfkit.autotune(hyperparams={"parts": [1, 4]})
    def centred(x, parts=1):
        mean = x.reshape(parts, -1).mean(1).mean()
        return x - mean, (x - mean).reshape(parts, -1).sum(1).sum()

    centred(jnp.asarray(np.random.default_rng(0).normal(3, size=1024), dtype))
    assert len(centred.timing_results) == 2


@pytest.mark.slow
def test_a_winner_of_the_forward_pass_has_the_right_gradient_too():
    jitted = jax.jit(tuned := activation(["slow", "wrong gradient", "fast"]))
    jitted(X)
    assert tuned.optimal_hyperparams == FAST
    np.testing.assert_allclose(jax.grad(lambda x: jitted(x).sum())(X), 1 - np.tanh(X) ** 2, atol=1e-5)
    assert perfkit.compile(jax.grad(lambda x: tuned(x).sum())).precompile(X).hyperparams == {"activate": FAST}


def test_a_winner_without_a_gradient_serves_only_the_forward_pass():
    @perfkit.autotune(hyperparams={"loops": [False, True]})
    def double(x, loops=False):
        return jax.lax.while_loop(lambda y: y[0, 0] > -3, lambda y: 2 * y, x) if loops else 2 * delayed(x)

    double(X)
    assert double.optimal_hyperparams == {"loops": True}
    np.testing.assert_allclose(perfkit.compile(jax.grad(lambda x: double(x).sum()))(X), np.full_like(X, 2))


def winner(function, x, is_whole_step):
    """Of `is_wrong` false and true, where the wrong one is far faster."""
    options = {"hyperparams": {"is_wrong": [False, True]}}
    if is_whole_step:
        step = perfkit.compile(function, tune=True, **options)
        return next(iter(step.precompile(x).hyperparams.values()))["is_wrong"]
    (tuned := perfkit.autotune(function, **options))(x)
    return tuned.optimal_hyperparams["is_wrong"]


@pytest.mark.parametrize("is_whole_step", [False, True])
@pytest.mark.parametrize("padding", [-1e4, -1e9, -1e30, -3e38])
@pytest.mark.slow
def test_padding_hides_no_fault(padding, is_whole_step):
    def padded(x, is_wrong=False):
        x = jax.lax.stop_gradient(x)
        return jnp.where(jnp.arange(2) == 0, 1.1 * x if is_wrong else delayed(x), padding * jnp.tanh(x.max()))

    assert winner(padded, X, is_whole_step) is False


@pytest.mark.parametrize("is_whole_step", [False, True])
@pytest.mark.parametrize(("factor", "passes"), [(1 + 1e-6, True), (1.1, False)])
@pytest.mark.slow
def test_huge_elements_are_compared_too(factor, passes, is_whole_step):
    def mixed(x, is_wrong=False):
        return jnp.where(jnp.arange(2) == 0, x if is_wrong else delayed(x), 1e9 * factor**is_wrong * x)

    assert winner(mixed, X, is_whole_step) is passes


def test_a_tie_that_only_some_nudges_break_excuses_no_wrong_update():
    def gate(state, is_wrong=False):
        x = state["x"]
        top = x == x.min() if is_wrong else delayed(x, 1000) >= x.max()
        return {**state, "bias": state["bias"] - 0.1 * top / top.sum()}

    x = np.random.default_rng(1).normal(size=4096).astype(np.float32)
    x[42] = x.max()
    assert winner(gate, {"x": jnp.asarray(x), "bias": jnp.zeros(4096)}, is_whole_step=True) is False


def test_a_reference_that_refuses_nearby_inputs_still_decides(capsys):
    def validated(x):
        if not np.array_equal(x, X):
            raise ValueError("not on the grid")
        return x

    def function(x, is_wrong=False):
        return -x if is_wrong else delayed(jax.pure_callback(validated, x, x))

    assert winner(function, X, is_whole_step=False) is False
    assert "nearby inputs" in capsys.readouterr().err
