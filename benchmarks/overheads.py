"""What perfkit costs and saves, beside its peers in one run. Prints medians, and ratios of medians."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import gpt
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from turns import medians, taking_turns

import perfkit

BATCH = np.zeros((2, 33), np.int32)


def gpt_state(blocks: int) -> tuple[Any, Any]:
    return gpt.make_state(layers=blocks, width=64, context=32)


def start(contender: str, directory: Path, blocks: int) -> dict[str, float]:
    """One process's way to its first loss. It saves a checkpoint if there is none."""
    body, device = gpt.stock_step, jax.sharding.make_single_device_sharding(jax.devices()[0])
    began = time.perf_counter()
    if contender == "perfkit":
        step, manager = perfkit.compile(body), perfkit.Checkpointer(directory)
        state, first = manager.restore_or_init(lambda: gpt_state(blocks))
    else:
        step, manager = nnx.jit(body, donate_argnums=(0, 1)), ocp.CheckpointManager(directory)
        if first := manager.latest_step():
            graph, shapes = nnx.split(nnx.eval_shape(lambda: gpt_state(blocks)))
            shapes = jax.tree.map(lambda leaf: leaf.update(sharding=device), shapes)
            state = nnx.merge(graph, manager.restore(first, args=ocp.args.StandardRestore(shapes)))
        else:
            state = gpt_state(blocks)
    restored = time.perf_counter()
    float(step(*state, BATCH))
    seconds = {"state": restored - began, "call": time.perf_counter() - restored, "all": time.perf_counter() - began}
    if contender == "perfkit":
        seconds.update(step.status().seconds)
    if not first:
        saved = {"state": state} if contender == "perfkit" else {"args": ocp.args.StandardSave(nnx.state(state))}
        manager.save(1, **saved)
    manager.close()
    return seconds


def in_new_process(contender: str, directory: Path, blocks: int = 12, **environment: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, __file__, "--start", contender, str(directory), str(blocks)]
        environment = {**os.environ, "PERFKIT_CACHE_DIR": empty, **environment}
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def cold(scratch: Path) -> None:
    rounds = [[in_new_process(name, scratch / f"{name}{n}") for name in ("perfkit", "stock")] for n in range(5)]
    ours, stock = (medians(list(runs)) for runs in zip(*rounds, strict=True))
    print(f"cold first call: {ours['call']:.2f} s, {ours['call'] / stock['call']:.2f}x nnx.jit's {stock['call']:.2f} s")


def resume(scratch: Path) -> None:
    jax_cache = {"JAX_COMPILATION_CACHE_DIR": str(scratch / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    rounds = [
        (in_new_process("perfkit", scratch / "ours"), in_new_process("stock", scratch / "stock", **jax_cache))
        for _ in range(7)
    ]
    # The first round trains, and JAX's cache misses in the second.
    ours, stock = (medians(list(runs)) for runs in zip(*rounds[2:], strict=True))
    print(
        f"resume: {ours['all']:.2f} s, {stock['all'] / ours['all']:.2f}x faster than Orbax with JAX's cache "
        f"({stock['all']:.2f} s), {ours['all'] / stock['state']:.2f}x Orbax reading the weights alone"
    )


def fingerprint(scratch: Path) -> None:
    for blocks in 12, 120:
        first, second = (in_new_process("perfkit", scratch / str(blocks), blocks) for _ in range(2))
        seconds = second["fingerprint"] + second["lookup"]
        share = 100 * seconds / first["call"]
        print(f"signature and fingerprint, {blocks} blocks: {seconds:.3f} s, {share:.1f}% of a cold first call")


def carrying(step: Callable[..., Any], *state: Any) -> Callable[[], Any]:
    """A call of a functional step that feeds the state back in."""
    carried, x = list(state), jnp.ones((16, 8))

    def call() -> Any:
        *carried[:], loss = step(*carried, x)
        return loss

    return call


def nnx_calls(_: Path) -> None:
    def make() -> tuple[Any, Any]:
        model = nnx.Sequential(*[nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(50)])
        return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

    def step(model: Any, optimizer: Any, x: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def flat_step(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        state = jax.tree.unflatten(treedef, leaves)
        loss = step(*state, x)
        return jax.tree.leaves(state), loss

    leaves, treedef = jax.tree.flatten(make())
    x, ours, stock = jnp.ones((16, 8)), (perfkit.compile(step), *make()), (nnx.jit(step), *make())
    partial = nnx.jit_partial(step, *make(), graph=False)
    calls = {
        "perfkit": lambda: ours[0](*ours[1:], x),
        "flat jax.jit": carrying(jax.jit(flat_step, donate_argnums=0), leaves),
        "nnx.jit_partial": lambda: partial(x),
        "nnx.jit": lambda: stock[0](*stock[1:], x),
    }
    report_calls("NNX", taking_turns(calls))


def equinox_calls(_: Path) -> None:
    adam = optax.adamw(1e-3)

    def make() -> tuple[Any, Any]:
        model = eqx.nn.MLP(8, 8, 8, 49, key=jax.random.key(0))
        return model, adam.init(eqx.filter(model, eqx.is_array))

    def step(model: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = eqx.filter_value_and_grad(lambda model: jnp.square(jax.vmap(model)(x)).mean())(model)
        updates, state = adam.update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    calls = {"perfkit": carrying(perfkit.compile(step), *make()), "filter_jit": carrying(eqx.filter_jit(step), *make())}
    report_calls("Equinox", taking_turns(calls))


def report_calls(framework: str, micros: dict[str, float]) -> None:
    ours = micros.pop("perfkit")
    peers = ", ".join(f"{ours / theirs:.2f}x {name} ({theirs:.0f} us)" for name, theirs in micros.items())
    print(f"{framework} call: {ours:.0f} us, {peers}")


def idle_save(scratch: Path) -> None:
    with perfkit.Checkpointer(scratch, save_interval_steps=100) as checkpointer:
        checkpointer.save(100, state := jnp.ones(2))
        checkpointer.wait()
        micros = taking_turns({"save": lambda: checkpointer.save(101, state)}, repeats=1000)
    print(f"a save that is not due: {micros['save']:.1f} us")


def main() -> None:
    benchmarks = {f.__name__: f for f in (resume, cold, fingerprint, nnx_calls, equinox_calls, idle_save)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(benchmarks)}; by default all")
    parser.add_argument("--start", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.start:
        print(json.dumps(start(args.start[0], Path(args.start[1]), int(args.start[2]))))
        return
    if unknown := set(args.names) - set(benchmarks):
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    for name in args.names or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(PERFKIT_CACHE_DIR=f"{scratch}/cache", PERFKIT_SIGNING_KEY="benchmark")
            benchmarks[name](Path(scratch) / "work")


if __name__ == "__main__":
    main()
