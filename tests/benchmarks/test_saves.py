import contextlib
import importlib

import jax.numpy as jnp

import perfkit
from manual import ROOT


def test_the_unchecked_contender_writes_no_checksums(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    saves = importlib.import_module("saves")
    metadata = {}
    for name, context in ("checked", contextlib.nullcontext), ("unchecked", saves.unchecked):
        with context(), perfkit.Checkpointer(tmp_path / name) as checkpointer:
            checkpointer.save(1, [jnp.ones(2)])
        metadata[name] = (tmp_path / name / "1/state/_METADATA").read_text()
    assert '"use_zarr3": true' in metadata["checked"]  # Only that format has them.
    assert '"use_zarr3": false' in metadata["unchecked"]
