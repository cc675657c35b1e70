import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas import tpu as pallas_tpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from perfkit.kernels import attention, nnx_attention

stock = jax.nn.dot_product_attention


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def value_and_gradients(function, *floats):
    def total(*floats):
        result = jax.tree.leaves(function(*floats))
        return jnp.sin(result[0].astype(jnp.float32)).sum(), result

    gradients, result = jax.jit(jax.grad(total, range(len(floats)), has_aux=True))(*floats)
    return [*result, *gradients]


def assert_close(ours, theirs, tolerance=2e-4):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance * max(np.abs(b[np.abs(b) < 1e30]).max(initial=0), 1)
        )


def random_case(seed):
    random = np.random.default_rng(seed)
    batch, key_heads, group, width = (int(random.integers(1, most)) for most in (4, 3, 4, 12))
    queries = int(random.choice([1, 7, 16, 33, 50]))
    keys, heads = int(random.choice([queries, queries, 1, 9, 41])), key_heads * group
    dtype = jnp.bfloat16 if seed % 4 == 3 else jnp.float32

    def maybe(make):
        return make() if random.random() < 0.4 else None

    def broadcastable():
        return [size if random.random() < 0.7 else 1 for size in (batch, heads, queries, keys)][random.integers(3) :]

    floats = [normal(seed, batch, queries, heads, width, dtype=dtype)]
    floats += [normal(seed + n, batch, keys, key_heads, width, dtype=dtype) for n in (1, 2)]
    floats += [normal(seed, *broadcastable(), dtype=dtype)] * (random.random() < 0.4)
    options = {
        "mask": maybe(lambda: random.random(broadcastable()) < random.choice([0.05, 0.7])),
        "scale": maybe(lambda: random.uniform(0.1, 1)),
        "is_causal": bool(random.integers(2)),
        "query_seq_lengths": maybe(lambda: random.integers(queries + 1, size=batch, dtype=np.int32)),
        "key_value_seq_lengths": maybe(lambda: random.integers(keys + 1, size=batch, dtype=np.int32)),
        "local_window_size": maybe(lambda: (int(random.integers(12)), int(random.integers(4))) if seed % 3 else 5),
        "return_residual": bool(random.integers(2)),
    }
    return floats, options, int(random.choice([3, 8, 16, 64]))


@pytest.mark.parametrize("first", range(0, 32, 8))
@pytest.mark.slow
def test_values_and_gradients_match_jax_over_random_cases(first, thorough):
    for seed in range(100 * first, 100 * first + (100 if thorough else 8)):
        floats, options, size = random_case(seed)
        ours = value_and_gradients(functools.partial(attention, block_size=size, **options), *floats)
        wide = value_and_gradients(functools.partial(stock, **options), *(a.astype(jnp.float32) for a in floats))
        dtype = floats[0].dtype
        assert_close(ours, [a.astype(dtype) for a in wide], 2e-4 if dtype == jnp.float32 else 4e-2)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.slow
def test_fully_masked_rows_and_huge_biases_match_jax(is_causal):
    floats = [normal(n, 2, 20, 2, 4) for n in range(3)]
    mask = np.ones((20, 20), bool)
    mask[[0, 11]] = False
    bias = np.zeros((20, 20), np.float32)
    bias[5], bias[:, 3] = -1e9, -np.inf
    ours, theirs = (
        value_and_gradients(functools.partial(function, bias=bias, mask=mask, is_causal=is_causal), *floats)
        for function in (functools.partial(attention, block_size=8), stock)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(("dtype", "offset", "size"), [(jnp.bfloat16, 4, 1), (jnp.float16, 0, 1e-4)])
@pytest.mark.slow
def test_narrow_gradients_are_about_as_accurate_as_jaxs(dtype, offset, size):
    floats = [(normal(n, 1, 512, 1, 16) + n * offset).astype(dtype) for n in range(3)]
    cotangent = (size * normal(3, 1, 512, 1, 16)).astype(dtype)

    def gradients(function, dtype):
        pull_back = jax.vjp(function, *(array.astype(dtype) for array in floats))[1]
        return np.array(pull_back(cotangent.astype(dtype)), np.float32).reshape(3, -1)

    exact = gradients(stock, jnp.float32)
    ours, theirs = (np.linalg.norm(gradients(f, dtype) - exact, axis=1) for f in (attention, stock))
    assert np.all(ours < 6 * theirs)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_it_needs_no_implicit_promotion(dtype):
    x, lengths = normal(0, 2, 20, 2, 4, dtype=dtype), np.array([20, 3], np.int32)
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "local_window_size": 5, "block_size": 8}
    expected = value_and_gradients(functools.partial(attention, **options), x, x, x)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = value_and_gradients(functools.partial(attention, **options), x, x, x)
    assert_close(actual, expected)


@pytest.mark.slow
def test_it_works_without_a_batch_under_vmap_with_a_traced_scale_and_twice_differentiated():
    floats = [normal(n, 2, 20, 2, 4) for n in range(3)]

    def uses(function):
        def curvature(q, k, v, scale):
            inner = jax.vmap(functools.partial(function, scale=scale, is_causal=True))
            return jax.grad(lambda q: jnp.square(inner(q, k, v)).sum())(q)

        return value_and_gradients(curvature, *floats, jnp.float32(0.4))

    assert_close(uses(functools.partial(attention, block_size=8)), uses(stock), 1e-3)


