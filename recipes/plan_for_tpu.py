"""Find out, without a TPU, how much memory a GPT's training step takes on a slice, and the largest batch that fits.

It uses the real TPU compiler, so it needs libtpu: pip install "jax[tpu]". The executables stay in perfkit's cache.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from fsdp import HEAD_WIDTH, make_state, train_step
from rich.console import Console
from rich.table import Table

import perfkit

POLICIES = ("none", "dots_no_batch", "full", "offload")
MAX_PROBES = 12


def largest_fitting(measure: Callable[[int], float], limit: float, start: int) -> int:
    """The most rows for each device whose memory, by `measure`, is within `limit`. It is exact to 3%."""
    figures = {}
    rows = start
    for _ in range(MAX_PROBES):
        figures[rows] = measure(rows)
        fits = max((n for n, figure in figures.items() if figure <= limit), default=0)
        fails = min((n for n, figure in figures.items() if figure > limit and n > fits), default=math.inf)
        precision = max(1, fits // 32)
        if fails - fits <= precision:
            break
        guess = extrapolate(figures, limit)
        if guess is None:
            guess = 4 * fits
        if guess >= fails:
            guess = (fits + fails) / 2
        rows = int(min(max(guess, fits + precision), fails - 1))
    return fits


def extrapolate(figures: dict[int, float], limit: float) -> float | None:
    """The rows at which memory reaches `limit`, on the line through the two nearest figures, if there is one."""
    known = [rows for rows, figure in figures.items() if figure < math.inf]
    if len(known) < 2:
        return None
    known.sort(key=lambda rows: abs(figures[rows] - limit))
    nearest, second = known[:2]
    slope = (figures[nearest] - figures[second]) / (nearest - second)
    if slope <= 0:
        return None
    return nearest + (limit - figures[nearest]) / slope


def plan(args: argparse.Namespace) -> dict[str, object]:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",), topology=args.topology)
    device = mesh.devices.flat[0]
    limit = getattr(device, "device_memory_bytes_limit", None)
    if args.memory is not None:
        limit = args.memory * 1e9
    if limit is None:
        raise ValueError(f"JAX does not say how much memory a {device.device_kind} has. Pass --memory.")
    if args.batch % mesh.size:
        raise ValueError(f"--batch {args.batch} does not divide among {mesh.size} devices.")
    abstract_state = nnx.eval_shape(lambda: make_state(args.layers, args.width, args.context))
    model, optimizer = perfkit.shard(abstract_state, mesh, args.rules)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    console.print(
        f"{parameters / 1e6:.1f}M parameters on {mesh.size} x {device.device_kind}, {limit / 1e9:.3g} GB each"
    )

    @functools.cache
    def memory(policy: str, rows: int) -> float:
        batch = jax.ShapeDtypeStruct((rows * mesh.size, args.context + 1), np.int32)
        step = perfkit.compile(train_step, mesh=mesh, remat=policy)
        try:
            figure = step.precompile(model, optimizer, batch).memory_bytes
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            figure = math.inf
        console.print(f"  remat={policy}, batch {rows * mesh.size}: {gigabytes(figure)}", style="dim")
        return figure

    rows = args.batch // mesh.size
    table = Table("remat", f"each device at batch {args.batch}", "fits")
    figures = {policy: memory(policy, rows) for policy in args.policies}
    for policy, figure in figures.items():
        table.add_row(policy, gigabytes(figure), "yes" if figure <= limit else "no")
    console.print(table)
    leanest = min(reversed(figures), key=figures.get)  # Of equals, the last.
    most = largest_fitting(functools.partial(memory, leanest), limit, rows) * mesh.size
    if most:
        console.print(f"The largest batch that fits is {most}, with remat={leanest}.")
    else:
        console.print("No batch fits. Try a larger slice, a smaller model or a shorter context.")
    finite = {policy: None if figure == math.inf else figure for policy, figure in figures.items()}
    return {"limit": limit, "memory_bytes": finite, "largest_batch": most, "remat": leanest}


def gigabytes(figure: float) -> str:
    if figure == math.inf:
        return "more than the device has"
    return f"{figure / 1e9:.3g} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--topology", default="v5e:2x2", help="a TPU slice, or a file from save_topology")
    parser.add_argument("--layers", type=int, default=2, help="transformer blocks")
    parser.add_argument("--width", type=int, default=256, help=f"model width, a multiple of {HEAD_WIDTH}")
    parser.add_argument("--context", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=64, help="sequences per step, over all devices, for the table")
    parser.add_argument("--rules", choices=("fsdp", "replicated"), default="fsdp", help="how the state is split")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES[:3], help="the plans to compare")
    parser.add_argument("--memory", type=float, help="GB to use on each device; by default all that it has")
    parser.add_argument("--report", type=Path, help="write the figures to this JSON file")
    args = parser.parse_args()
    if args.layers < 2 or min(args.width, args.context, args.batch) < 1 or args.width % HEAD_WIDTH:
        parser.error(f"sizes must be positive, --layers at least 2, and --width a multiple of {HEAD_WIDTH}")
    if args.memory is not None and not 0 < args.memory < math.inf:
        parser.error("--memory must be a positive number")
    try:
        figures = plan(args)
        if args.report:
            args.report.write_text(json.dumps(figures))
    except (ValueError, ImportError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
