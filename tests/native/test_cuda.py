import importlib.util
import re
import shutil
import struct

import jax
import numpy as np
import pytest

import perfkit
from handlers import BARE_CUDA, CUDA_HANDLER
from perfkit import native
from perfkit.native import _building

needs_nvcc = pytest.mark.skipif(_building._nvcc() is None, reason='needs the extra "cuda"')
EM_CUDA = 190


def capabilities(binary):
    """Of each CUDA ELF image within it, by its header."""
    images = [binary[found.start() :][:64] for found in re.finditer(b"\x7fELF", binary)]
    cubins = [image for image in images if struct.unpack_from("<H", image, 18) == (EM_CUDA,)]
    return {image[49 if image[8] >= 8 else 48] for image in cubins}


def bare(source=BARE_CUDA, capability=90, options=()):
    return native.compile_only(source, "scale", compute_capability=capability, options=options)


@needs_nvcc
@pytest.mark.slow
def test_bare_source_gives_a_cubin_and_any_change_misses(builds):
    first = bare()
    assert capabilities(first.binary) == {90} and b".text.scale" in first.binary and not first.has_handler
    perfkit.cache.clear_cache()
    assert bare().binary == first.binary and builds() == 1
    others = bare(capability=80), bare(options=["-DFACTOR=3"]), bare(BARE_CUDA.replace("*=", "+="))
    assert builds() == 4 and len({first.binary, *(other.binary for other in others)}) == 4
    assert capabilities(others[0].binary) == {80} and others[0].compute_capability == 80
    with pytest.raises(perfkit.BuildError, match="bare __global__"):
        first.load()


@needs_nvcc
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_a_handler_gives_a_library_with_its_device_code(capability, tmp_path):
    built = native.compile_only(CUDA_HANDLER, "twice", compute_capability=capability, options=["--no-compress"])
    built.save(tmp_path / "kernel")
    opened = native.CompiledKernel.open(tmp_path / "kernel")
    assert opened.has_handler and opened.binary == built.binary and capabilities(opened.binary) == {capability}
    if jax.default_backend() != "gpu":
        with pytest.raises(perfkit.BuildError, match="no NVIDIA GPU"):
            opened.load()


@needs_nvcc
def test_a_saved_kernel_is_checked(tmp_path, monkeypatch):
    bare().save(path := tmp_path / "kernel")
    (tmp_path / "damaged").write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(perfkit.CorruptArtifactError):
        native.CompiledKernel.open(tmp_path / "damaged")
    monkeypatch.setenv("PERFKIT_SIGNING_KEY", "someone else")
    with pytest.raises(perfkit.CacheError, match="trust=True"):
        native.CompiledKernel.open(path)
    assert native.CompiledKernel.open(path, trust=True).compute_capability == 90


@needs_nvcc
@pytest.mark.slow
def test_options_do_not_reach_nvccs_own_shell(tmp_path):
    (folder := tmp_path / "a $(touch mark) b").mkdir()
    source, mark = '#include "factor.h"\n' + BARE_CUDA, tmp_path / "mark"
    for factor in 3, 4:
        (folder / "factor.h").write_text(f"#define FACTOR {factor}\n")
        built = bare(source, options=[f"-I{folder}", f"-DUNUSED=$(touch {mark})"])
        assert built.binary == bare(options=[f"-DFACTOR={factor}"]).binary
    with pytest.raises(ValueError, match="shell"):
        bare(options=[f"-Xptxas=$(touch {mark})"])
    assert not mark.exists()


@needs_nvcc
@pytest.mark.slow
def test_headers_count_however_they_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = set()
    for factor in 3, 4:
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}  // Not from xla/ffi.\n")
        found |= {
            bare(f'#include "{tmp_path}/factor.h"\n{BARE_CUDA}').binary,
            bare(options=["-include", "factor.h"]).binary,
        }
    assert found == {bare(options=[f"-DFACTOR={factor}"]).binary for factor in (3, 4)}


@needs_nvcc
def test_options_may_refine_the_capability_but_not_change_it():
    assert capabilities(bare(options=["-arch=sm_90a"]).binary) == {90}
    with pytest.raises(ValueError, match="for compute capability 90"):
        bare(options=["-arch=sm_80"])


@needs_nvcc
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": BARE_CUDA.replace("count)", "missing)", 1)}, r"scale\.cu\(6\).*count"),
        ({"source": BARE_CUDA.replace("scale", "rescale")}, "no __global__ function named scale"),
        ({"source": "__global__ void scale_all(float* x) { *x = 1; }"}, "no __global__ function named scale"),
        ({"capability": 11}, "sm_11"),
    ],
)
@pytest.mark.slow
def test_a_failed_build_has_the_diagnostics(arguments, message):
    with pytest.raises(perfkit.BuildError, match=message):
        bare(**arguments)


def test_a_missing_toolkit_names_the_extra(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    with pytest.raises(perfkit.BuildError, match='extra "cuda"'):
        bare()


@pytest.mark.gpu
def test_a_handler_runs():
    x = np.arange(1000, dtype=np.float32)
    capability = int(jax.devices()[0].compute_capability.replace(".", ""))
    ahead = native.compile_only(CUDA_HANDLER, "twice", compute_capability=capability).load()
    for kernel in ahead, native.compile(CUDA_HANDLER, "twice", language="cuda"):
        assert (kernel(x, out=x) == 2 * x).all()
