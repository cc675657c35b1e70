"""Random variants of attention and of losses give the values and gradients of `jax.jit` when they are fused."""

import jax
import numpy as np
import pytest
import random_regions

import perfkit
from perfkit.compiler.fuse import _pass

UNOPTIMISED = {"xla_backend_optimization_level": 0}  # It halves the time to compile.
PARTS = 20


def check(seed, options=UNOPTIMISED):
    """Returns how the case was rewritten."""
    function, floats, data, choices = random_regions.case(seed)
    step = jax.value_and_grad(function, has_aux=True) if seed % 7 else function
    fused = perfkit.compile(step, fuse=True, cache=False, verify="lowering", compiler_options=options)
    expected = jax.tree.leaves(jax.jit(step, compiler_options=options)(floats, data))
    results = jax.tree.leaves(fused(floats, data))
    if options and not all(np.isfinite(leaf).all() for leaf in (*expected, *results)):
        return check(
            seed, {}
        )  # Unoptimised, XLA can round one value in two ways, and a maximum then equals no element.
    for got, wanted in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (seed, choices)
        tolerance = 3e-4 * np.abs(np.nan_to_num(wanted.astype(float))).max() + 2e-5
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=f"seed {seed}: {choices}")
    assert not any("cannot be traced" in rewrite.reason for rewrite in fused.status().rewrites), (seed, choices)
    return {name.partition("#")[0] for name in fused.status().hyperparams} or {"as written"}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_fused_variants_keep_their_values_and_gradients(part, thorough, monkeypatch):
    if part and not thorough:
        pytest.skip("needs --thorough")
    monkeypatch.setattr(_pass, "MIN_BYTES", 0)
    count = 100 if thorough else 40
    ways = set().union(*[check(seed) for seed in range(part * count, (part + 1) * count)])
    assert ways == {"fused_attention", "fused_loop", "as written"}
