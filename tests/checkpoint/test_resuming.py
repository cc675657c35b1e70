"""A script resumes its own run, whatever training did to the state, and edited numbers take effect."""

import json
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct

import perfkit
from counting import counted
from examples import assert_same
from perfkit.checkpoint import _integrity

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow:DeprecationWarning")


def launch(directory, init, train=lambda state: None, **options):
    """One run of a script. `train` changes the state in place, or returns a new one. Gives it before and after."""
    with perfkit.Checkpointer(directory) as checkpointer:
        state, step = checkpointer.restore_or_init(init, **options)
        resumed = nnx.clone(state) if isinstance(state, nnx.Module) else jax.tree.map(lambda leaf: leaf, state)
        trained = train(state)
        trained = state if trained is None else trained
        checkpointer.save(step + 1, trained)
    return resumed, trained


class Net(nnx.Module):
    def __init__(self, temperature=1.0, width=2):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(2, width, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.cache = nnx.data(None)
        self.spare = nnx.Param(jnp.zeros(2, jnp.bfloat16))
        self.activation = lambda x: x
        self.temperature = temperature
        self.history = []
        self.seen_shards = set()
        self.is_sampling = False


class Scale(nnx.Variable):
    pass


def replace_the_layer(net):
    net.layers[0] = nnx.Linear(2, 5, use_bias=False, rngs=nnx.Rngs(1))


NNX_CHANGES = {
    "sow": lambda net: net.sow(nnx.Intermediate, "seen", jnp.ones(2)) and None,
    "own variable": lambda net: setattr(net, "scale", Scale(jax.random.key(3), tag="mine")),
    "cache": lambda net: setattr(net, "cache", nnx.Cache({"keys": jnp.ones(3), "index": 2})),
    "longer list": lambda net: net.layers.append(nnx.Linear(2, 2, rngs=nnx.Rngs(1))),
    "another layer": replace_the_layer,
    "tied": lambda net: setattr(net, "spare", net.layers[0].bias),
    "deleted": lambda net: delattr(net, "spare"),
    "wider": lambda net: net.spare.set_value(jnp.full(2, 1.001)),
    "number": lambda net: setattr(net, "temperature", 0.5),
    "NumPy's number": lambda net: setattr(net, "temperature", np.exp(-1.0)),
    "metadata": lambda net: net.spare.set_metadata(frozen=True),
    "static set": lambda net: net.seen_shards.add(3),
    "static list": lambda net: net.history.append(0.5),
}


def described(net):
    """Its graph has every static attribute, and its own lambda is the only one that may differ."""
    net = nnx.clone(net)
    del net.activation
    graph, state = nnx.split(net)
    return graph, jax.tree.structure(state), [jax.typeof(leaf) for leaf in jax.tree.leaves(state)]


@pytest.mark.parametrize("change", NNX_CHANGES)
def test_what_training_changed_in_an_nnx_model_comes_back_run_after_run(tmp_path, change):
    _, trained = launch(tmp_path, Net, NNX_CHANGES[change])
    for _ in range(2):
        resumed, _ = launch(tmp_path, Net)
        assert described(resumed) == described(trained)
        assert_same(nnx.state(resumed), nnx.state(trained), rtol=0)


class Counter(eqx.Module):
    weight: jax.Array
    count: int
    extras: list
    activation: object

    def __init__(self):
        self.weight = jnp.ones(2)
        self.count = 0
        self.extras = []
        self.activation = lambda x: x


def plain_state():
    return {"model": Counter(), "losses": [], "best": None, "table": {}, "ids": np.arange(2), "rows": jnp.ones((1, 2))}


PLAIN_CHANGES = {
    "number to array": lambda state: {"model": eqx.tree_at(lambda m: m.count, state["model"], jnp.asarray(3))},
    "number": lambda state: {"model": eqx.tree_at(lambda m: m.count, state["model"], 3)},
    "layer": lambda state: {
        "model": eqx.tree_at(lambda m: m.extras, state["model"], [eqx.nn.Linear(1, 2, key=jax.random.key(0))])
    },
    "list": lambda state: {"losses": [0.5, jnp.ones(()), "nan", np.float32(2), 2**70]},
    "copy of the model": lambda state: {"best": state["model"]},
    "keys": lambda state: {"table": {3: (None, np.ones(2))}, "added": optax.adam(1.0).init(jnp.ones(2))},
    "array to container": lambda state: {"ids": [1, 2]},
    "longer array": lambda state: {"rows": jnp.ones((3, 2))},
}


@pytest.mark.parametrize("change", PLAIN_CHANGES)
def test_what_training_changed_in_a_pytree_comes_back(tmp_path, change):
    _, trained = launch(tmp_path, plain_state, lambda state: state | PLAIN_CHANGES[change](state))
    resumed, _ = launch(tmp_path, plain_state)
    assert jax.tree.structure(resumed) == jax.tree.structure(trained)
    for ours, theirs in zip(jax.tree.leaves(resumed), jax.tree.leaves(trained), strict=True):
        assert type(ours) is type(theirs) and (callable(ours) or np.array_equal(ours, theirs))


def test_a_grown_state_is_restored_onto_a_mesh_and_by_restore(tmp_path):
    def make():
        return {"w": jnp.ones(4, jnp.bfloat16), "more": []}

    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    launch(tmp_path, make, lambda _: {"w": jnp.full(4, 1.001), "more": [jnp.arange(4)]}, mesh=mesh)
    restored = perfkit.Checkpointer(tmp_path).restore(make, mesh=mesh, rules=[(".", jax.P("x"))])
    assert [leaf.sharding.spec for leaf in jax.tree.leaves(restored)] == [jax.P("x")] * 2
    assert restored["w"][0] == np.float32(1.001)


def test_state_that_a_step_offloaded_comes_back_in_host_memory(tmp_path):
    launch(tmp_path, lambda: jnp.ones(2), lambda array: jax.device_put(array, jax.memory.Space.Host))
    assert launch(tmp_path, lambda: jnp.ones(2))[0].sharding.memory_kind == "pinned_host"


def test_growth_does_not_hide_an_edit_of_the_structure(tmp_path):
    launch(tmp_path, Net, NNX_CHANGES["sow"])
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"(?s)only while `init` gives.*float32\[2,3\] here"):
        launch(tmp_path, lambda: Net(width=3))


