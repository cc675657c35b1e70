"""A kernel built from source and called within a step: CUDA on a GPU, and C++ on a CPU."""

import runpy
import time

import jax
import numpy as np

import perfkit
from parts import measuring
from parts.row import ROOT, Row, Skip
from perfkit.native import MissingCompilerError


def kernel(row: Row) -> None:
    sources = runpy.run_path(str(ROOT / "tests/handlers.py"))  # Both kernels double their input.
    language, source, name = row.sized(cpu=("c++", "SCALE", "scale"), accelerator=("cuda", "CUDA_HANDLER", "twice"))
    count = row.sized(cpu=2**10, accelerator=2**24) + 1  # The last block of threads is not full.
    x = measuring.normal(0, (count,), "float32")

    began = time.perf_counter()
    try:
        double = perfkit.native.compile(sources[source], name, language=language)
    except MissingCompilerError as error:
        raise Skip(str(error)) from error
    row.report(language=language, build_seconds=time.perf_counter() - began)

    @perfkit.compile
    def step(x: jax.Array) -> jax.Array:
        return double(x + 1, out=x) - 3  # With XLA's work on both sides, a launch on the wrong stream can show.

    row.check_at_most("result_error", measuring.error(step(x), 2 * (np.asarray(x) + 1) - 3), 1e-6)
    row.report(step_ms=measuring.milliseconds(row, lambda: step(x)))
