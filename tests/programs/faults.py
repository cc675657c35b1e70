"""faults.py kills|corruptions|crowd COUNT FOLDER: put training through faults, and list whatever went wrong.

Each run is a forked process that has imported the libraries but never used JAX, which saves its start-up time.
"""

import json
import multiprocessing
import os
import random
import shutil
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

STEPS = 12
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["examples", "perfkit.checkpoint._checkpointer", "perfkit.step._api"])


def train(directory, cache, stop, log, spoil=None, barrier=None):
    import examples
    import perfkit

    os.environ["PERFKIT_CACHE_DIR"] = str(cache)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    warnings.simplefilter("ignore", perfkit.CacheWarning)

    def note(**event):
        with open(log, "a") as file:
            file.write(json.dumps(event) + "\n")

    if spoil is not None:  # Damage that Orbax's own checksums cannot catch, because it was written that way.
        from perfkit.checkpoint import _items

        read, rng = _items.read_bundle_item, random.Random(spoil)

        def read_spoiled(path):
            item = read(path)
            group = item[rng.choice(["manifests", "blobs"])]
            name = rng.choice(sorted(group))
            group[name] = np.frombuffer(damaged(group[name].tobytes(), rng), np.uint8)
            return item

        _items.read_bundle_item = read_spoiled
    step = perfkit.compile(examples.nnx_step)
    with perfkit.Checkpointer(directory, max_to_keep=2) as checkpointer:
        state, first = checkpointer.restore_or_init(examples.nnx_state)
        note(first=first)
        if barrier is not None:
            barrier.wait()
        for index in range(first, stop):
            note(index=index, loss=examples.advance(step, state, index)[1], source=step.status().source)
            checkpointer.save(index + 1, state, extra=index + 1)
            if index % 2:
                checkpointer.wait()
                note(complete=index + 1)


def damaged(data, rng):
    data, at = bytearray(data), rng.randrange(max(len(data), 1))
    match rng.choice(["flip", "flip", "flip", "truncate", "zero", "insert", "noise"]) if data else "noise":
        case "flip":
            data[at] ^= 1 << rng.randrange(8)
        case "truncate":
            del data[at:]
        case "zero":
            data[at : at + 512] = bytes(len(data[at : at + 512]))
        case "insert":
            data[at:at] = rng.randbytes(9)
        case "noise":
            data[:] = rng.randbytes(300)
    return bytes(data)


def launch(directory, cache, stop, **options):
    log = FOLDER / f"log{random.getrandbits(64)}"
    log.touch()
    process = CONTEXT.Process(target=train, args=(directory, cache, stop, log), kwargs=options)
    process.start()
    return process, log


def outcome(process, log, what, *, may_be_killed=False):
    process.join(300)
    if process.exitcode != 0 and not (may_be_killed and process.exitcode == -9):
        PROBLEMS.append(f"{what}: exit status {process.exitcode}")
        process.kill()
    events = [json.loads(line) for line in log.read_text().splitlines() if line.endswith("}")]
    for event in events:
        if "loss" in event and event["loss"] != LOSSES.setdefault(event["index"], event["loss"]):
            PROBLEMS.append(f"{what}: wrong loss at step {event['index']}")
    SEEN[next((event["source"] for event in events if "source" in event), "no step")] += 1
    return events


def kills(count, rng):
    directory, complete, killed, attempt = FOLDER / "run", 0, 0, 0
    while killed < count:
        attempt += 1
        if complete >= STEPS - 2:
            shutil.rmtree(directory)
            complete = 0
        cache = FOLDER / f"cache{attempt // 4}"
        process, log = launch(directory, cache, STEPS)
        # Most die while they train and save, and the rest while they restore, load or compile.
        is_training = rng.random() < 0.8
        while is_training and "loss" not in log.read_text() and process.is_alive():
            time.sleep(0.002)
        process.join(rng.uniform(0, 0.4 if is_training else DURATION / 2))
        process.kill()
        events = outcome(process, log, f"kill {attempt}", may_be_killed=True)
        killed += process.exitcode == -9
        if events and events[0]["first"] < complete:
            PROBLEMS.append(f"kill {attempt}: step {complete} was complete, but it resumed at {events[0]['first']}")
        complete = max([complete, *(event.get("complete", event.get("first", 0)) for event in events)])
    if outcome(*launch(directory, cache, STEPS), "the last run")[0]["first"] < complete:
        PROBLEMS.append("the last run lost a complete step")


def corruptions(count, rng):
    pristine, work = FOLDER / "pristine", FOLDER / "work"
    outcome(*launch(pristine / "run", pristine / "cache", 2), "the first run")
    for number in range(count):
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(pristine, work)
        where = ["cache", "run/2/perfkit", "item"][number % 3]
        # With the other store gone, the damaged one is what the run has to go by.
        shutil.rmtree(work / ("run/2/perfkit" if where == "cache" else "cache"))
        if where != "item":
            file = rng.choice(
                sorted(path for path in (work / where).rglob("*") if path.is_file() and path.stat().st_size)
            )
            file.unlink() if rng.random() < 0.1 else file.write_bytes(damaged(file.read_bytes(), rng))
        run = launch(work / "run", work / "cache", 3, spoil=number if where == "item" else None)
        events = outcome(*run, f"corruption {number} in {where}")
        if [event.get("first", event.get("index")) for event in events] != [2, 2]:
            PROBLEMS.append(f"corruption {number} in {where}: {events}")


def crowd(count, _):
    barrier = CONTEXT.Barrier(count)
    runs = [launch(FOLDER / f"run{number}", FOLDER / "shared", 2, barrier=barrier) for number in range(count)]
    for number, run in enumerate(runs):
        outcome(*run, f"process {number}")


if __name__ == "__main__":
    FOLDER, PROBLEMS, LOSSES, SEEN = Path(sys.argv[3]), [], {}, Counter()
    reference = launch(FOLDER / "reference", FOLDER / "reference cache", STEPS)
    began = time.perf_counter()
    outcome(*reference, "the reference run")
    DURATION = time.perf_counter() - began
    SEEN.clear()
    {"kills": kills, "corruptions": corruptions, "crowd": crowd}[sys.argv[1]](int(sys.argv[2]), random.Random(0))
    print(json.dumps({"problems": PROBLEMS, "sources": SEEN, "steps": len(LOSSES)}))
