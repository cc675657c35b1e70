"""Attention's untuned choices on GPUs and TPUs, with stand-ins for the hardware."""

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

stock = jax.nn.dot_product_attention
MASK = np.random.default_rng(0).random((4, 1, 16, 16)) > 0.5
MASK[:, :, 3] = False


def operands(length=16, width=8, dtype=jnp.bfloat16, batch=4, heads=(4, 2, 2)):
    random = np.random.default_rng(1)
    return [jnp.asarray(random.normal(size=(batch, length, count, width)), dtype) for count in heads]


def with_gradients(function):
    def run(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back(jnp.cos(result))

    return run


def assert_close(ours, theirs, tolerance=0.06):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(np.float32(one), np.float32(other), atol=tolerance * np.abs(np.float32(other)).max())


def choice(function, *arrays):
    step = perfkit.compile(function, cache=False)
    step.precompile(*arrays)
    return step.status().hyperparams["attention"]["implementation"]


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ({}, {"is_causal": True}, "cudnn"),
        ({"dtype": jnp.float32}, {}, "xla"),
        ({"length": 15}, {}, "xla"),
        ({}, {"bias": np.ones((16, 16))}, "xla"),
        ({}, {"mask": MASK}, "xla"),  # Without a mesh, it is unknown how several devices split it.
    ],
)
def test_a_gpu_takes_cudnn_wherever_it_suits(arrays, options, expected):
    with pretending("gpu"):
        assert choice(functools.partial(attention, **options), *operands(**arrays)) == expected


def test_a_gpu_takes_the_loop_only_where_the_scores_are_huge():
    huge = jax.ShapeDtypeStruct((1, 2**14, 2, 8), jnp.float32)
    with pretending("gpu"):
        assert choice(attention, huge, huge, huge) == "blockwise"


@pytest.mark.parametrize(("platform", "reason"), [("gpu", "cuDNN is not detected"), ("tpu", "pallas.* not compile")])
def test_a_kernel_that_does_not_compile_gives_way_with_the_reason(platform, reason, monkeypatch):
    monkeypatch.setattr(tracing, "device_count", lambda: 1)
    arrays = operands(512, 128, batch=1, heads=(1, 1, 1))
    with pretending(platform, has_cudnn=False), pytest.warns(perfkit.TuningWarning, match=reason):
        assert_close(attention(*arrays), stock(*arrays))


@pytest.mark.slow
def test_cudnn_matches_also_for_a_query_that_sees_no_key(monkeypatch):
    options = {"is_causal": True, "local_window_size": (2, 0)}
    monkeypatch.setattr(tracing, "device_count", lambda: 1)
    ours, theirs = (functools.partial(function, mask=MASK, **options) for function in (attention, stock))
    with pretending("gpu"):
        assert choice(ours, *operands()) == "cudnn"
        assert_close(jax.jit(with_gradients(ours))(*operands()), jax.jit(with_gradients(theirs))(*operands()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AxisType.Explicit, [P("a", None, "b")] * 3),
        (AxisType.Auto, [P(None, "a"), P("b"), P(None, None, None, "a")]),
    ],
)
def test_cudnn_takes_any_split(kind, specs):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    ours, theirs = (functools.partial(function, mask=MASK, is_causal=True) for function in (attention, stock))
    placed = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(operands(), specs, strict=True)]
    with pretending("gpu"):
        step = perfkit.compile(with_gradients(ours), mesh=mesh)
        assert_close(step(*placed), jax.jit(with_gradients(theirs))(*operands()))
    assert step.status().hyperparams["attention"] == {"implementation": "cudnn"}


@pytest.mark.parametrize(("platform", "name"), [("gpu", "cudnn"), ("tpu", "pallas")])
def test_a_vendors_kernel_gets_each_devices_share_where_it_lies(platform, name):
    mesh = jax.make_mesh((2, 2), ("model", "data"), (AxisType.Auto,) * 2)
    query = jax.ShapeDtypeStruct((6, 128, 2, 128), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", None, "model")))
    jaxprs = []

    def attend(query):
        jaxprs.append(jax.make_jaxpr(functools.partial(attention, implementation=name))(query, query, query))

    with pretending(platform):
        perfkit.compile(attend, mesh=mesh).lower(query)
    assert "in_specs=(P('data', None, 'model')," in str(jaxprs[0])


@pytest.mark.slow
def test_a_gpu_takes_any_vmap():
    query, key, value = operands()

    def mapped(function):
        return jax.jit(with_gradients(jax.vmap(jax.jit(function), (1, None, None))))

    arrays = jnp.stack([query, 2 * query], 1), key, value
    with pretending("gpu"):
        assert_close(mapped(attention)(*arrays), mapped(stock)(*arrays))


@pytest.mark.slow
def test_one_gpu_takes_a_mask_under_vmap(monkeypatch):
    def mapped(function):
        return jax.jit(jax.vmap(lambda query, key, value, mask: function(query, key, value, mask=mask)))

    monkeypatch.setattr(tracing, "device_count", lambda: 1)
    with pretending("gpu"):
        assert_close(mapped(attention)(*operands(), MASK), mapped(stock)(*operands(), MASK))


def in_scan(function):
    return lambda query, *rest: jax.lax.scan(lambda query, _: (function(query, *rest), None), query, length=2)[0]


def in_shard_map(implementation, transform=lambda function: function):
    """The keys and values are shared, so their gradients are sums over the devices."""
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    attend = transform(functools.partial(attention, is_causal=True, implementation=implementation))
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    return jax.jit(with_gradients(lambda query, key, value: sharded(query, key[:1], value[:1])))


@pytest.mark.slow
def test_cudnn_matches_within_shard_map():
    with pretending("gpu"):
        assert_close(in_shard_map("cudnn")(*operands(batch=2)), in_shard_map("xla")(*operands(batch=2)))


@pytest.mark.slow
def test_pallas_lowers_and_matches_within_shard_map():
    arrays = operands(128, 128, jnp.float32, batch=2, heads=(2, 1, 1))
    for transform in jax.checkpoint, lambda function: jax.vmap(jax.jit(function)), in_scan:
        lowered = in_shard_map("pallas", transform).trace(*arrays).lower(lowering_platforms=("tpu",))
        assert lowered.as_text().count("tpu_custom_call") >= 3
    with pallas_tpu.force_tpu_interpret_mode():
        assert_close(in_shard_map("pallas")(*arrays), in_shard_map("xla")(*arrays), 1e-3)


@pytest.mark.gpu
def test_a_real_gpu_takes_cudnn_and_matches_with_a_mask():
    arrays = operands(width=64)
    ours, theirs = (functools.partial(function, mask=MASK, is_causal=True) for function in (attention, stock))
    with jax.set_mesh(perfkit.DistributedUtils.create_mesh((1,), ("data",))):
        assert choice(ours, *arrays) == "cudnn"
        assert_close(jax.jit(with_gradients(ours))(*arrays), jax.jit(with_gradients(theirs))(*arrays))
