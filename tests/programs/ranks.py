"""ranks.py PORT RANK DIRECTORY SCENARIO...: one of two processes of a job on loopback."""

import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import jax
import jax.extend

port, rank, directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from flax import nnx  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import perfkit  # noqa: E402
import tunables  # noqa: E402
from counting import counted  # noqa: E402
from examples import batch, nnx_state, nnx_step  # noqa: E402

mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",))
backends = jax.extend.backend.backends()
jax.extend.backend.backends = lambda: {"cuda": backends["cpu"]}  # As on GPUs, the key is not the devices' platform.
RULES = [("kernel", P("data"))]


def rows(index):
    return perfkit.shard_batch(np.split(batch(index, 8), 2)[rank], mesh)


def refusal(action):
    began = time.monotonic()
    try:
        action()
    except (perfkit.RankError, ZeroDivisionError, TypeError) as error:
        return {"error": f"{type(error).__name__}: {error}", "seconds": time.monotonic() - began}
    return None


def train():
    """Two more steps. Each rank also has a function of its own, which rank 1 calls more often."""
    step, local = perfkit.compile(nnx_step, mesh=mesh), perfkit.compile(jnp.cumsum)
    with perfkit.Checkpointer(directory / "train") as checkpointer:
        state, first = checkpointer.restore_or_init(nnx_state, mesh=mesh, rules=RULES)
        snapshot = nnx.clone(state[0]) if rank else None
        with counted() as counts:
            losses = [float(step(*state, rows(index))) for index in range(first, first + 2)]
        sums = [local(np.ones(size, np.float32)) for size in range(2, 3 + rank)]
        checkpointer.save(first + 2, state)
    assert snapshot is None or not snapshot.first.kernel.get_value().is_deleted()
    assert sums[0].devices() == {jax.local_devices()[0]} and sums[0][-1] == 2
    return {"losses": losses, "source": step.status().source, "reason": step.status().reason, **counts}


def watch():
    """A profile, and then two monitored steps."""
    step = perfkit.compile(nnx_step, mesh=mesh)
    state = perfkit.shard(nnx_state(), mesh, RULES)
    modules = perfkit.profile(step, *state, rows(0)).modules
    monitor = perfkit.Monitor(step)
    losses = [float(step(*state, each)) for each in monitor.track(map(rows, range(2)))]
    metrics = monitor.metrics()
    return {
        "losses": losses,
        "flops": [
            modules["model"].flops,
            step.status().flops,
            metrics["flops_per_second"] / metrics["steps_per_second"],
        ],
        "timed": [path for path, row in modules.items() if row.seconds > 0],
    }


