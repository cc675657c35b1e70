"""The reference is where Flax itself puts each variable."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import perfkit

ones = nnx.initializers.ones
KEY = jax.random.key(0)
X = np.ones((4, 4), np.float32)


@pytest.fixture
def mesh():
    return perfkit.DistributedUtils.create_mesh((2, 2), ("a", "b"))


def specs(state):
    def padded(leaf):
        return (*leaf.sharding.spec, *[None] * leaf.ndim)[: leaf.ndim]

    return {jax.tree_util.keystr(path): padded(leaf) for path, leaf in jax.tree.leaves_with_path(state)}


class Scale(nnx.Module):
    def __init__(self, shape):
        self.scale = nnx.Param(jnp.ones(shape), out_sharding=("b",))


class Custom(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones((4, 8)), out_sharding=("a", "b"))
        self.norm = Scale((8,))


def linear(spec=(None, "b")):
    kernel, bias = nnx.with_partitioning(ones, spec), nnx.with_partitioning(ones, ("b",))
    return nnx.Linear(4, 8, kernel_init=kernel, bias_init=bias, rngs=nnx.Rngs(0))


def stacked(make, size=2, **options):
    return lambda: nnx.vmap(lambda _: make(), **options)(jnp.arange(size))


def attention():
    init = nnx.with_partitioning(ones, (None, "b"))
    return nnx.MultiHeadAttention(2, 4, 8, kernel_init=init, use_bias=False, decode=False, rngs=nnx.Rngs(0))


MODELS = {
    "vmap": stacked(linear),
    "jax.vmap": lambda: jax.vmap(lambda _: linear())(jnp.arange(2)),
    "scan": lambda: nnx.scan(lambda _: linear(), in_axes=0, out_axes=0)(jnp.arange(2)),
    "nested": stacked(stacked(Custom, 3)),
    "stacked and not": lambda: {"blocks": stacked(Custom)(), "table": Scale((6, 8))},
    "short, unstacked": lambda: {"first": linear(("b",)), "attention": attention()},
    "short, stacked": stacked(lambda: {"first": linear(("b",)), "attention": attention()}),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_nnx_variables_go_where_flax_puts_them(make, mesh):
    with jax.set_mesh(mesh):
        reference = make()
    with nnx.use_eager_sharding(False):
        model = jax.eval_shape(make)
    assert specs(perfkit.shard(model, mesh)) == specs(reference)
    assert specs(perfkit.shard(reference, mesh)) == specs(reference)


def test_a_placed_array_shows_which_dimensions_its_annotation_means(mesh):
    with jax.set_mesh(mesh):
        state = stacked(lambda: Scale((8,)))(), stacked(linear, out_axes=1)()
    assert list(specs(perfkit.shard(state, mesh)).values()) == [(None, "b"), ("b", None), (None, None, "b")]


def test_a_stack_with_metadata_is_split_by_it(mesh):
    with nnx.use_eager_sharding(False):
        model = stacked(linear, transform_metadata={nnx.PARTITION_NAME: "a"})()
    assert list(specs(perfkit.shard(model, mesh)).values()) == [("a", "b"), ("a", None, "b")]


def test_moments_of_a_stack_follow_their_parameters(mesh, tmp_path):
    def make():
        model = stacked(linear, 3)()
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        fresh, _ = checkpointer.restore_or_init(make, mesh=mesh)
        checkpointer.save(1, fresh)
        restored, _ = checkpointer.restore_or_init(make, mesh=mesh)
    assert [spec for spec in specs(fresh).values() if spec] == [(None, "b"), (None, None, "b")] * 3
    assert specs(restored) == specs(fresh)


def test_init_shows_what_the_shapes_cannot(mesh, tmp_path):
    def make():
        experts = {"w": nnx.Param(jnp.ones((2, 4, 8)), out_sharding=("a", None))}
        model = nnx.List([nnx.Dict(experts), stacked(lambda: Scale((8,)))()])
        return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    with perfkit.Checkpointer(tmp_path) as checkpointer:
        fresh, _ = checkpointer.restore_or_init(make, mesh=mesh)
        checkpointer.save(1, fresh)
        restored, _ = checkpointer.restore_or_init(make, mesh=mesh)
    assert [spec for spec in specs(fresh).values() if spec] == [("a", None, None), (None, "b")] * 2
    assert specs(restored) == specs(fresh)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(4, kernel_init=nn.with_logical_partitioning(ones, ("embed", "mlp")))(x), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, kernel_init=nn.with_partitioning(ones, ("a", None)), name="first")(x)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(Layer, metadata_params={nn.PARTITION_NAME: "layers"}, **options)(name="stack")(x, None)[0]


LOGICAL = (("mlp", "b"), ("embed", "b"), ("embed", "a"))  # The second rule for `embed` counts, as `b` is taken.
LINEN_SPECS = [(None,), ("a", None), (None, None), (None, "a", "b")]


@pytest.mark.slow
def test_a_linen_train_state_is_made_trained_and_restored_in_its_shards(mesh, tmp_path):
    model, optimizer = Linen(), optax.adam(0.1)

    def make():
        return TrainState.create(apply_fn=model.apply, params=model.init(KEY, X)["params"], tx=optimizer)

    def train(state, x):
        return state.apply_gradients(grads=jax.grad(lambda p: model.apply({"params": p}, x).sum())(state.params))

    step = perfkit.compile(train, mesh=mesh)
    other = perfkit.DistributedUtils.create_mesh((1, 4), ("a", "b"))
    with nn.logical_axis_rules(LOGICAL), perfkit.Checkpointer(tmp_path) as checkpointer:
        state = step(checkpointer.restore_or_init(make, mesh=mesh)[0], X)
        checkpointer.save(1, state)
        restored, _ = checkpointer.restore_or_init(make, mesh=other)
    for one in state, restored:
        assert list(specs((one.params, one.opt_state[0].mu)).values()) == LINEN_SPECS * 2
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    # Without logical rules the annotations say nothing, so the arrays stay as they are.
    assert specs(perfkit.shard(state.params, mesh)) == specs(state.params)


def test_linen_under_jax_vmap_and_linen_attention(mesh):
    init = nn.with_partitioning(ones, (None, "b"))
    ensemble = jax.eval_shape(jax.vmap(nn.Dense(8, kernel_init=init).init, (0, None)), jax.random.split(KEY), X)
    assert list(specs(perfkit.shard(ensemble, mesh)).values()) == [(None, None), (None, None, "b")]
    heads = jax.eval_shape(nn.MultiHeadAttention(2, kernel_init=init, use_bias=False).init, KEY, X)
    assert list(specs(perfkit.shard(heads, mesh)).values()) == [(None, "b", None)] * 4


def test_annotations_cross_the_bridge(mesh, tmp_path):
    def to_nnx():
        return nnx.bridge.ToNNX(Layer(), rngs=nnx.Rngs(0)).lazy_init(X, None)

    def to_linen():
        return nnx.bridge.to_linen(nnx.Linear, 4, 8, kernel_init=nnx.with_partitioning(ones, ("a", "b"))).init(KEY, X)

    for make in to_nnx, to_linen:
        with nn.logical_axis_rules(LOGICAL), perfkit.Checkpointer(tmp_path / make.__name__) as checkpointer:
            fresh, _ = checkpointer.restore_or_init(make, mesh=mesh)
            checkpointer.save(1, fresh)
            restored, _ = checkpointer.restore_or_init(make, mesh=mesh)
        for state in fresh, restored:
            assert [spec for path, spec in specs(state).items() if "kernel" in path] == [("a", "b")]
