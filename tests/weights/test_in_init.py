"""`load_weights` inside the function that makes a run's state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import perfkit
from perfkit.distributed import _transfer

KERNEL = np.arange(16, dtype=np.float32).reshape(4, 4)
RULES = [("kernel", P(None, "model"))]


def make_model():
    return nnx.Sequential(*[nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(3)])


@pytest.fixture
def file(written):
    return written({"layers.0.kernel": KERNEL, "layers.1.kernel": -KERNEL})


def init_from(file, **placement):
    def init():
        model, _ = perfkit.load_weights(make_model, file, partial=True, **placement)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    return init


@pytest.mark.parametrize("where", ["nowhere", "restore_or_init", "load_weights"])
@pytest.mark.parametrize("source", ["kept", "deleted", "replaced"])
def test_a_resumed_run_reads_no_tensor_and_is_placed_as_the_fresh_one(where, source, file, reads, tmp_path):
    placement = {"mesh": perfkit.DistributedUtils.create_mesh((4,), ("model",)), "rules": RULES}
    init = init_from(file, **(placement if where == "load_weights" else {}))
    options = placement if where == "restore_or_init" else {}
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        fresh, _ = checkpointer.restore_or_init(init, **options)
        assert fresh[0].layers[1].kernel[...].tolist() == (-KERNEL).tolist()
        np.testing.assert_allclose(fresh[0].layers[2].kernel[...], make_model().layers[2].kernel[...], rtol=1e-6)
        fresh[0].layers[0].kernel[...] += 1
        checkpointer.save(1, fresh)
    assert reads == ["layers.0.kernel", "layers.1.kernel"]
    if source == "deleted":
        file.unlink()
    elif source == "replaced":
        perfkit.save_weights({"other": KERNEL}, file)
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        resumed, _ = checkpointer.restore_or_init(init, **options)
    assert len(reads) == 2
    assert resumed[0].layers[0].kernel[...].tolist() == (KERNEL + 1).tolist()
    for before, after in zip(jax.tree.leaves(fresh), jax.tree.leaves(resumed), strict=True):
        assert before.sharding.is_equivalent_to(after.sharding, before.ndim)


def test_on_a_mesh_each_tensor_is_placed_before_the_next_is_read(file, reads, tmp_path, monkeypatch):
    original = _transfer._put
    monkeypatch.setattr(_transfer, "_put", lambda *args: reads.append("placed") or original(*args))
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.restore_or_init(init_from(file), mesh=mesh, rules=RULES)
    assert reads == ["layers.0.kernel", "placed", "layers.1.kernel", "placed"]


def test_a_fresh_run_on_a_mesh_needs_its_file(tmp_path):
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer, pytest.raises(FileNotFoundError, match="absent"):
        checkpointer.restore_or_init(
            lambda: perfkit.load_weights({"w": np.zeros(4)}, tmp_path / "absent")[0], mesh=mesh
        )


def test_an_init_that_goes_by_the_report_needs_its_file(file, tmp_path):
    def init():
        model, report = perfkit.load_weights(make_model, file, partial=True)
        return model, dict.fromkeys(report.initialized, 0)

    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, init())
        file.unlink()
        with pytest.raises(FileNotFoundError):
            checkpointer.restore_or_init(init, partial=True)


def test_a_scalars_moments_resume_on_its_mesh(written, tmp_path):
    file = written({"w": KERNEL, "scale": np.ones((), np.float32)})
    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))

    def init():
        params, _ = perfkit.load_weights({"w": jnp.zeros((4, 4)), "scale": jnp.zeros(())}, file, mesh=mesh)
        return params, optax.adam(0.1).init(params)

    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, init())
        resumed, _ = checkpointer.restore_or_init(init)
    assert [leaf.sharding for leaf in jax.tree.leaves(resumed)] == [leaf.sharding for leaf in jax.tree.leaves(init())]


def test_what_init_computes_from_the_weights_is_right(file, tmp_path):
    def init():
        model, _ = perfkit.load_weights(make_model, file, partial=True)
        return model, model.layers[0].kernel[...].sum()

    mesh = perfkit.DistributedUtils.create_mesh((4,), ("model",))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        (_, total), _ = checkpointer.restore_or_init(init, mesh=mesh)
    assert total == nnx.jit(init)()[1] == KERNEL.sum()


def test_a_partial_resume_reads_only_the_tensors_that_the_step_lacks(file, reads, tmp_path):
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, [{"layers": [{"kernel": jnp.ones((4, 4))}]}])
        (model, _), _ = checkpointer.restore_or_init(init_from(file), partial=True)
    assert reads == ["layers.1.kernel"]
    assert (model.layers[0].kernel[0, 1], model.layers[1].kernel[0, 1]) == (1, -1)


def test_a_step_that_loads_weights_is_never_stale(written):
    def result(value):
        file = str(written({"w": np.full(2, value, np.float32)}))
        perfkit.cache.clear_cache()
        return perfkit.compile(lambda x: x + perfkit.load_weights({"w": x}, file)[0]["w"])(jnp.zeros(2)).tolist()

    assert [result(1), result(2)] == [[1, 1], [2, 2]]