def disagree():
    scale = 2.0 + rank
    total = perfkit.compile(lambda x: x.sum(), mesh=mesh)
    found = {
        "constant": refusal(lambda: perfkit.compile(lambda x: scale * x.sum(), mesh=mesh)(rows(0))),
        "shape": refusal(lambda: total(perfkit.shard_batch(np.ones((2 + 2 * rank, 4)), mesh))),
        "trace": refusal(lambda: perfkit.compile(lambda x: x.sum() * (1 // (1 - rank)), mesh=mesh)(rows(0))),
        "rows": refusal(lambda: total(batch(rank, 8))),
        "rules": refusal(lambda: perfkit.shard({"w": np.ones(4)}, mesh, [("w", P("data") if rank else P())])),
        "seed": refusal(lambda: perfkit.shard({"w": np.full(4, rank)}, mesh)),
    }
    with perfkit.Checkpointer(directory / "disagree") as checkpointer:
        found["init"] = refusal(lambda: checkpointer.restore_or_init(lambda: jnp.full(4, scale), mesh=mesh))
        found["step"] = refusal(lambda: checkpointer.save(1 + rank, {"x": rows(0)}))
        found["extra"] = refusal(lambda: checkpointer.save(1, {"x": rows(0)}, extra=object() if rank else None))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", perfkit.PerfkitWarning)
            checkpointer.save(1, state := {"x": rows(0), "key": jax.random.key(0), "own": jnp.full(2, rank)})
        found["local"] = [str(warning.message) for warning in caught if warning.category is perfkit.PerfkitWarning]
        found["restored"] = checkpointer.restore(state)["own"].tolist()
    sums = [float(total(batch(0, 8)))]
    for _ in range(2):
        total(batch(1, 8))
    found["later rows"] = refusal(lambda: total(batch(rank, 8)))
    found["later arrays"] = refusal(lambda: total(jnp.asarray(batch(rank, 8))))
    if rank:
        jax.clear_caches()
        with jax.set_mesh(mesh):
            perfkit.compile(lambda x: 3 * x)(np.ones(3))
    return {**found, "sums": [*sums, float(total(rows(0)))]}


def stop(handle_signals):
    step = perfkit.compile(lambda x: x + 1, mesh=mesh)
    folder, x = directory / f"stop-{handle_signals}", rows(0)
    with perfkit.Checkpointer(folder, save_interval_steps=10**6, handle_signals=handle_signals) as checkpointer:
        for index in range(1, 10**4):
            x = step(x)
            float(x.sum())
            if (rank, index) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            if checkpointer.save(index, {"x": x}) and index > 1:
                break
    return {"stopped": index, "steps": checkpointer.all_steps(), "preempted": checkpointer.preempted}


def run_on():
    """Rank 1 needs a new executable where rank 0 has one, and so is already inside a collective."""
    total = perfkit.compile(lambda x, mode: x.sum() if mode == "sum" else x.max(), mesh=mesh)
    float(total(rows(0), "sum"))
    float(total(rows(0), "max" if rank else "sum"))


def tune():
    """Each rank finds another setting slow, and only rank 1 has a record for the step that is not tuned."""

    own = rank

    def lopsided(x, favourite=0):
        return jnp.tanh(tunables.delayed(x) if favourite != own else x)

    eager = perfkit.autotune(lopsided, hyperparams={"favourite": [0, 1]})
    eager(jnp.ones(3))

    def body(model, optimizer, x, slow=True):
        loss = nnx_step(model, optimizer, perfkit.kernels.attention(*[x[:, :, None, None]] * 3)[:, :, 0, 0])
        return tunables.delayed(loss, 20_000_000) if slow else loss

    step = perfkit.compile(body, mesh=mesh, tune=True, hyperparams={"slow": [True, False]})
    with perfkit.Checkpointer(directory / "tune") as checkpointer:
        state, first = checkpointer.restore_or_init(nnx_state, mesh=mesh, rules=RULES)
        loss = float(step(*state, rows(first)))
        checkpointer.save(first + 1, state)

    activate = tunables.activation()
    passive = perfkit.compile(lambda x: activate(x).sum(), mesh=mesh)
    x = jax.device_put(np.ones(4, np.float32), jax.NamedSharding(mesh, P("data")))
    if rank:
        with jax.set_mesh(mesh):
            jax.eval_shape(lambda x: activate(x), x)
    passive(x)
    return {
        "eager": eager.optimal_hyperparams,
        "step": [step.status().hyperparams, loss, int(state[1].step[...]), step.status().traced],
        "passive": passive.status().hyperparams,
    }


def audit():
    """Only rank 1 has a stale executable, of a function that it runs alone. Both ranks have a static number."""

    def make(is_same):
        first = [1.0]
        second = first if is_same else [1.0]
        return perfkit.compile(lambda x: x + (1 if first is second else 10))

    take = perfkit.compile(lambda x, n: x[:, :n].sum(), mesh=mesh)
    sums = [float(take(rows(0), n)) for n in (1, 2, 1)]
    with perfkit.Checkpointer(directory / "audit") as checkpointer:
        checkpointer.save(1, {"x": rows(0)})
        make(True)(1.0)
        make(rank == 0)(1.0)
        try:
            checkpointer.save(2, {"x": rows(1)})
        except perfkit.StaleExecutableError as error:
            return {"sums": sums, "good": error.last_good_step, "aside": error.set_aside}
    return None


def endure():
    """Only rank 1's shards hold NaNs, and later only one shard is damaged."""

    def state(value):
        own = np.random.default_rng(rank).normal(size=(4, 2**17)).astype(np.float32)
        own[0, 0] = value if rank else 1
        return {"x": perfkit.shard_batch(own, mesh)}

    folder = directory / "endure"
    with perfkit.Checkpointer(folder, max_to_keep=2) as checkpointer:
        for step, value in enumerate([1, 2, np.nan, np.nan, np.nan], 1):
            checkpointer.save(step, state(value))
        checkpointer.wait()
        found = {"kept": checkpointer.all_steps()}
        checkpointer.rewind(4)
    if rank:
        file = max((folder / "4/state/ocdbt.process_1/d").iterdir(), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes()[:100])
    with perfkit.Checkpointer(folder, max_to_keep=2) as checkpointer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", perfkit.PerfkitWarning)
        like = state(0)
        restored, found["resumed"] = checkpointer.restore_or_init(lambda: like, like=like)
        checkpointer.save(3, restored)
    found["warned"] = sum("damaged" in str(warning.message) for warning in caught)
    return {**found, "steps": checkpointer.all_steps()}


def leave():
    perfkit.shard(np.ones(4), mesh)
    return None if rank else refusal(lambda: perfkit.compile(jnp.sum, mesh=mesh)(rows(0)))


SCENARIOS = {"by_jax": lambda: stop(False), "by_perfkit": lambda: stop(True), **globals()}
print(json.dumps({name: SCENARIOS[name]() for name in sys.argv[4:]}))
