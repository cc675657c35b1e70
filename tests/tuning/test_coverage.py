"""No wrong candidate wins where thresholds or unlucky inputs would hide its fault, and a sound one still does."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perfkit
from perfkit.tuning import FNAutotuner, _timing
from tunables import delayed

ROWS = 64
METHODS = {"method": ["slow", "drops", "sound"]}
X, W = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in [(ROWS, 16), (16, 16)])
ZEROS = np.zeros(ROWS, np.int32)


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    """These tests are about who may race, so a close race need not be settled."""
    rules = _timing.RaceRules(rounds=1, patience=1, spare_seconds=0)
    monkeypatch.setattr(_timing, "race", functools.partial(_shortened, _timing.race, rules))


def _shortened(run, rules, names, incumbent, measure, _, has_time):
    return run(names, incumbent, measure, rules, has_time)


def first_then_slow(names):
    first, *rest = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in rest)]


def rows_of(x, method):
    """The default is slow, and the method that drops rows has zeros for the last few."""
    if method == "drops":
        return x.at[-ROWS // 8 :].set(0)
    return x + 0 * delayed(x.ravel()[0], 20_000) if method == "slow" else x


def passed(body, *args, is_traced=False, **options):
    """The methods that passed the check of `body(x, ...)`."""

    def function(x, *rest, method="slow"):
        return body(rows_of(x, method), *rest)

    tuned = perfkit.autotune(function, hyperparams=METHODS, timing_rounds=1, **options)
    jax.eval_shape(tuned, *args) if is_traced else tuned(*args)
    return {result.hyperparams["method"] for _, result in tuned.timing_results}


THRESHOLDS = {
    "sign": jnp.sign,
    "round": jnp.round,
    "argmax": lambda y: jax.nn.one_hot(y.argmax(-1), 16, dtype=y.dtype),
    "top_k": lambda y: jnp.where(y >= jax.lax.top_k(y, 3)[0][:, -1:], y, 0),
    "sum of signs": lambda y: jnp.sign(y).sum(),
    "beside a smooth result": lambda y: (jnp.sign(y), jnp.tanh(y[:8])),
}


@pytest.mark.parametrize("name", first_then_slow(THRESHOLDS))
def test_results_on_a_threshold_excuse_no_dropped_rows(name):
    x, w = jnp.asarray(X, jnp.bfloat16), jnp.asarray(W, jnp.bfloat16)
    assert passed(lambda x, w: THRESHOLDS[name](x @ w), x, w) == {"slow", "sound"}


@pytest.mark.filterwarnings("ignore::perfkit.TuningWarning")
@pytest.mark.parametrize(
    "decide", [lambda x: x.sum(1).argmax(), lambda x: jnp.sign(x.sum()), lambda x: jax.lax.top_k(x.sum(1), 2)[1]]
)
@pytest.mark.slow
def test_a_few_decisions_that_happen_to_be_right_prove_nothing(decide):
    x = jnp.asarray(X).at[:2].add(9)
    assert np.array_equal(decide(x), decide(rows_of(x, "drops")))
    assert "drops" not in passed(decide, x)


@pytest.mark.slow
def test_a_result_that_rounding_scrambles_does_not_let_anything_pass():
    assert passed(lambda x: (jnp.sin(3000 * x), x[:8]), jnp.asarray(X, jnp.bfloat16)) == {"slow", "sound"}


POSITIONS = np.arange(ROWS)
HIDING = {
    "zero tokens": (lambda x, tokens: (x.sum(1) * (tokens != 0)).sum(), ZEROS),
    "one special token": (lambda x, tokens: (x.sum(1) * (tokens == 50_256)).sum() + x[0, 0], ZEROS),
    "padding mask": (lambda x, is_padding: jnp.where(is_padding, 0, x.sum(1)), POSITIONS >= 40),
    "length": (lambda x, length: jnp.where(length > POSITIONS, x.sum(1), 0), np.int32(40)),
    "range": (lambda x, ends: x.sum(1) * (ends[0] <= POSITIONS) * (ends[1] > POSITIONS), (np.int32(0), np.int32(0))),
    "one segment": (lambda x, ids: (ids[:, None] != ids) @ x, ZEROS),
    "indices": (lambda x, rows: x[rows], ZEROS),
    "zero weights": (lambda x, w: x @ w + x[0], 0 * W),
    "zero gate": (lambda x, gate: gate * x + x[0], np.float32(0)),
    "float mask": (lambda x, shares: shares @ x, np.float32(POSITIONS < 40)),
    "NaN": (lambda x, scale: x.sum(0) * jnp.log(scale).sum(), -np.ones(16, np.float32)),
}


@pytest.mark.parametrize("name", first_then_slow(HIDING))
def test_real_inputs_that_hide_rows_are_varied(name):
    body, other = HIDING[name]
    assert passed(body, X, other) == {"slow", "sound"}


@pytest.mark.parametrize("name", first_then_slow(["zero tokens", "padding mask", "length"]))
@pytest.mark.slow
def test_made_up_inputs_that_hide_rows_are_varied(name):
    body, other = HIDING[name]
    assert passed(body, X, other, is_traced=True) == {"slow", "sound"}


def winner(function, *args, **options):
    abstract = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    return FNAutotuner().tune(function, args=abstract, hyperparams={"is_fast": [False, True]}, **options)[1]["is_fast"]


@pytest.mark.slow
def test_made_up_floats_reach_a_distant_clip():
    assert not winner(lambda x, is_fast=False: x if is_fast else jnp.clip(delayed(x, 1000), -30, 30), X)


@pytest.mark.parametrize("limit", [jax.nn.relu, lambda x: jnp.minimum(x, 30)])
@pytest.mark.slow
def test_real_floats_are_taken_past_a_threshold_that_they_miss(limit):
    @perfkit.autotune(hyperparams={"is_fast": [False, True]})
    def limited(x, is_fast=False):
        return x if is_fast else limit(delayed(x, 1000))

    limited(np.abs(X))
    np.testing.assert_allclose(limited(100 * X), limit(100 * X))


@pytest.mark.slow
def test_a_mean_of_half_of_the_rows_is_not_the_mean():
    def mean(x, is_fast=False):
        squares = jnp.square(jax.lax.stop_gradient(x))
        return squares[:2048].mean() if is_fast else squares.mean() + 0 * delayed(x[0, 0])

    assert not winner(mean, jnp.zeros((4096, 8), jnp.bfloat16))


@pytest.mark.slow
def test_made_up_indices_stay_in_range():
    def look_up(table, tokens, is_fast=False):
        return table[tokens] if is_fast else jax.nn.one_hot(tokens, len(table)) @ delayed(table, 1000)

    assert winner(look_up, W, ZEROS)


@pytest.mark.slow
def test_examples_say_which_inputs_are_valid():
    def solve(matrix, is_fast=False):
        matrix = matrix + matrix.T
        if is_fast:
            return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), W)
        return jnp.linalg.solve(delayed(matrix, 1000), W)

    assert winner(solve, W, example_args=(X.T @ X,))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x: jnp.sqrt(-1 - x * x), "NaN on every input"),
        (lambda x: (x[0], jnp.exp(-x * x - 200)), r"result\[1\] is the same on every input"),
        (lambda x: x * (40 + 0 * x[0, 0] > POSITIONS)[:, None], "the last rows of the axis of length 64"),
    ],
)
@pytest.mark.slow
def test_a_check_that_could_not_have_failed_keeps_the_default_and_says_why(body, cause):
    with pytest.warns(perfkit.TuningWarning, match=f"keeps its default.*could not have failed.*{cause}"):
        assert passed(body, X) == {"slow"}
    assert passed(body, X) == {"slow"}  # From the record, with no second warning.


def test_a_loop_that_may_not_end_gets_no_other_inputs():
    def body(x, steps):
        return x * jax.lax.while_loop(lambda n: n != 0, lambda n: n - 2 * jnp.sign(n), steps)

    with pytest.warns(perfkit.TuningWarning, match="while loop may not end"):
        assert passed(body, X, np.int32(4)) == {"slow"}


def test_a_python_zero_shares_no_winner_with_other_floats():
    @perfkit.autotune(hyperparams={"skips": [False, True]})
    def blend(x, share, skips=False):
        return x if skips else x + share * delayed(x, 1000)

    blend(X, 0.0)
    np.testing.assert_allclose(blend(X, 0.5), 1.5 * X, rtol=1e-6)


def test_without_the_default_two_candidates_that_disagree_are_both_refused():
    @perfkit.autotune(hyperparams={"method": ["drops", "sound"]})
    def function(x, method=None):
        return {"drops": x.at[0].set(0), "sound": x}[method]

    with pytest.raises(perfkit.TuningError, match="the default fails, and no more candidates"):
        function(X)


class Model(nnx.Module):
    def __init__(self, head_init, dtype):
        self.embed = nnx.Embed(32, 8, dtype=dtype, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 32, kernel_init=head_init, dtype=dtype, rngs=nnx.Rngs(1))


def train(model, optimizer, tokens, method="slow"):
    """Only the embedding's gradient lacks the dropped rows."""

    def loss_of(model):
        hidden = model.embed(tokens)
        varied = hidden - jax.lax.stop_gradient(hidden)
        logits = model.head(jax.lax.stop_gradient(hidden) + rows_of(varied, method)).astype(jnp.float32)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]) * (tokens != 0)).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


