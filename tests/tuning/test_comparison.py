"""The check over many inputs and every pair of kernels, since timing decides which pair a search compares."""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import perfkit
import towers
from perfkit.tuning._comparison import Reference, Runnable, mantissa_bits, nudged

pytestmark = pytest.mark.slow

SOUND = [{"block_size": 100}, {"block_size": 64}, {"implementation": "xla"}]


def trained_with(options, dtype, seed=0):
    def attend(query, key, value, **_):
        return perfkit.kernels.attention(query, key, value, **options)

    layer = nnx.MultiHeadAttention(2, 8, decode=False, dtype=dtype, attention_fn=attend, rngs=nnx.Rngs(seed))
    return layer, nnx.Optimizer(layer, optax.adam(1e-2), wrt=nnx.Param)


def flat_step(options, dtype):
    graph, state = nnx.split(trained_with(options, dtype))

    def step(*arrays):
        layer, optimizer = nnx.merge(graph, jax.tree.structure(state).unflatten(arrays[:-1]))
        towers.step(layer, optimizer, arrays[-1])
        return jax.tree.leaves(nnx.state((layer, optimizer)))

    return jax.jit(step)


def differences(pairs, dtype, seeds):
    for seed in range(seeds):
        state = jax.tree.leaves(nnx.state(trained_with({}, dtype, seed)))
        arrays = [*state, jnp.asarray(towers.inputs(seed, 100)[None])]
        for first, second in pairs:
            program = Runnable(
                first,
                functools.partial(nudged, arrays),
                mantissa_bits(first.trace(*arrays).jaxpr, jax.default_backend()),
                memory_bytes=None,
                digest=None,
                names=[f"array {n} from seed {seed}" for n in range(len(state))],
                form=None,
                starts=lambda nudge, state=state: dict(enumerate(nudged(state, nudge))),
            )
            reference = Reference(first(*arrays), program, by_element=False)
            while (fault := reference.difference(second(*arrays), program)) and reference.nudges_wanted():
                reference.allow_for_nudge(lambda program, nudge: program.compiled(*program.inputs(nudge)))
            yield fault


def test_a_gradient_that_is_only_rounding_seldom_disqualifies_a_sound_kernel():
    steps = [flat_step(options, jnp.float32) for options in SOUND]
    faults = [fault for fault in differences(list(itertools.permutations(steps, 2)), jnp.float32, 25) if fault]
    assert len(faults) <= 4, faults  # Of 150. Which few depends on how the processor rounds.


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.float32, 0.501), (jnp.bfloat16, 0.7)])
def test_the_allowance_for_rounding_hides_no_wrong_scale(dtype, scale):
    assert all(differences([(flat_step({}, dtype), flat_step({"scale": scale}, dtype))], dtype, 25))
