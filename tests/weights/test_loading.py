import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import perfkit
from examples import assert_same
from perfkit._compat.orbax import ocp

MATRIX = np.arange(8, dtype=np.float32).reshape(2, 4)


class Net(nnx.Module):
    def __init__(self, seed=0, classes=4):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Linear(2, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Linear(2, 4, use_bias=False, rngs=nnx.Rngs(0))
        self.head = self.embed


def plain(seed):
    return {
        "w": jnp.full(2, seed, jnp.bfloat16),
        "host": np.full(2, seed * 2**40),
        "scalar": np.float32(seed),
        "key": jax.random.key(seed),
        "empty": jnp.zeros((0, 2)),
        "numbers": [seed, seed / 4, seed > 0],
        "text": "kept",
    }


MAKERS = {"nnx": Net, "equinox": lambda seed: eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed)), "plain": plain}


def values(state):
    return [leaf for leaf in jax.tree.leaves(state) if not callable(leaf)]


@pytest.mark.parametrize("source", ["file", "run", "step"])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_state_comes_back_whole(make, source, tmp_path):
    if source == "file":
        perfkit.save_weights(make(1), tmp_path / "model.safetensors")
    else:
        with perfkit.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(3, make(1))
    state, report = perfkit.load_weights(lambda: make(0), tmp_path / "3" if source == "step" else tmp_path)
    assert_same(values(state), values(make(1)), rtol=0)
    assert list(map(type, values(state))) == list(map(type, values(make(1))))
    assert report.loaded and not report.initialized and not report.unused


@pytest.mark.parametrize("like", [Net, Net(), nnx.eval_shape(Net)], ids=["function", "real", "abstract"])
def test_like_is_left_alone_and_the_result_can_be_donated(like, tmp_path):
    perfkit.save_weights(Net(1), tmp_path / "model.safetensors")
    model, _ = perfkit.load_weights(like, tmp_path)
    address = model.body.kernel[...].unsafe_buffer_pointer()
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(model.body.kernel.get_value())
    assert doubled.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(doubled, 2 * Net(1).body.kernel[...])
    if isinstance(like, Net) and isinstance(like.body.kernel.get_value(), jax.Array):
        np.testing.assert_array_equal(like.body.kernel[...], Net().body.kernel[...])


def test_a_large_tensor_can_be_donated_too(written):
    state, _ = perfkit.load_weights({"w": jnp.zeros(2**22)}, written({"w": np.ones(2**22, np.float32)}))
    address = state["w"].unsafe_buffer_pointer()
    assert jax.jit(lambda x: 2 * x, donate_argnums=0)(state["w"]).unsafe_buffer_pointer() == address


def test_a_run_gives_any_step_and_any_subtree(tmp_path):
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        for seed in 1, 2:
            model = Net(seed)
            checkpointer.save(seed, (model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))
    perfkit.save_weights(Net(), tmp_path / "exported.safetensors")
    assert_same(values(perfkit.load_weights(Net, tmp_path, at=0)[0]), values(Net(2)), rtol=0)
    head, _ = perfkit.load_weights(Net().head, tmp_path, at="0/head", step=1)
    assert_same(values(head), values(Net(1).head), rtol=0)
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"nothing at '0/haed' \(near: 0/head"):
        perfkit.load_weights(Net, tmp_path, at="0/haed")
    with pytest.raises(FileNotFoundError, match="no step 5"):
        perfkit.load_weights(Net, tmp_path, step=5)


def test_a_checkpoint_of_plain_orbax_loads(tmp_path):
    with ocp.StandardCheckpointer() as writer:
        writer.save(tmp_path / "state", nnx.state(Net(1).head))
    head, _ = perfkit.load_weights(Net().head, tmp_path / "state")
    assert_same(values(head), values(Net(1).head), rtol=0)


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float16, np.float64])
def test_floats_are_cast(stored, written):
    state, _ = perfkit.load_weights({"w": jnp.zeros((2, 4))}, written({"w": MATRIX.astype(stored)}))
    assert state["w"].dtype == jnp.float32 and state["w"].tolist() == MATRIX.tolist()


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        (np.ones(2, np.int8), jnp.float32, "w gives int8"),
        (np.ones(2, np.float32), jnp.int32, "w gives float32"),
        (np.ones(2, jnp.float8_e4m3fn), jnp.float32, "w gives F8_E4M3"),
        (np.full(2, 1e6, np.float32), jnp.float16, "cannot hold"),
        (np.full(2, 3.4e38, np.float32), jnp.bfloat16, "cannot hold"),
        (np.full(2, 2**40), jnp.int32, "cannot hold"),
    ],
)
def test_a_cast_that_would_change_the_meaning_is_refused_even_in_part(stored, wanted, message, written):
    file = written({"w": stored, "other": MATRIX})
    with pytest.raises(perfkit.CheckpointMismatchError, match=message):
        perfkit.load_weights({"w": jnp.zeros(2, wanted), "other": jnp.zeros((2, 4))}, file, partial=True)


