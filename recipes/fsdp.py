"""Train one GPT with data, fully sharded or tensor parallelism: on virtual CPU devices, local processes or a cluster.

Run it again to resume, with the same layout or any other.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from gpt_nnx import (
    HEAD_WIDTH,
    INSTALL_ADVICE,
    VOCABULARY,
    batch_at,
    describe_source,
    describe_start,
    outputs_of,
    read_text,
    split,
)
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from rich.console import Console

import perfkit

# Each device gets whole heads and a slice of the MLP, so a block needs two all-reduces.
TENSOR_RULES = [
    (r"(query|key|value|up)/kernel", P(None, "model")),
    (r"(query|key|value|up)/bias", P("model")),
    (r"(out|down)/kernel", P("model", None)),
]
RULES = {"data": "replicated", "fsdp": "fsdp", "tensor": TENSOR_RULES}


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.query = nnx.Linear(width, width, rngs=rngs)
        self.key = nnx.Linear(width, width, rngs=rngs)
        self.value = nnx.Linear(width, width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.attention_norm(x)
        by_head = (*x.shape[:2], -1, HEAD_WIDTH)
        query = self.query(normed).reshape(by_head)
        key = self.key(normed).reshape(by_head)
        value = self.value(normed).reshape(by_head)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += self.out(mixed.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, layers: int, width: int, context: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = by_rows(self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1])))
        for block in self.blocks:
            x = by_rows(block(x))
        return self.tokens.attend(self.norm(x))


def by_rows(x: jax.Array) -> jax.Array:
    """Split activations by rows. Otherwise the compiler may split them like the weights, and not gather those."""
    return jax.lax.with_sharding_constraint(x, P("data"))


def train_step(model: GPT, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_of(model: GPT) -> jax.Array:
        logits = model(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def make_state(layers: int, width: int, context: int, seed: int = 0) -> tuple[GPT, nnx.Optimizer]:
    model = GPT(layers, width, context, nnx.Rngs(seed))
    schedule = optax.warmup_exponential_decay_schedule(0.0, 1e-3, 10, 2000, 0.5)
    return model, nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)


def make_mesh(strategy: str) -> Mesh:
    """Tensor parallelism stays within a process, where links are fast. Each process takes other rows of the batch."""
    model_size = jax.local_device_count() if strategy == "tensor" else 1
    return perfkit.DistributedUtils.create_mesh((-1, model_size), ("data", "model"))


def bytes_per_device(state: object) -> tuple[int, int]:
    """The bytes of `state` that one device holds, and its bytes in all."""
    arrays = jax.tree.leaves(state)
    held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
    total = sum(array.nbytes for array in arrays)
    return held, total


def train(args: argparse.Namespace) -> None:
    rank = jax.process_index()
    ranks = jax.process_count()
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=rank != 0)
    if args.batch % ranks:
        raise ValueError(f"--batch {args.batch} does not divide among {ranks} processes.")
    text = read_text(args.text, outputs_of(args), console)
    tokens, _ = split(text, args.context)
    mesh = make_mesh(args.strategy)
    step = perfkit.compile(train_step, mesh=mesh, fuse=True)
    monitor = perfkit.Monitor(step, items_per_step=args.batch * args.context)
    losses = []
    with perfkit.Checkpointer(
        args.directory, max_to_keep=2, save_interval_steps=args.save_every, handle_signals=True
    ) as checkpointer:
        state, first = checkpointer.restore_or_init(
            lambda: make_state(args.layers, args.width, args.context, args.seed), mesh=mesh, rules=RULES[args.strategy]
        )
        held, total = bytes_per_device(state)
        processes = "1 process" if ranks == 1 else f"{ranks} processes"
        console.print(
            f"{describe_start(first)} on a mesh of {dict(mesh.shape)} in {processes}. "
            f"Each device holds {held / 1e6:.1f} of the state's {total / 1e6:.1f} MB."
        )
        batches = (np.split(batch_at(tokens, index, args), ranks)[rank] for index in range(first, args.steps))
        for index, rows in enumerate(monitor.track(batches, max(args.steps - first, 0)), first):
            loss = step(*state, perfkit.shard_batch(rows, mesh))
            losses.append(float(loss))
            if index == first:
                console.print(f"Executable: {describe_source(step.status())}.")
            if index == first or (index + 1) % 10 == 0:
                console.print(f"step {index + 1}: loss {losses[-1]:.3f}")
            checkpointer.save(index + 1, state, force=index + 1 == args.steps)
            if checkpointer.preempted:
                console.print(f"Stopping at step {index + 1}. Run the same command to go on.")
                break
    if not losses:
        console.print(f"Nothing left to train: pass --steps above {first} to go on.")
    if args.report and rank == 0:
        sources = [status.source for status in step.history()]
        args.report.write_text(json.dumps({"losses": losses, "sources": sources, "held": held, "total": total}))


def launch(count: int) -> int:
    """Run this script as `count` ranks on this machine, and return the exit status."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, "--coordinator", coordinator]
    ranks = [subprocess.Popen([*command, "--rank", str(rank), *sys.argv[1:]]) for rank in range(count)]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the ranks too.
    signal.signal(signal.SIGTERM, lambda *_: ranks[0].terminate())  # One is enough: all save and stop.
    while True:  # Until all have ended, or one has failed.
        statuses = [rank.poll() for rank in ranks]
        if None not in statuses or any(statuses):
            break
        time.sleep(0.1)
    for rank in ranks:
        rank.kill()
        rank.wait()
    return int(any(statuses))