def test_it_skips_masked_tiles_and_needs_a_fraction_of_the_memory():
    x = jax.ShapeDtypeStruct((1, 2048, 2, 16), jnp.float32)

    def gradient(function, **options):
        return jax.jit(jax.grad(lambda *qkv: function(*qkv, **options).sum(), (0, 1, 2))).trace(x, x, x)

    for options, tiles in ({}, 64), ({"is_causal": True}, 36), ({"local_window_size": (256, 0)}, 15):
        assert str(gradient(attention, block_size=256, **options).jaxpr).count(f"length={tiles}\n") == 2
    ours, theirs = (gradient(f).lower().compile().memory_analysis().temp_size_in_bytes for f in (attention, stock))
    assert ours < theirs / 10


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "manual"])
@pytest.mark.slow
def test_on_a_mesh_it_matches_and_gathers_nothing(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto if kind == "manual" else kind,) * 2)
    spec, floats, bias = P("data", None, "model"), [normal(n, 4, 20, 2, 4) for n in range(3)], normal(3, 20, 20)
    function = functools.partial(attention, is_causal=True, block_size=8)
    if kind == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=(spec, spec, spec, P()), out_specs=spec)
    placed = [*jax.device_put(floats, NamedSharding(mesh, spec)), jax.device_put(bias, NamedSharding(mesh, P()))]
    assert_close(
        value_and_gradients(function, *placed),
        value_and_gradients(functools.partial(stock, is_causal=True), *floats, bias),
    )
    gradient = jax.jit(jax.grad(lambda *floats: function(*floats).sum(), (0, 1, 2)))
    assert "all-gather" not in gradient.lower(*placed).compile().as_text()


@pytest.mark.parametrize("heads", [None, "model"])
@pytest.mark.slow
def test_it_works_where_some_explicit_axes_are_manual(heads):
    floats = [normal(n, 4, 20, 2, 4) for n in range(3)]
    function = functools.partial(attention, is_causal=True, block_size=8)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        mapped = jax.shard_map(function, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        actual = value_and_gradients(mapped, *jax.device_put(floats, P("data", None, heads)))
    assert_close(actual, value_and_gradients(function, *floats))


@pytest.mark.parametrize("shape", [(9, 8), (2, 9, 8), (2, 3, 9, 8)])
@pytest.mark.parametrize(
    "options",
    [{}, {"dropout_rate": 0.5, "deterministic": False}, {"precision": "highest"}, {"precision": "F32_F32_F32"}],
)
@pytest.mark.slow
def test_the_adapter_matches_flax(shape, options):
    x = normal(0, *shape)
    mask = nnx.make_causal_mask(x[..., 0])

    def layer(function):
        made = nnx.MultiHeadAttention(2, 8, decode=False, attention_fn=function, rngs=nnx.Rngs(0), **options)
        return made(x, mask=mask, rngs=nnx.Rngs(1))

    assert_close([layer(nnx_attention)], [layer(nnx.dot_product_attention)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": np.ones((1, 4, 3, 2)), "value": np.ones((1, 4, 3, 2))}, "a multiple of the key's"),
        ({"value": np.ones((1, 4, 2, 2), np.float16)}, "one float type"),
        ({"mask": np.ones((4, 4))}, "mask must be bool"),
        ({"bias": np.ones((4, 3))}, "does not broadcast"),
        ({"query_seq_lengths": [1, 2]}, "must be 1 integers"),
        ({"local_window_size": (1, 2, 3)}, "a pair"),
        ({"implementation": "flash"}, "'blockwise', 'xla'"),
        ({"scale": np.ones(2)}, "one number"),
        ({"block_size": 0}, "block_size=0"),
        ({"implementation": "xla", "block_size": 8}, "has no block_size"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        attention(**{**dict.fromkeys(("query", "key", "value"), np.ones((1, 4, 2, 2))), **options})


def assert_vendor_matches(implementation, dtype, tolerance):
    floats = [normal(n, 1, 256, heads, 128, dtype=dtype) for n, heads in enumerate((2, 1, 1))]
    ours = value_and_gradients(functools.partial(attention, is_causal=True, implementation=implementation), *floats)
    assert_close(ours, value_and_gradients(functools.partial(stock, is_causal=True), *floats), tolerance)


@pytest.mark.slow
def test_pallas_matches_in_its_interpreter():
    with pallas_tpu.force_tpu_interpret_mode():
        assert_vendor_matches("pallas", jnp.float32, 1e-3)


@pytest.mark.gpu
def test_cudnn_matches():
    assert_vendor_matches("cudnn", jnp.bfloat16, 4e-2)


@pytest.mark.tpu
def test_pallas_matches():
    assert_vendor_matches("pallas", jnp.bfloat16, 4e-2)


@pytest.mark.parametrize(
    "name", [pytest.param("cudnn", marks=pytest.mark.gpu), pytest.param("pallas", marks=pytest.mark.tpu)]
)
def test_the_vendors_kernel_is_a_candidate(name, capsys):
    x = normal(0, 1, 512, 2, 128, dtype=jnp.bfloat16)
    perfkit.compile(lambda x: attention(x, x, x, is_causal=True), tune=True)(x)
    assert name in capsys.readouterr().err
