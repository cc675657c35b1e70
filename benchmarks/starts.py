"""Time from launching a process to its first loss: perfkit beside no cache, JAX's cache and ejkernel's ejit."""

import argparse
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import figures

Runs = dict[str, list[dict[str, Any]]]
HAS_EJIT = importlib.util.find_spec("ejkernel") is not None
MODELS = {"NNX": "gpt", "Equinox": "gpt_equinox", "NNX-scan": "gpt_scanned"}
DEEP = 50  # Blocks, from which a start takes minutes unless they are rolled or scanned.


def measure(module: str, blocks: int, rounds: int, compiling_rounds: int, scratch: Path) -> Runs:
    runs: Runs = defaultdict(list)

    def start(name: str, tool: str, directory: str, jax_cache: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as empty:  # So that perfkit has only the checkpoint to go on.
            variables = {"PERFKIT_CACHE_DIR": empty}
            if tool == "ejit":
                variables.update(EASYDEL_CACHE_COMPILES="1", HOME=str(scratch), XDG_CACHE_HOME=str(scratch))
            if jax_cache:
                variables["JAX_COMPILATION_CACHE_DIR"] = str(scratch / jax_cache)
                variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            words = Path(__file__).with_name("start.py"), tool, module, blocks, scratch / directory, time.time()
            command = [sys.executable, *map(str, words)]
            done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE)
        runs[name].append(json.loads(done.stdout.splitlines()[-1]))

    for index in range(rounds):
        if index < compiling_rounds:
            for leftover in "ours", "rolled", "stock", "jax":
                shutil.rmtree(scratch / leftover, ignore_errors=True)
            start("first ever, perfkit", "perfkit", "ours")
            if module != "gpt_scanned":
                start("first ever, rolled", "rolled", "rolled")
            start("first ever, JAX's cache", "jit", "stock", "jax")
            if HAS_EJIT and not index:
                start("first ever, ejit", "ejit", "flat")
            start("no cache", "jit", "stock")
            start("JAX's cache, first resume", "jit", "stock", "jax")
        start("JAX's cache, later resumes", "jit", "stock", "jax")
        if HAS_EJIT:
            start("ejit", "ejit", "flat")
        start("perfkit", "perfkit", "ours")
        if module != "gpt_scanned":
            start("rolled", "rolled", "rolled")
    losses = [run["loss"] for name, own in runs.items() for run in own if not name.startswith("first ever")]
    if not math.isclose(min(losses), max(losses), rel_tol=1e-4):
        sys.exit(f"The contenders disagree on the resumed loss: {losses}")
    return runs


def report(title: str, runs: Runs) -> None:
    whole = {name: [sum(run["phases"].values()) for run in own] for name, own in runs.items()}
    phases = {
        phase: [median(run["phases"][phase] for run in own) for own in runs.values()]
        for phase in runs["perfkit"][0]["phases"]
    }
    print(f"\n{title} (s): whole process; after imports; {'; '.join(phases)}; peak memory")
    for row, (name, own) in enumerate(runs.items()):
        after = [sum(run["phases"].values()) - run["phases"]["imports"] for run in own]
        parts = "".join(f"{values[row]:7.2f}" for values in phases.values())
        held = median(run["bytes"] for run in own) / 1e6
        print(f"  {name:28} {figures.spread(whole[name]):18} {figures.spread(after):18} {parts} {held:7.0f} MB")
    for name in [name for name, own in runs.items() if own[0]["perfkit"]]:
        own = {phase: median(run["perfkit"][phase] for run in runs[name]) for phase in runs[name][0]["perfkit"]}
        print(f"  {name}, by status().seconds:", ", ".join(f"{p} {s:.2f}" for p, s in own.items()), flush=True)
    with figures.plot(title, height=3.6) as figure:
        axes, left = figure.subplots(), [0.0] * len(runs)
        for phase, values in phases.items():
            axes.barh(list(runs), values, left=left, label=phase)
            left = [before + value for before, value in zip(left, values, strict=True)]
        figures.whiskers(axes, whole)
        axes.set(title=title, xlabel="seconds from launch to the first loss")
        axes.legend(loc="lower right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--blocks", nargs="+", type=int, default=[12, 120])
    parser.add_argument("--rounds", type=int, help=f"default: 5, or 3 from {DEEP} unrolled blocks up")
    parser.add_argument("--compiling-rounds", type=int, help=f"of starts that compile. Default: 3, or 1 from {DEEP} up")
    args = parser.parse_args()
    if any(count is not None and count < 1 for count in (args.rounds, args.compiling_rounds, *args.blocks)):
        parser.error("blocks and rounds must be at least 1")
    cases = []
    for blocks in args.blocks:
        for name in args.models:
            is_slow = blocks >= DEEP and name != "NNX-scan"
            rounds = args.rounds or (3 if is_slow else 5)
            if args.compiling_rounds and args.compiling_rounds > rounds:
                parser.error(f"--compiling-rounds must be from 1 to --rounds, which is {rounds} for {name}")
            cases.append((name, blocks, rounds, args.compiling_rounds or (1 if is_slow else 3)))
    with figures.benchmark() as scratch:
        if not HAS_EJIT:
            print("ejit is left out: ejkernel is not installed. It needs Python 3.11.")
        for name, blocks, rounds, compiling_rounds in cases:
            runs = measure(MODELS[name], blocks, rounds, compiling_rounds, scratch / f"{name}{blocks}")
            report(f"Starts, {name}, {blocks} blocks", runs)


if __name__ == "__main__":
    main()
