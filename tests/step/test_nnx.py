import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx

import perfkit
from counting import counted
from examples import Net, assert_same, batch, nnx_state, nnx_step


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


class Mixed(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(2), gain=1.0)
        self.table = nnx.data({"a": nnx.Param(jnp.full(2, 2.0)), "b": [nnx.Param(jnp.full(2, 3.0))]})
        self.pair = nnx.Variable((jnp.ones(2), jnp.ones(2)))
        self.bare = jnp.zeros(2)
        self.layers = nnx.List([jnp.sin, jnp.cos])
        self.factors, self.settings, self.scale = [1.0], Settings(), 1

    def __call__(self, x):
        x = x * self.weight[...] * self.weight.gain * self.scale * self.settings.gain + self.bare
        for name, values in self.table.items():
            x = x + len(name) * sum(jax.tree.leaves(values))
        for layer in self.layers:
            x = layer(x)
        return x * sum(self.factors) + sum(jax.tree.leaves(self.pair.get_value()))


class Doubled(Mixed):
    def __call__(self, x):
        return 2 * super().__call__(x)


CHANGES = {
    "value": lambda m: m.weight.set_value(jnp.full(2, 5.0)),
    "shape": lambda m: m.weight.set_value(jnp.full((3, 2), 5.0)),
    "variable": lambda m: setattr(m, "weight", nnx.Param(jnp.full(2, 7.0), gain=1.0)),
    "metadata": lambda m: m.weight.set_metadata(gain=4.0),
    "all metadata": lambda m: m.weight.set_metadata({"gain": 6.0}),
    "attribute": lambda m: setattr(m, "scale", 3),
    "bare array": lambda m: setattr(m, "bare", jnp.ones(2)),
    "dict item": lambda m: m.table.update(c=nnx.Param(jnp.ones(2))),
    "dict key": lambda m: m.table.update(longer=m.table.pop("b")),
    "nested list": lambda m: m.table["b"].append(nnx.Param(jnp.ones(2))),
    "static list": lambda m: m.factors.append(2.0),
    "config": lambda m: setattr(m.settings, "gain", 9.0),
    "layers": lambda m: m.layers.append(jnp.tanh),
    "pytree value": lambda m: m.pair.set_value((jnp.ones(2),)),
    "array to pytree": lambda m: m.table["a"].set_value([jnp.ones(2), jnp.zeros(2)]),
    "class": lambda m: object.__setattr__(m, "__class__", Doubled),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_between_calls_is_seen(name):
    forward, model, x = perfkit.compile(lambda model, x: model(x)), Mixed(), jnp.full(2, 0.5)
    before = [forward(model, x) for _ in range(2)][-1]
    CHANGES[name](model)
    after = forward(model, x)
    np.testing.assert_allclose(after, model(x), rtol=1e-5)
    assert not np.array_equal(after, before)


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"unsafe_hash": True}, {"frozen": True}], ids=str)
def test_a_change_within_any_kind_of_dataclass_is_seen(options):
    @dataclasses.dataclass(**options)
    class Config:
        gains: object

    class Scaled(nnx.Module):
        def __init__(self, config):
            self.config = config

    forward = perfkit.compile(lambda model, x: x * model.config.gains[0])
    model = Scaled(Config([2.0] if "frozen" in options else (2.0,)))
    assert [forward(model, 1.0) for _ in range(2)] == [2, 2]
    if "frozen" in options:
        model.config.gains[0] = 5.0
    else:
        model.config.gains = (5.0,)
    assert forward(model, 1.0) == 5


def test_a_change_within_a_state_that_a_model_holds_is_seen():
    model = Mixed()
    model.held = nnx.data(nnx.State({"a": nnx.Param(1.0), "inner": {"b": nnx.Param(2.0)}}))
    total = perfkit.compile(lambda model: sum(jax.tree.leaves(model.held)))
    assert [total(model) for _ in range(2)] == [3, 3]
    model.held["a"] = nnx.Param(10.0)
    assert total(model) == 12
    model.held["inner"]["c"] = nnx.Param(100.0)
    assert total(model) == 112


def test_a_change_is_seen_through_the_dictionary_of_an_instance():
    model, settings = Mixed(), Settings()
    model.options = vars(settings)
    forward = perfkit.compile(lambda model, x: x * model.options["gain"])
    assert [forward(model, 1.0) for _ in range(2)] == [1, 1]
    settings.gain = 3.0
    assert forward(model, 1.0) == 3