def test_a_mismatch_lists_both_sides_and_near_names_before_any_read(written, reads):
    file = written({"body.kernel": MATRIX.T.copy(), "body.bais": MATRIX[0], "head.kernel": np.eye(4), "more": MATRIX})
    with pytest.raises(perfkit.CheckpointMismatchError) as caught:
        perfkit.load_weights(Net, file)
    for words in "body/bias: float32[4] here", "near: body.bais", '"transpose"', "head/bias", "more":
        assert words in str(caught.value)
    assert not reads


def test_partial_initialises_only_what_is_missing(tmp_path):
    perfkit.save_weights({"body": Net(1).body, "head": Net(1).head, "old": MATRIX}, tmp_path / "model.safetensors")
    model, report = perfkit.load_weights(lambda: Net(2, classes=3), tmp_path, partial=True)
    assert_same(values(model.body), values(Net(1).body), rtol=0)
    assert_same(values([model.head, model.dropout]), values([Net(2, 3).head, Net(2, 3).dropout]))
    assert report.loaded == ["body/bias", "body/kernel"]
    assert sorted(report.unused) == ["head/bias", "head/kernel", "old"]
    with pytest.raises(perfkit.CheckpointMismatchError, match="abstract"):
        perfkit.load_weights(nnx.eval_shape(lambda: Net(2, classes=3)), tmp_path, partial=True)


def test_partial_refuses_a_source_of_which_nothing_matches(written):
    file = written({"encoder.weight": MATRIX, "key": np.zeros(2, np.uint32)})
    with pytest.raises(perfkit.CheckpointMismatchError, match="body/kernel"):
        perfkit.load_weights({"model": Net(), "key": jax.random.PRNGKey(0)}, file, partial=True)


def test_a_run_has_a_shared_variable_under_each_of_its_paths(tmp_path):
    model = Tied()
    model.embed.kernel[...] = MATRIX
    model.embed.owner = model
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"ema": nnx.Sequential(model), "model": model})
    head, report = perfkit.load_weights(Tied().head, tmp_path, at="model/head")
    assert head.kernel[...].tolist() == MATRIX.tolist()
    assert perfkit.load_weights(Tied, tmp_path, at="model")[1].unused == report.unused == []


def test_linens_boxes_have_no_part_in_a_name(written):
    like = {"kernel": linen.Partitioned(jnp.zeros((2, 4)), (None, "model"))}
    state, report = perfkit.load_weights(like, written({"kernel": MATRIX}))
    assert (state["kernel"].value.tolist(), report.loaded) == (MATRIX.tolist(), ["kernel"])


def test_layers_of_several_float_types_stack_and_a_quantized_one_is_refused(written):
    like = {"w": jnp.zeros((2, 2, 4))}
    state, _ = perfkit.load_weights(like, written({"w.0": MATRIX.astype(np.float16), "w.1": MATRIX / 3}))
    assert state["w"].tolist() == [MATRIX.tolist(), (MATRIX / 3).tolist()]
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"float32 and int8.*quantized"):
        perfkit.load_weights(like, written({"w.0": MATRIX, "w.1": MATRIX.astype(np.int8)}), partial=True)


def test_random_streams_are_not_demanded_of_a_published_file(tmp_path):
    perfkit.save_weights(nnx.state(Net(1), nnx.Param), tmp_path / "model.safetensors")
    model, report = perfkit.load_weights(lambda: Net(2), tmp_path)
    assert report.initialized == ["dropout/rngs/count", "dropout/rngs/key"]
    assert_same(values(model.dropout), values(Net(2).dropout), rtol=0)


@pytest.mark.parametrize("names", [["embed.kernel"], ["head.kernel"], ["embed.kernel", "head.kernel"]], ids=str)
def test_a_shared_variable_loads_from_any_of_its_paths_and_stays_shared(names, written):
    model, report = perfkit.load_weights(Tied, written(dict.fromkeys(names, MATRIX)))
    assert model.head is model.embed and model.head.kernel[...].tolist() == MATRIX.tolist()
    assert (report.loaded, report.unused) == (["embed/kernel"], [])


def test_a_shared_variable_refuses_two_values(written):
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"embed\.kernel and head\.kernel differ"):
        perfkit.load_weights(Tied, written({"embed.kernel": MATRIX, "head.kernel": MATRIX + 1}))


def test_listed_layers_stack_in_the_order_of_their_numbers(written):
    file = written({f"layers.{n}.w": MATRIX + n for n in range(12)})
    state, report = perfkit.load_weights({"layers": {"w": jnp.zeros((12, 2, 4))}}, file)
    assert state["layers"]["w"][:, 0, 0].tolist() == list(range(12)) and not report.unused
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"layers\.0\.w to layers\.11\.w gives float32\[12,2,4\]"):
        perfkit.load_weights({"layers": {"w": jnp.zeros((6, 2, 4))}}, file)