def join(args: argparse.Namespace) -> None:
    """Set up this process's devices, and join the job that it is a rank of."""
    if args.cluster:
        jax.distributed.initialize()
        return
    is_local = args.coordinator is None or args.coordinator.startswith(("127.", "localhost:"))
    if is_local:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.devices // args.processes)
    if args.coordinator is not None:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator if is_local else None,
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file or folder; by default Python's own source")
    parser.add_argument("--strategy", choices=RULES, default="fsdp", help="how the work is split")
    parser.add_argument("--devices", type=int, default=8, help="virtual CPU devices, over all local processes")
    parser.add_argument("--accelerators", action="store_true", help="use this machine's own devices instead")
    parser.add_argument("--processes", type=int, default=1, help="processes to start here, or that join --coordinator")
    parser.add_argument("--cluster", action="store_true", help="join the Slurm, MPI, Kubernetes or TPU job it runs in")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="join a job by hand; this is where rank 0 listens")
    parser.add_argument("--rank", type=int, help="this process's number in that job")
    parser.add_argument("--directory", type=Path, default=Path("runs/fsdp"), help="for checkpoints; all ranks share it")
    parser.add_argument("--steps", type=int, default=60, help="the step to train up to")
    parser.add_argument("--layers", type=int, default=2, help="transformer blocks")
    parser.add_argument("--width", type=int, default=256, help=f"model width, a multiple of {HEAD_WIDTH}")
    parser.add_argument("--context", type=int, default=64, help="bytes that the model sees at once")
    parser.add_argument("--batch", type=int, default=16, help="sequences per step, over all devices")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the data order")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--report", type=Path, help="write the losses and sizes to this JSON file")
    args = parser.parse_args()
    for name in ("devices", "processes", "steps", "layers", "width", "context", "batch", "save_every"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if args.width % HEAD_WIDTH or not 0 <= args.seed < 2**31:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, and --seed from 0 to 2**31 - 1")
    is_rank_valid = args.rank is None or 0 <= args.rank < args.processes
    if (args.coordinator is None) != (args.rank is None) or not is_rank_valid:
        parser.error("--coordinator and --rank go together, and --rank must be below --processes")
    if (args.cluster or args.accelerators) and (args.processes > 1 or args.coordinator):
        parser.error("--cluster and --accelerators take neither --processes nor --coordinator")
    if args.coordinator is None and args.devices % args.processes:
        parser.error("--devices must be a multiple of --processes")
    args.directory = args.directory.expanduser()
    return args


def fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(1)  # An ordinary exit would first wait for ranks that may be stuck.


def main() -> None:
    args = parse_arguments()
    if args.processes > 1 and args.coordinator is None:
        sys.exit(launch(args.processes))
    if args.cluster or not args.accelerators:
        join(args)
    try:
        train(args)
    except ModuleNotFoundError as error:
        fail(f"{error}. {INSTALL_ADVICE}")
    except (OSError, ValueError, perfkit.PerfkitError) as error:
        fail(str(error))


if __name__ == "__main__":
    main()