@pytest.mark.slow
def test_training_matches_nnx_jit_across_eval_and_train():
    def train(step):
        model, optimizer = nnx_state()
        losses = []
        for index, switch in enumerate([model.train, model.eval, model.train, model.eval]):
            switch()
            losses.append(step(model, optimizer, batch(index)))
        return losses, nnx.state((model, optimizer))

    step = perfkit.compile(nnx_step)
    assert_same(train(step), train(nnx.jit(nnx_step)))
    assert len(step.history()) == 2
    assert "model.dropout.deterministic changed from False to True" in step.status().reason


def rearrange(model, other, x):
    model.seen = nnx.Intermediate((x * 2,))
    model.count += 1
    model.first.kernel.set_metadata(note="touched")
    model.swapped, other.last = other.last, model.last
    model.fresh = nnx.Linear(4, 2, rngs=nnx.Rngs(1))
    model.label = "done"
    del model.activation
    return {"layer": model.fresh, "kernel": model.first.kernel}


@pytest.mark.slow
def test_structural_changes_match_eager_when_traced_and_when_stored():
    def outcome(step):
        model, other = Net(), Net()
        model.count, last = jnp.zeros(()), model.last
        result = step(model, other, jnp.ones(3))
        assert result["layer"] is model.fresh and result["kernel"] is model.first.kernel and other.last is last
        assert (model.label, model.first.kernel.note, hasattr(model, "activation")) == ("done", "touched", False)
        return nnx.state((model, other))

    expected = outcome(rearrange)
    for traced in True, False:
        step = perfkit.compile(rearrange)
        assert_same(outcome(step), expected)
        assert step.status().traced == traced


def test_sharing_is_preserved_within_and_between_arguments():
    def bump(first, second):
        first.first.kernel[...] += 1
        return second["net"].last.kernel[...].sum() - first.first.kernel[...].sum()

    step, a, b = perfkit.compile(bump), Net(), Net()
    assert step(a, second={"net": b}) != 0
    b.last.kernel = a.first.kernel
    assert step(a, second={"net": b}) == 0
    assert b.last.kernel is a.first.kernel
    a.last.kernel = a.first.kernel
    assert [step(a, second={"net": a}) for _ in range(2)] == [0, 0]


def test_split_state_and_bare_variables_are_updated_in_place():
    def forward(graph, state, counter, x):
        counter[...] += 1
        return nnx.merge(graph, state)(x)

    def run(step):
        (graph, state), counter = nnx.split(Net()), nnx.Variable(jnp.zeros(()))
        return [step(graph, state, counter, batch(index)) for index in range(3)], state, counter

    assert_same(run(perfkit.compile(forward)), run(nnx.jit(forward)))


def test_a_module_and_its_methods_keep_their_weights_live():
    class Scaler(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones(2))

        def __call__(self, x):
            return x * self.weight[...]

        def negated(self, x):
            return -self(x)

        @perfkit.compile
        def grow(self, by):
            self.weight[...] += by

    model = Scaler()
    call, negated = perfkit.compile(model), perfkit.compile(model.negated)
    assert (call(2.0)[0], negated(2.0)[0]) == (2, -2)
    assert model.grow.precompile(4.0).source == "compiled"
    model.grow(4.0)
    assert (call(2.0)[0], negated(2.0)[0], len(model.grow.history())) == (10, -10, 1)


def test_an_equal_model_and_optimizer_reuse_the_executable():
    step = perfkit.compile(nnx_step)
    step(*nnx_state(), batch())
    state = nnx_state()
    with counted() as counts:
        step(*state, batch())
    assert (counts["traces"], counts["compiles"], step.status().source) == (0, 0, "memory")


@pytest.mark.parametrize("is_cyclic", [False, True])
def test_a_dropped_model_is_freed(is_cyclic):
    step, model = perfkit.compile(lambda model, x: model(x)), Net()
    if is_cyclic:
        model.last.owner = model
    step(model, batch())
    step(model, batch())
    references = weakref.ref(model), weakref.ref(model.first.kernel.get_raw_value())
    del model
    if is_cyclic:
        gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_it_nests_in_nnx_transformations():
    def gradients(forward):
        model = Net()
        return nnx.jit(nnx.grad(lambda model: forward(model, batch()).sum()))(model), nnx.state(model)

    assert_same(gradients(perfkit.compile(Net.__call__)), gradients(Net.__call__))


def test_mutating_a_captured_model_is_flaxs_own_error():
    model, forward = Net(), perfkit.compile(Net.__call__)
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda x: forward(model, x))(batch())


def test_variables_that_hold_refs_are_updated():
    counter = nnx.Variable(jnp.zeros(()), ref=True)

    @perfkit.compile
    def bump(counter):
        counter[...] += 1

    bump(counter), bump(counter)
    assert counter[...] == 2
