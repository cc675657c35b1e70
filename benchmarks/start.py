"""One process's way to its first loss, for starts.py. It saves a checkpoint if there is none."""

import importlib
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

BATCH = np.zeros((2, 33), np.int32)
TRACING_EVENTS = "/jax/core/compile/jaxpr_trace_duration", "/jax/core/compile/jaxpr_to_mlir_module_duration"


class WithPerfkit:
    def __init__(self, body: Callable[..., Any], make: Callable[[], Any], roll: bool) -> None:
        from perfkit import Checkpointer, compile

        self.step, self.make, self.open = compile(body, roll=roll), make, Checkpointer

    def restore(self, directory: str) -> tuple[Any, int]:
        self.manager = self.open(directory)
        return self.manager.restore_or_init(self.make)

    def save(self, state: Any) -> None:
        self.manager.save(1, state)


class WithOrbax:
    """The framework's own jit, donating. With `ejit` the state goes in as a flat list, which is its fastest way."""

    def __init__(self, body: Callable[..., Any], make: Callable[[], Any], is_nnx: bool, has_ejit: bool) -> None:
        self.body, self.make, self.is_nnx = body, make, is_nnx
        if is_nnx:
            from flax import nnx

            self.step, self.eval_shape = nnx.jit(body, donate_argnums=(0, 1)), nnx.eval_shape
        else:
            import equinox as eqx

            self.step, self.eval_shape = eqx.filter_jit(body, donate="all"), eqx.filter_eval_shape
        if has_ejit:
            from ejkernel.callib import ejit

            self.step, self.ejit = self.flat_step, ejit

    def flat_step(self, model: Any, optimizer: Any, batch: np.ndarray) -> Any:
        def pure(leaves: list[jax.Array], batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
            state = tree.unflatten(leaves)
            result = self.body(*state, batch)
            return (jax.tree.leaves(state), result) if self.is_nnx else (jax.tree.leaves(result[:2]), result[2])

        leaves, tree = jax.tree.flatten((model, optimizer))
        leaves, loss = self.ejit(pure, donate_argnums=0)(leaves, batch)
        return *tree.unflatten(leaves), loss

    def restore(self, directory: str) -> tuple[Any, int]:
        self.manager = ocp.CheckpointManager(directory)
        if not (first := self.manager.latest_step()):
            return self.make(), 0
        device = jax.sharding.make_single_device_sharding(jax.devices()[0])
        leaves, tree = jax.tree.flatten(self.eval_shape(self.make))
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device) for leaf in leaves]
        return tree.unflatten(self.manager.restore(first, args=ocp.args.StandardRestore(shapes))), first

    def save(self, state: Any) -> None:
        self.manager.save(1, args=ocp.args.StandardSave(jax.tree.leaves(state)))


def main(tool: str, module: str, blocks: str, directory: str, launched: str) -> None:
    gpt = importlib.import_module(module)
    parts = gpt.stock_step, lambda: gpt.make_state(layers=int(blocks), width=64, context=32)
    is_ours = tool in ("perfkit", "rolled")
    if is_ours:
        run = WithPerfkit(*parts, roll=tool == "rolled")
    else:
        run = WithOrbax(*parts, module != "gpt_equinox", tool == "ejit")
    jax.devices()
    imported = time.time()
    state, first = run.restore(directory)
    restored, longest = time.time(), {}

    def listen(event: str, seconds: float, **_: Any) -> None:
        longest[event] = max(longest.get(event, 0), seconds)  # The step's own trace holds all the others.

    jax.monitoring.register_event_duration_secs_listener(listen)
    result = run.step(*state, BATCH)
    *returned, loss = result if isinstance(result, tuple) else [result]
    loss, ended = float(loss), time.time()
    traced = sum(longest.get(event, 0) for event in TRACING_EVENTS)
    phases = {"imports": imported - float(launched), "state": restored - imported, "trace": traced}
    phases["compile or load, and run"] = ended - restored - traced
    own = run.step.status().seconds if is_ours else {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"phases": phases, "perfkit": dict(own), "loss": loss, "bytes": peak}))
    if not first:
        run.save(tuple(returned) or state)
    run.manager.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
