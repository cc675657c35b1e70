import random
import warnings

import jax
import numpy as np
import pytest

import perfkit
from random_towers import Tower

OPTIONS = ({"roll": True}, {"roll": True}, {"roll": True, "remat": "full"}, {"remat": "dots"})


def check(seed):
    """Compare one tower's values, gradients and state with jax.jit's. Returns whether any of it was rolled."""
    tower = Tower.from_seed(seed)
    options = random.Random(seed).choice(OPTIONS)
    step = perfkit.compile(tower.step, cache=False, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", perfkit.RematWarning)  # These towers are too small to gain by it.
        results = step(*tower.arguments())
    expected = jax.jit(tower.step)(*tower.arguments())
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs), (seed, tower)
        tolerance = 1e-3 * np.abs(theirs).max() + 1e-6 * largest
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=f"{seed}, {options}, {tower}")
    return any(rewrite.applied for rewrite in step.status().rewrites)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_random_towers_give_the_values_gradients_and_state_of_jit(part, thorough):
    seeds = range(part, 600 if thorough else 16, 2)
    assert sum(map(check, seeds)) >= len(seeds) / 3