def test_a_run_that_went_on_from_a_grown_like_still_resumes_from_init(tmp_path):
    _, trained = launch(tmp_path, Net, NNX_CHANGES["sow"])
    with perfkit.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, checkpointer.restore(trained))
    assert launch(tmp_path, Net)[0].seen.get_value()[0].tolist() == [1, 1]


def test_the_mode_and_what_a_script_attaches_come_from_init(tmp_path):
    def train(net):
        net.eval()
        net.is_sampling = True
        net.logger = logging.getLogger("mine")

    launch(tmp_path, Net, train)
    resumed, _ = launch(tmp_path, Net)
    assert not resumed.dropout.deterministic and not resumed.is_sampling and not hasattr(resumed, "logger")


def test_growth_that_cannot_be_described_is_saved_with_a_warning(tmp_path):
    with pytest.warns(perfkit.PerfkitWarning, match=r"state.layers.1.activation needs .*`like`"):
        _, trained = launch(tmp_path, Net, lambda net: net.layers.append(Net()))
    assert len(launch(tmp_path, Net, like=trained)[0].layers) == 2


def test_a_function_that_training_swapped_in_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(perfkit.PerfkitWarning, match="state.activation has changed"):
        launch(tmp_path, Net, lambda net: setattr(net, "activation", lambda x: -x))


@struct.dataclass
class Phased:
    weight: jax.Array
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    phase: int = struct.field(pytree_node=False)
    rate: float = struct.field(pytree_node=False)


def test_of_a_pytrees_static_fields_one_follows_training_and_another_the_edit(tmp_path):
    launch(tmp_path, lambda: Phased(jnp.ones(1), optax.sgd(1), 0, 0.5), lambda state: state.replace(phase=1))
    resumed, _ = launch(tmp_path, lambda: Phased(jnp.ones(1), optax.sgd(1), 0, 0.25))
    assert (resumed.phase, resumed.rate) == (1, 0.25)


@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_new_array_comes_back_on_the_mesh_that_it_was_on(tmp_path, memory):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))

    def init():
        return [jax.device_put(jnp.ones(8), sharding)]

    _, trained = launch(
        tmp_path, init, lambda state: [*state, jax.device_put(*state, sharding.with_memory_kind(memory))]
    )
    assert launch(tmp_path, init)[0][1].sharding == trained[1].sharding


@pytest.mark.parametrize("part", [lambda state: state["model"], lambda state: {"model": state["model"]}])
def test_a_part_of_the_state_is_not_taken_for_what_became_of_it(tmp_path, part):
    def init():
        return {"model": {"w": jnp.ones(1), "b": jnp.ones(1)}, "moments": jnp.ones(1)}

    launch(tmp_path, init, part)
    with pytest.raises(perfkit.CheckpointMismatchError):
        launch(tmp_path, init)


