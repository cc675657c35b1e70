"""What `attention` takes beyond JAX's own: segment ids, a cap on the scores, and another width for the values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from stand_in_gpu import pretending

import perfkit
from perfkit._compat import tracing
from perfkit.kernels import attention

SEGMENTS = np.sort(np.random.default_rng(0).integers(3, size=(4, 16)))


def by_the_book(query, key, value, bias=0.0, *, visible=True, softcap=None, real_queries=True):
    key, value = (jnp.repeat(array, query.shape[2] // key.shape[2], 2) for array in (key, value))
    scores = jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[-1] ** 0.5
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    weights = jax.nn.softmax(jnp.where(visible, scores + bias, -1e30))
    return jnp.einsum("bhts,bshd->bthd", weights, value) * real_queries


def same_segment(query_ids, key_ids):
    return query_ids[:, None, :, None] == key_ids[:, None, None, :]


def normals(*shapes, seed=0, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    return [jnp.asarray(1.5 * random.normal(size=shape), dtype) for shape in shapes]


def operands(value_width=4, dtype=jnp.float32):
    return normals((4, 16, 4, 8), (4, 16, 2, 8), (4, 16, 2, value_width), dtype=dtype)


def with_gradients(function):
    def run(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back(jnp.cos(result))

    return jax.jit(run)


def assert_matches(ours, reference, arrays, tolerance=2e-4):
    actual = with_gradients(ours)(*arrays)
    expected = with_gradients(reference)(*(np.asarray(array, np.float32) for array in arrays))
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, arrays[0].dtype)
        np.testing.assert_allclose(np.float32(one), other, atol=tolerance * max(np.abs(other).max(), 1))


def random_case(seed):
    """Arrays, the options of `attention`, and the same options for `by_the_book`."""
    random = np.random.default_rng(seed)
    batch, key_heads, group, width, value_width = (int(random.integers(1, most)) for most in (4, 3, 3, 10, 10))
    queries = int(random.choice([1, 7, 16, 33]))
    keys = int(random.choice([queries, queries, 1, 21]))
    shapes = [(batch, queries, key_heads * group, width), (batch, keys, key_heads, width)]
    shapes.append((batch, keys, key_heads, value_width))
    if random.integers(2):
        shapes.append((1, key_heads * group, queries, keys))
    options = {"softcap": [None, 0.7, 5][random.integers(3)], "is_causal": bool(random.integers(2))}
    book = {"softcap": options["softcap"], "visible": np.ones((batch, 1, queries, keys), bool)}
    distance = np.arange(queries)[:, None] - np.arange(keys)
    if options["is_causal"]:
        book["visible"] &= distance >= 0
    if random.random() < 0.7:
        options["segment_ids"] = tuple(random.integers(3, size=(batch, length)) for length in (queries, keys))
        book["visible"] &= same_segment(*options["segment_ids"])
    if random.random() < 0.3:
        options["mask"] = random.random((queries, keys)) < 0.7
        book["visible"] &= options["mask"]
    if random.random() < 0.3:
        options["local_window_size"] = (4, 2)
        book["visible"] &= (distance <= 4) & (distance >= -2)
    if random.random() < 0.3:
        options["key_value_seq_lengths"] = random.integers(keys + 1, size=batch)
        book["visible"] &= np.arange(keys) < options["key_value_seq_lengths"][:, None, None, None]
    if random.random() < 0.3:
        options["query_seq_lengths"] = random.integers(queries + 1, size=batch)
        book["real_queries"] = (np.arange(queries) < options["query_seq_lengths"][:, None])[:, :, None, None]
    dtype = jnp.bfloat16 if seed % 4 == 3 else jnp.float32
    return normals(*shapes, seed=seed, dtype=dtype), options, book


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"block_size": 8}, {"implementation": "xla"}])
def test_values_and_gradients_match_the_textbook_over_random_cases(setting, thorough):
    for seed in range(200 if thorough else 6):
        arrays, options, book = random_case(seed)
        ours = functools.partial(attention, **options, **setting)
        tolerance = 2e-4 if arrays[0].dtype == jnp.float32 else 0.06
        assert_matches(ours, functools.partial(by_the_book, **book), arrays, tolerance)


def test_a_packed_sequence_gives_what_its_parts_give_alone():
    query, key, value = (array[0] for array in operands())
    options = {"is_causal": True, "softcap": 2.0, "return_residual": True}
    packed = attention(query, key, value, segment_ids=[7] * 8 + [2] * 8, block_size=4, **options)
    alone = attention(query[8:], key[8:], value[8:], implementation="xla", **options)
    assert [array.shape for array in packed] == [(16, 4, 4), (16, 4)]
    for whole, part in zip(packed, alone, strict=True):
        np.testing.assert_allclose(whole[8:], part, atol=1e-5)


def test_segment_ids_need_no_mask_of_all_scores():
    array = jax.ShapeDtypeStruct((1, 4096, 1, 8), jnp.float32)
    ids = jax.ShapeDtypeStruct((1, 4096), jnp.int32)
    gradient = jax.grad(lambda x, ids: attention(x, x, x, segment_ids=ids, softcap=30.0).sum())
    assert jax.jit(gradient).lower(array, ids).compile().memory_analysis().temp_size_in_bytes < 4096**2 / 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_they_work_on_a_mesh(kind):
    def ours(query, key, value, ids):
        return attention(query, key, value, segment_ids=ids, softcap=2.0, block_size=8)

    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto if kind == AxisType.Auto else AxisType.Explicit,))
    if kind == AxisType.Manual:
        ours = jax.shard_map(ours, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    *arrays, ids = jax.device_put([*operands(), SEGMENTS], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(lambda *arrays: jnp.sin(ours(*arrays)).sum(), (0, 1, 2)))(*arrays, ids)
    reference = functools.partial(by_the_book, visible=same_segment(SEGMENTS, SEGMENTS), softcap=2.0)
    _, expected = with_gradients(reference)(*operands())
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


@pytest.mark.parametrize(
    ("value_width", "options"),
    [(8, {"block_size": 8}), (4, {"block_size": 8}), (4, {"implementation": "xla", "softcap": 2.0})],
)
def test_heads_stay_split_over_an_explicit_axis_beside_a_manual_one(value_width, options):
    mesh = jax.make_mesh((1, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    sharding = NamedSharding(mesh, P("data", None, "model"))
    arrays = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array in operands(value_width)]
    ours = functools.partial(attention, **options)
    with jax.set_mesh(mesh):
        ours = jax.shard_map(ours, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        result, _ = with_gradients(ours).trace(*arrays).out_info
    assert result.sharding.spec[2] == "model"


@pytest.mark.slow
@pytest.mark.parametrize(("softcap", "expected"), [(None, "cudnn"), (2.0, "xla")])
def test_a_gpu_takes_cudnn_unless_the_scores_are_capped(softcap, expected, monkeypatch):
    monkeypatch.setattr(tracing, "device_count", lambda: 1)
    arrays = operands(16, jnp.bfloat16)
    ours = functools.partial(attention, segment_ids=SEGMENTS, softcap=softcap)
    reference = functools.partial(by_the_book, visible=same_segment(SEGMENTS, SEGMENTS), softcap=softcap)
    with pretending("gpu"):
        assert perfkit.compile(ours, cache=False).precompile(*arrays).hyperparams["attention"] == {
            "implementation": expected
        }
        assert_matches(ours, reference, arrays, 0.06)


@pytest.mark.slow
def test_pallas_takes_another_width_in_its_interpreter():
    arrays = normals((1, 128, 1, 128), (1, 128, 1, 128), (1, 128, 1, 64))
    with pallas_tpu.force_tpu_interpret_mode():
        assert_matches(functools.partial(attention, implementation="pallas"), by_the_book, arrays, 1e-3)


@pytest.mark.slow
def test_a_step_with_all_three_can_be_tuned():
    def loss(query, key, value, ids):
        return jnp.sin(attention(query, key, value, segment_ids=ids, softcap=2.0)).sum()

    step = perfkit.compile(jax.grad(loss), tune=True, cache=False)
    reference = functools.partial(by_the_book, visible=same_segment(SEGMENTS, SEGMENTS), softcap=2.0)
    _, (expected, _, _) = with_gradients(reference)(*operands())
    np.testing.assert_allclose(step(*operands(), SEGMENTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": SEGMENTS[:, :9]}, r"segment_ids must be integers of shape \(4, 16\) for the queries"),
        ({"segment_ids": (SEGMENTS, SEGMENTS / 2)}, "for the keys, not float32"),
        ({"segment_ids": (SEGMENTS, SEGMENTS.astype(np.uint8))}, "of one type"),
        ({"segment_ids": (SEGMENTS,) * 3}, "a tuple of 3"),
        ({"softcap": 0}, "softcap=0 must be a positive"),
        ({"softcap": True}, "softcap=True must be a positive"),
        ({"softcap": 2.0, "implementation": "cudnn"}, "takes no softcap"),
        ({"segment_ids": SEGMENTS, "implementation": "pallas"}, "takes no .* segment_ids"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        attention(*operands(), **options)