def test_layers_with_a_gap_do_not_stack(written):
    with pytest.raises(perfkit.CheckpointMismatchError, match="not in the source"):
        perfkit.load_weights({"layers": jnp.zeros((2, 2, 4))}, written({"layers.0": MATRIX, "layers.2": MATRIX}))


def test_two_ways_to_stack_are_an_error(written):
    file = written({f"w.{i}.{j}": MATRIX + i - j for i in range(2) for j in range(2)})
    with pytest.raises(perfkit.CheckpointMismatchError, match="could be"):
        perfkit.load_weights({"w": [jnp.zeros((2, 2, 4))] * 2}, file)


def test_a_stack_is_read_once_for_all_of_its_layers(written, reads):
    stack = np.stack([MATRIX + n for n in range(4)])
    like = {"layers": [{"a": jnp.zeros((2, 4)), "b": jnp.zeros((2, 4))} for _ in range(3)]}
    state, report = perfkit.load_weights(like, written({"layers.a": stack, "layers.b": -stack}))
    assert [layer["b"][0, 0] for layer in state["layers"]] == [0, -1, -2]
    assert (reads, report.unused) == (["layers.a", "layers.b"], ["layers.a[3]", "layers.b[3]"])


def test_rules_rename_transpose_and_compute_and_the_first_counts(written):
    file = written({"a.w": MATRIX, "b.w": MATRIX + 1, "c_proj.w": MATRIX + 2})
    names = [
        ("a.w", "first", "transpose"),
        ("a.w", "tied"),
        ("{x}_proj.w", "{x}/flat", lambda array: array.reshape(-1)),
        ("{x}.w", "{x}/kernel"),
    ]
    expected = {"first": MATRIX.T, "tied": MATRIX, "c": {"flat": (MATRIX + 2).reshape(-1)}, "b": {"kernel": MATRIX + 1}}
    state, _ = perfkit.load_weights(jax.tree.map(jnp.zeros_like, expected), file, names=names)
    assert jax.tree.all(jax.tree.map(np.array_equal, state, expected))


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ([("a.wieght", "w")], perfkit.CheckpointMismatchError, r"'a.wieght'.* matches no name .*near: a.weight"),
        ([("a.weight", "v")], perfkit.CheckpointMismatchError, r"'v'\) matches no path"),
        ([("a.weight", "w"), ("b.weight", "w")], perfkit.CheckpointMismatchError, "two names for the path w"),
        ([("{x}.weight", "w")], perfkit.CheckpointMismatchError, "a.weight and b.weight"),
        ([("a.weight", "w", np.ravel)], perfkit.CheckpointMismatchError, r"a.weight gives float32\[8\]"),
        ([("a.weight", "{x}")], ValueError, "but not in 'a.weight'"),
        ([("a.weight", "w", "T")], ValueError, "transpose"),
        (("a.weight", "w"), TypeError, "It holds 'a.weight'"),
        ({"a.weight": "w"}, TypeError, "a dict"),
    ],
)
def test_a_bad_rule_is_named(names, error, message, written):
    file = written({"a.weight": MATRIX, "b.weight": MATRIX})
    with pytest.raises(error, match=message):
        perfkit.load_weights({"w": jnp.zeros((2, 4))}, file, names=names, partial=True)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_loaded_and_initialised_arrays_go_to_their_shards(kind, tmp_path):
    mesh = jax.make_mesh((4,), ("model",), axis_types=(kind,))
    perfkit.save_weights({"body": Net(1).body}, tmp_path / "model.safetensors")
    model, _ = perfkit.load_weights(Net, tmp_path, partial=True, mesh=mesh, rules=[("kernel", P(None, "model"))])
    for layer, expected in (model.body, Net(1).body), (model.head, Net().head):
        assert layer.kernel[...].sharding == jax.NamedSharding(mesh, P(None, "model"))
        np.testing.assert_allclose(layer.kernel[...], expected.kernel[...], rtol=1e-6)
    again, _ = perfkit.load_weights(model, tmp_path, partial=True)
    assert again.body.kernel[...].sharding == model.body.kernel[...].sharding


def test_a_forgotten_part_or_return_is_named(tmp_path):
    file = tmp_path / "model.safetensors"
    perfkit.save_weights([{"w": jnp.ones(2)}], file)
    with pytest.raises(perfkit.CheckpointMismatchError, match='such paths within "0"'):
        perfkit.load_weights({"w": jnp.zeros(2)}, file)
    with pytest.raises(ValueError, match="must return the state"):
        perfkit.load_weights(lambda: None, file)
    assert perfkit.load_weights({}, file)[1].unused == ["0/w"]