def test_a_second_checkpointer_for_the_best_steps_restores_a_grown_state_too(tmp_path):
    with perfkit.Checkpointer(tmp_path / "last") as last, perfkit.Checkpointer(tmp_path / "best") as best:
        net, _ = last.restore_or_init(Net)
        NNX_CHANGES["wider"](net)
        best.save(1, net)
    assert perfkit.Checkpointer(tmp_path / "best").restore(Net).spare.dtype == jnp.float32


@pytest.mark.parametrize("first", [0.5, 0])
def test_a_number_that_jit_only_turned_into_an_array_follows_an_edit(tmp_path, first):
    def make(rate):
        return eqx.tree_at(lambda model: model.count, Counter(), rate)

    def train(model):
        return eqx.tree_at(lambda model: model.count, model, jax.jit(lambda rate: rate)(model.count))

    launch(tmp_path, lambda: make(first), train)
    for rate in 0.25, 0.125:
        assert launch(tmp_path, lambda rate=rate: make(rate), train)[0].count == rate


def test_a_record_cannot_plant_a_function(tmp_path):
    launch(tmp_path, Net)
    file = tmp_path / "1" / "state" / "_METADATA"
    metadata = json.loads(file.read_text())
    notes = metadata["custom_metadata"]["perfkit"]
    origin = json.loads(notes["origin"])
    origin["statics"]["state.activation"] = {"saved": ["import", "os", "getpid"]}
    notes["origin"] = json.dumps(origin)
    file.write_text(json.dumps(metadata))
    _integrity.seal(file.parent)
    with pytest.raises(perfkit.CheckpointMismatchError, match=r"os\.getpid, which a checkpoint may not name"):
        launch(tmp_path, Net)


def dropout_state(rate):
    return jnp.ones(1), eqx.nn.Dropout(rate)


def optimizer_state(rate):
    return optax.chain(optax.clip(1), optax.inject_hyperparams(optax.adam)(rate)).init(jnp.ones(2))


def computed_state(rate):
    return optimizer_state(jnp.sqrt(jnp.asarray(rate) ** 2))


def nnx_optimizer(rate):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    return nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate), wrt=nnx.Param)


RATES = {
    dropout_state: lambda state: state[1].p,
    optimizer_state: lambda state: state[1].hyperparams["learning_rate"],
    computed_state: lambda state: state[1].hyperparams["learning_rate"],
    nnx_optimizer: lambda state: state.opt_state.hyperparams["learning_rate"][...],
}


@pytest.mark.parametrize("make", RATES)
def test_a_number_that_training_never_changed_follows_init_but_never_like(tmp_path, make, caplog):
    launch(tmp_path, lambda: make(0.5))
    assert RATES[make](launch(tmp_path, lambda: make(0.5), like=lambda: make(0.75))[0]) == 0.5
    assert RATES[make](perfkit.Checkpointer(tmp_path).restore(lambda: make(0.75))) == 0.5
    assert "edited" not in caplog.text
    for rate in 0.25, 0.25, 0.125:
        assert RATES[make](launch(tmp_path, lambda rate=rate: make(rate))[0]) == rate
    assert caplog.text.count("follows the edited `init`") == 2 and "it was 0.5, and is now 0.25" in caplog.text


@pytest.mark.parametrize("make", [dropout_state, optimizer_state, Net])
def test_a_number_that_both_changed_stays_as_training_left_it(tmp_path, make):
    read = RATES.get(make, lambda net: net.temperature)
    launch(tmp_path, lambda: make(0.5), lambda _: make(0.25))
    assert read(launch(tmp_path, lambda: make(0.5))[0]) == 0.25
    with pytest.warns(perfkit.PerfkitWarning, match="from 0.5 to 0.125, but training had changed it too"):
        assert read(launch(tmp_path, lambda: make(0.125))[0]) == 0.25
    assert read(launch(tmp_path, lambda: make(0.125))[0]) == 0.25


def test_a_scheduled_rate_is_neither_computed_nor_taken_for_an_edit(tmp_path):
    tx = optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.5, 10))

    def init():
        return tx.init(jnp.ones(2))

    def train(state):
        return tx.update(jnp.ones(2), tx.update(jnp.ones(2), state)[1])[1]

    _, trained = launch(tmp_path, init, train)
    with counted() as counts:
        resumed, _ = perfkit.Checkpointer(tmp_path).restore_or_init(init)
    assert counts["compiles"] == 0
    assert_same(resumed, trained, rtol=0)
