"""checkpointing_ranks.py PORT RANK DIRECTORY SCENARIO...: one of two processes that save, on loopback."""

import gc
import json
import signal
import sys
import time
from pathlib import Path

import jax

port, rank, directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402

import perfkit  # noqa: E402
from perfkit._compat import cluster  # noqa: E402
from perfkit._compat.orbax import ocp  # noqa: E402

mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",))
STATE = {"x": perfkit.shard_batch(np.full(2, rank, np.float32), mesh), "count": 7}
numbers = (10**9 + 7 * index**2 for index in range(1, 200))  # Large, irregular, and never one after another.


def opened(name, **options):
    return perfkit.Checkpointer(directory / name, save_interval_steps=10**12, **options)


def terminate(target):
    if rank == target:
        signal.raise_signal(signal.SIGTERM)


def train(*checkpointers, calls=4):
    """For each checkpointer, the calls of `save` that saved."""
    saved = [[] for _ in checkpointers]
    for call in range(calls):
        multihost_utils.sync_global_devices("step")
        number = next(numbers)
        for checkpointer, found in zip(checkpointers, saved, strict=True):
            if checkpointer.save(number, STATE):
                found.append(call)
    return saved


def wait_for_notice():
    while not cluster.has_preemption_notice():
        time.sleep(0.01)


def taken_by_jax():
    """The signal comes before any checkpointer is open. No step is ever due."""
    options = ocp.CheckpointManagerOptions(should_save_fn=lambda step, latest: False)
    terminate(1)
    wait_for_notice()
    with perfkit.Checkpointer(directory / "early", options=options) as checkpointer:
        return {"saved": train(checkpointer), "preempted": checkpointer.preempted}


def several_open():
    with opened("a") as first, opened("b") as second, opened("c", handle_signals=True) as third:
        found = {"before": train(first, second, third), "calm": not first.preempted}
        terminate(1)
        found["after"] = train(first, second, third, calls=2)
        return {**found, "preempted": [each.preempted for each in (first, second, third)]}


def repeated():
    with opened("a") as checkpointer:
        found = {"before": train(checkpointer)}
        for target in 0, 1:
            terminate(target)
            found[f"rank {target}"] = train(checkpointer)
    return found


def unanswered():
    """No save follows the first signal, and no checkpointer is open for the second."""
    with opened("a", handle_signals=True):
        terminate(1)
    with opened("a") as checkpointer:
        found = {"inside": train(checkpointer)}
    terminate(0)
    with opened("a") as checkpointer:
        return {**found, "between": train(checkpointer)}


def dropped():
    """Rank 0 is ahead, and has dropped its checkpointer without closing it, when rank 1 gets the signal."""
    checkpointer = opened("a")
    number = next(numbers)
    if rank == 0:
        checkpointer.save(number, STATE)
        del checkpointer
        gc.collect()
    multihost_utils.sync_global_devices("dropped")
    terminate(1)
    is_saved = rank == 1 and checkpointer.save(number, STATE)
    with opened("a") as successor:
        return {"saved": is_saved, "successor": train(successor)}


def sync_point():
    """A program that asks JAX itself still hears of a signal that perfkit's handler took."""
    with opened("own"):
        multihost_utils.reached_preemption_sync_point(0)
        terminate(1)
        for index in range(1, 3000):
            multihost_utils.sync_global_devices("step")
            if multihost_utils.reached_preemption_sync_point(index):
                return True
            time.sleep(0.01)
    return False


def with_ranks(**settings):
    return ocp.CheckpointManagerOptions(multiprocessing_options=ocp.options.MultiprocessingOptions(**settings))


def refusal(action):
    try:
        action()
    except (ValueError, perfkit.PerfkitError) as error:
        return str(error)
    return None


def refused():
    cases = {
        "broadcast": ocp.CheckpointManagerOptions(single_host_load_and_broadcast=True),
        "one rank's broadcast": ocp.CheckpointManagerOptions(single_host_load_and_broadcast=rank == 1),
        "no primary": with_ranks(primary_host=None),
        "absent primary": with_ranks(primary_host=2),
        "two primaries": with_ranks(primary_host=rank),
        "absent rank": with_ranks(active_processes={0, 1, 2}),
    }
    found = {name: refusal(lambda case=case: opened("refused", options=case)) for name, case in cases.items()}
    found["signals"] = refusal(lambda: opened("mixed", handle_signals=rank == 1))
    return found


def alone():
    """Each rank has a run of its own, and rank 1 saves more often."""
    state = {"device": jnp.full(2, rank + 1), "host": np.full(2, rank + 1)}
    with opened(f"alone-{rank}", options=with_ranks(primary_host=rank, active_processes={rank})) as checkpointer:
        for step in range(1 + rank):
            checkpointer.save(step, state, force=True)
        restored = checkpointer.restore(state)
        spanning = refusal(lambda: checkpointer.save(9, STATE, force=True))
    if rank:
        perfkit.Checkpointer(directory / "alone-1", options=ocp.CheckpointManagerOptions(read_only=True)).close()
    return {"values": [leaf.tolist() for leaf in restored.values()], "spanning": spanning}


def second_is_primary():
    perfkit.compile(lambda x: x + 1, mesh=mesh)(STATE["x"])
    options = with_ranks(primary_host=1, barrier_sync_key_prefix=f"rank-{rank}")
    with opened("second", options=options, max_to_keep=1) as checkpointer:
        for step in 1, 2:
            checkpointer.save(step, STATE, force=True)
        restored = checkpointer.restore(STATE)
    return {"x": multihost_utils.process_allgather(restored["x"], tiled=True).tolist(), "count": restored["count"]}


def positions():
    """Each rank has data of its own, and has drawn another amount from its generator."""

    def init():
        rows = [np.full(2, 10 * rank + index, np.float32) for index in range(5)]
        return {"x": STATE["x"], "data": perfkit.prefetch(rows, mesh=mesh), "rng": np.random.default_rng(0)}

    def draw(state):
        batch = multihost_utils.process_allgather(next(state["data"]), tiled=True)
        return [batch.tolist(), state["rng"].random(1 + rank).tolist()]

    with opened("positions") as checkpointer:
        state = init()
        draw(state)
        checkpointer.save(1, state)
        return {"expected": draw(state), "resumed": draw(checkpointer.restore(init))}


def weights():
    """An array that no rank holds whole goes to a file, and back to its shards."""
    file = directory / "model.safetensors"
    perfkit.save_weights(STATE, file)
    like = {"x": np.zeros(4, np.float32), "count": 0}
    state, _ = perfkit.load_weights(like, file, mesh=mesh, rules=[("x", jax.P("data"))])
    return [shard.data.tolist() for shard in state["x"].addressable_shards]


print(json.dumps({name: globals()[name]() for name in sys.argv[4:]}))
