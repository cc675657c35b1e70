"""Check and time perfkit on this machine's GPU or TPU, within eight minutes. On a CPU it runs at small sizes.

It prints a table and writes one JSON file, which docs/accelerators.md explains. This process never imports JAX: a TPU
serves one process at a time, and on a GPU the first process takes most of the memory.
"""

import argparse
import signal
import sys
from pathlib import Path

from parts import runner, table
from parts.runner import Part

# To add a row, write a function that takes a `parts.row.Row`, and list it here. They run in this order.
PARTS = (
    Part("device", "parts.device:describe", seconds=60),
    Part("start.cold", "parts.starts:cold", seconds=70),
    Part("start.resume", "parts.starts:resume", needs="start.cold"),
    Part("donation", "parts.memory:donation"),
    Part("budget.search", "parts.memory:budget_search", seconds=90),
    Part("budget.peak", "parts.memory:budget_peak", needs="budget.search"),
    Part("offload", "parts.memory:offload", seconds=60),
    Part("attention.default", "parts.kernels:default_attention"),
    Part("attention.xla", "parts.kernels:xla_attention"),
    Part("attention.blockwise", "parts.kernels:blockwise_attention"),
    Part("attention.cudnn", "parts.kernels:cudnn_attention", backends=("cuda",)),
    Part("attention.pallas", "parts.kernels:pallas_attention", backends=("tpu", "cpu")),
    Part("loss", "parts.kernels:loss", seconds=60),
    Part("tuning", "parts.tuning:profiled_search", seconds=60),
    Part("native", "parts.native:kernel", seconds=60, backends=("cuda", "cpu")),
    Part("tests", "parts.marked_tests:run", seconds=90, backends=("cuda", "tpu", "cpu"), package="pytest"),
    Part("gpt2.stock", "parts.gpt2_jax:stock", seconds=130, reserved=70),
    Part("gpt2.perfkit", "parts.gpt2_jax:with_perfkit", seconds=150, reserved=80, needs="gpt2.stock"),
    Part("gpt2.rolled", "parts.gpt2_jax:rolled", seconds=100, reserved=50, needs="gpt2.stock"),
    Part(
        "gpt2.torch",
        "parts.gpt2_torch:compiled",
        seconds=240,
        reserved=80,
        needs="gpt2.stock",
        backends=("cuda", "rocm", "cpu"),
        package="torch",
    ),
)


def select(names: list[str]) -> list[Part]:
    """The parts with those names or in those groups, what they need, and `device`, which every part reads."""
    wanted = {"device", *names}
    chosen: list[Part] = []
    for part in reversed(PARTS):
        if part.name in wanted or part.group in wanted:
            chosen.insert(0, part)
            wanted.add(part.needs)
    return chosen


def main() -> int:
    names = sorted({name for part in PARTS for name in (part.name, part.group)})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument("--output", type=Path, default="runs/accelerator.json", metavar="FILE", help="%(default)s")
    parser.add_argument(
        "--seconds",
        type=float,
        default=runner.SECONDS,
        help="for the whole run, by default %(default)s. Every part's limit scales with it",
    )
    args = parser.parse_args()
    if not 0 < args.seconds < float("inf"):
        parser.error(f"--seconds {args.seconds} must be a positive number")
    if args.output.exists() and not args.output.is_file():
        parser.error(f"--output {args.output} is replaced after each part, so it must be an ordinary file")

    # As an exception, a signal also ends the running part and removes the scratch folder.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    report = runner.run(select(args.only), args.output.resolve(), args.seconds)
    print(table.render(report))
    print(f"\nThe results are in {args.output}.")
    return int(any(row["status"] == "failed" for row in report["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
