import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from perfkit.kernels import linear_cross_entropy


def ours(hidden, weight, bias, weights, labels, **options):
    return linear_cross_entropy(hidden, weight, labels, bias=bias, weights=weights, **options)


def stock(
    hidden,
    weight,
    bias,
    weights,
    labels,
    ignore_index=None,
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
    reduction="mean",
):
    logits = hidden.astype(jnp.float32) @ weight.astype(jnp.float32).T + (0 if bias is None else bias)
    if softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, len(weight)), label_smoothing)
    shares = (1.0 if weights is None else weights) * jnp.broadcast_to(labels != ignore_index, labels.shape)
    losses = optax.softmax_cross_entropy(logits, targets)
    if z_loss:
        losses += z_loss * jax.nn.logsumexp(logits, -1) ** 2
    losses *= shares
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]


def results(function, *arguments):
    def total(*arguments):
        loss = function(*arguments)
        return jnp.square(loss).sum(), loss

    return jax.tree.leaves(
        (jax.jit(jax.grad(total, range(4), has_aux=True))(*arguments), jax.jit(function)(*arguments))
    )


def assert_close(actual, expected, tolerance=1e-4):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * max(np.abs(b).max(), 0.1))


def case(seed, shape, vocab, width, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    floats = [jnp.asarray(random.normal(size=size), dtype) for size in ((*shape, width), (vocab, width), vocab)]
    return [*floats, jnp.asarray(random.uniform(0.1, 1, shape), jnp.float32), random.integers(vocab, size=shape)]


@pytest.mark.parametrize("first", range(3))
@pytest.mark.slow
def test_values_and_gradients_match_optax_over_random_cases(first, thorough):
    for seed in range(100 * first, 100 * first + (100 if thorough else 6)):
        random = np.random.default_rng(seed)
        shape, dtype = [(), (37,), (3, 11), (2, 3, 4)][random.integers(4)], [jnp.float32, jnp.bfloat16][seed % 2]
        arguments = case(seed, shape, int(random.integers(2, 70)), int(random.integers(1, 9)), dtype)
        arguments[2:4] = [argument if random.integers(2) else None for argument in arguments[2:4]]
        options = {"label_smoothing": random.choice([0, 0.1]), "reduction": ["mean", "sum", "none"][seed % 3]}
        if shape and random.integers(2):
            arguments[4][..., ::3], options["ignore_index"] = -100, -100
        options |= {"softcap": [None, 1.5, 30][random.integers(3)], "z_loss": random.choice([0, 0.05])}
        actual = results(functools.partial(ours, chunk_size=int(random.choice([1, 5, 16, 99])), **options), *arguments)
        expected = results(functools.partial(stock, **options), *arguments)
        assert_close(actual, expected, 1e-4 if dtype == jnp.float32 else 3e-2)


def test_a_cap_and_a_z_loss_reach_the_gradient_that_the_loop_makes():
    options = {"softcap": 1.5, "label_smoothing": 0.1, "z_loss": 0.05}
    arguments = case(0, (12,), 9, 4)
    actual = results(functools.partial(ours, chunk_size=4, **options), *arguments)
    assert_close(actual, results(functools.partial(stock, **options), *arguments))


@pytest.mark.slow
def test_it_has_forward_and_second_derivatives_and_works_under_vmap():
    hidden, *rest = case(0, (2, 12), 9, 4)

    def uses(function):
        curvature = jax.hessian(lambda h: function(h, *rest))(hidden)
        mapped = jax.vmap(jax.grad(function), (0, None, None, 0, 0))(hidden, *rest)
        return [curvature, mapped, jax.jvp(lambda w: function(hidden, w, *rest[1:]), (rest[0],), (rest[0],))[1]]

    assert_close(uses(functools.partial(ours, chunk_size=5)), uses(stock))


def test_labels_outside_the_vocabulary_give_nan_unless_they_do_not_count():
    hidden, weight, *_ = case(0, (3,), 5, 4)
    for label in 5, -1:
        assert np.isnan(linear_cross_entropy(hidden, weight, [0, 1, label]))
        assert np.isfinite(linear_cross_entropy(hidden, weight, [0, 1, label], weights=[1, 1, 0]))
    loss, gradient = jax.value_and_grad(linear_cross_entropy, 1)(hidden * np.nan, weight, [7] * 3, ignore_index=7)
    assert loss == 0 and not gradient.any()
    narrow = np.array([0, 1, 156], np.uint8)  # -100 wraps around to 156.
    assert np.isnan(linear_cross_entropy(hidden, weight, narrow, ignore_index=-100))


@pytest.mark.parametrize("scale", [1e-7, 1e5])
def test_float16_gradients_do_not_depend_on_the_scale_of_the_weights(scale):
    hidden, weight, bias, weights, labels = case(0, (30,), 9, 4, jnp.float16)
    actual, expected = (jax.grad(f, (0, 1))(hidden, weight, bias, scale * weights, labels) for f in (ours, stock))
    assert_close(actual, expected, 5e-3)


@pytest.mark.slow
def test_it_needs_no_implicit_promotion_and_makes_no_nan_from_good_input():
    *floats, labels = case(0, (3, 4), 9, 4, jnp.bfloat16)
    function, arguments = functools.partial(ours, label_smoothing=0.1, chunk_size=5), (*floats, labels.astype(np.uint8))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = results(function, *arguments)
    with jax.disable_jit(), jax.debug_nans():
        assert_close(actual[-1:], [function(*arguments)])


@pytest.mark.slow
def test_where_some_explicit_axes_are_manual_it_matches():
    def total(*arguments):
        return jax.lax.psum(ours(*arguments, chunk_size=2, reduction="sum"), "data")

    arguments, specs = case(0, (4, 9), 10, 6), (P("data"), P(), P(), P("data"), P("data"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        mapped = jax.shard_map(total, in_specs=specs, out_specs=P(), axis_names={"data"})
        actual = results(mapped, *map(jax.device_put, arguments, specs))
    assert_close(actual, results(functools.partial(stock, reduction="sum"), *arguments))


def test_a_confident_row_keeps_its_small_gradient_in_bfloat16():
    hidden, weight = 8 * jnp.eye(4, dtype=jnp.bfloat16), jnp.eye(4, dtype=jnp.bfloat16)
    actual, expected = (jax.grad(f, 1)(hidden, weight, None, None, np.arange(4)) for f in (ours, stock))
    np.testing.assert_allclose(actual.astype(jnp.float32), expected.astype(jnp.float32), rtol=3e-2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_full_logits_never_exist(reduction):
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((4096, 8), (16384, 8))]
    gradient = jax.grad(lambda h, w, y: linear_cross_entropy(h, w, y, reduction=reduction).sum(), (0, 1))
    compiled = jax.jit(gradient).lower(*shapes, np.zeros(4096, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 16384 * 4 / 4


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("table", [P(), P("model"), P(None, "data")])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_on_a_mesh_it_matches(kind, table, reduction):
    mesh, arguments = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), case(0, (4, 9), 10, 6)
    specs = P("data"), table, P(), P("data"), P("data")
    placed = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arguments, specs, strict=True)]
    actual = results(functools.partial(ours, chunk_size=2, reduction=reduction), *placed)
    assert_close(actual, results(functools.partial(stock, reduction=reduction), *arguments))


def test_within_shard_map_it_matches():
    def total(*arguments):
        return jax.lax.psum(ours(*arguments, chunk_size=4, reduction="sum"), "data")

    mesh, arguments = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), case(0, (4, 9), 10, 6)
    mapped = jax.shard_map(total, mesh=mesh, in_specs=(P("data"), P(), P(), P("data"), P("data")), out_specs=P())
    assert_close(results(mapped, *arguments), results(functools.partial(stock, reduction="sum"), *arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": np.ones((4, 5))}, "kernel transposed"),
        ({"labels": np.ones(3)}, "labels must be integers"),
        ({"labels": np.ones((3, 1), int)}, r"of shape \(3,\)"),
        ({"bias": np.ones(4)}, "each of the 5 rows"),
        ({"weights": np.ones(2)}, "must broadcast"),
        ({"reduction": "max"}, "'mean' or 'sum' or 'none'"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"softcap": float("nan")}, "softcap=nan must be a positive"),
        ({"z_loss": -1}, "z_loss=-1 must be"),
        ({"chunk_size": -1}, "chunk_size=-1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**{"hidden": np.ones((3, 4)), "weight": np.ones((5, 4)), "labels": [0, 1, 2], **options})
