import pytest
import safetensors.numpy

from perfkit.weights import _safetensors


@pytest.fixture
def written(tmp_path):
    """Writes tensors with the library itself, and gives the file."""

    def write(tensors, name="model.safetensors"):
        safetensors.numpy.save_file(tensors, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that have been read from safetensors files, in order."""
    names = []
    original = _safetensors._read

    def read(file, opened, name, code):
        names.append(name)
        return original(file, opened, name, code)

    monkeypatch.setattr(_safetensors, "_read", read)
    return names