TOKENS = np.int32(POSITIONS % 31 + 1)
RANDOM, WARM_UP = nnx.initializers.lecun_normal(), optax.linear_schedule(0, 0.1, 1000)
STEPS = {
    "warm-up": (RANDOM, optax.sgd(WARM_UP), jnp.float32, TOKENS * (POSITIONS < 40)),
    "zero head": (nnx.initializers.zeros, optax.adam(1e-3), jnp.bfloat16, TOKENS),
    "signs": (RANDOM, optax.sign_sgd(1e-2), jnp.bfloat16, TOKENS),
    "abstract": (RANDOM, optax.adam(WARM_UP), jnp.bfloat16, jax.ShapeDtypeStruct(TOKENS.shape, TOKENS.dtype)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_first_step_of_a_run_hides_no_wrong_gradient(name, cache_dir):
    head_init, transformation, dtype, tokens = STEPS[name]

    def make():
        model = Model(head_init, dtype)
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    state = nnx.eval_shape(make) if name == "abstract" else make()
    perfkit.compile(train, tune=True, hyperparams=METHODS).precompile(*state, tokens)
    (path,) = (cache_dir / "records").glob("*.json")
    errors = [trial.get("error", "") for trial in json.loads(path.read_text())["trials"].values()]
    assert errors[0] == errors[2] == "" and "differs" in errors[1]


def test_a_step_whose_weights_never_move_keeps_its_default():
    def step(state, x, method="slow"):
        return {"w": state["w"] - 0 * x.T @ rows_of(x, method)}, x.sum()

    with pytest.warns(perfkit.TuningWarning, match="keeps method='slow'.*could not have failed"):
        status = perfkit.compile(step, tune=True, hyperparams=METHODS).precompile({"w": W}, X)
    assert status.hyperparams == {"step": {"method": "slow"}}


@pytest.mark.parametrize("is_whole_step", [False, True])
@pytest.mark.slow
def test_a_winner_of_the_earlier_check_is_checked_again(is_whole_step, cache_dir):
    def function(x, method="slow"):
        return rows_of(x, method)

    def tuned():
        perfkit.cache.clear_cache()
        if is_whole_step:
            return perfkit.compile(function, tune=True, hyperparams=METHODS)
        return perfkit.autotune(function, hyperparams=METHODS)

    tuned()(X)
    (path,) = (cache_dir / "records").glob("*.json")
    record = json.loads(path.read_text())
    del record["check"]
    record["trials"] = {name: {"seconds": 9.0 if "slow" in name else 1.0} for name in record["trials"]}
    record["hyperparams" if is_whole_step else "winner"] = "method='drops'"
    path.write_text(json.dumps(record))
    if not is_whole_step:
        inner = tuned()
        np.testing.assert_array_equal(perfkit.compile(lambda x: inner(x))(X), X)
    np.testing.assert_array_equal(tuned()(X), X)
    assert json.loads(path.read_text())["hyperparams" if is_whole_step else "winner"] == "method='sound'"
