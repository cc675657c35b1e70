"""Train a small byte-level GPT on text. Stop it at any time, and run it again to go on where it was.

To train on your own text, install perfkit's extra "recipes".
"""

import argparse
import codecs
import hashlib
import json
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.console import Console

import perfkit

VOCABULARY = 256
HEAD_WIDTH = 32
MAX_TEXT_BYTES = 32 * 2**20
HELD_OUT_BATCHES = 4
# With more encodings to choose from, short Windows-1252 texts are misread.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "windows-1252")
# What decides the model and the order of the data, and so must not change within a run.
RUN_OPTIONS = ("layers", "width", "context", "batch", "seed")
INSTALL_ADVICE = 'Install perfkit\'s extra "recipes": pip install ".[recipes]"'


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, -1, HEAD_WIDTH)
        mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x += self.attention_out(mixed.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, layers: int, width: int, context: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def loss_of(model: GPT, batch: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()


def train_step(model: GPT, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


eval_step = perfkit.compile(loss_of, fuse=True)


@perfkit.compile
def next_token(model: GPT, window: jax.Array, length: int, seed: int) -> jax.Array:
    logits = model(window[None])[0, length - 1]
    return jax.random.categorical(jax.random.key(seed), logits)


def make_state(args: argparse.Namespace) -> tuple[GPT, nnx.Optimizer]:
    model = GPT(args.layers, args.width, args.context, nnx.Rngs(args.seed))
    # The schedule does not depend on --steps, so a longer run continues a shorter one exactly.
    schedule = optax.warmup_exponential_decay_schedule(0.0, args.learning_rate, 20, 2000, 0.5)
    transformation = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)


def read_file(file: Path, console: Console) -> str:
    """Read a text file in any of `ENCODINGS`, with any line endings."""
    import chardet  # Here, so that the default text needs no extra.

    limit = 4 * MAX_TEXT_BYTES  # UTF-32 takes four bytes for each character.
    with file.open("rb") as stream:
        data = stream.read(limit)
    encoding = chardet.detect(data, max_bytes=limit, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{file} is binary, or text in an unknown encoding. Save it as plain UTF-8 text.")
    if encoding == "Windows-1252":
        console.print(f"Reading {file} as Windows-1252. If it has another encoding, save it as UTF-8.")
    try:
        # The limit may have cut the last character in two.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < limit)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not {encoding} text: byte {error.start} is invalid. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def files_in(folder: Path, outputs: list[Path]) -> Iterator[Path]:
    """The files under `folder`, in order, except for hidden ones and those under `outputs`."""
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        is_output = any(file.resolve().is_relative_to(output.resolve()) for output in outputs)
        if file.is_file() and not is_hidden and not is_output:
            yield file


def texts_at(path: Path | None, outputs: list[Path], console: Console) -> Iterator[str]:
    """The text of each file at `path`. A folder's unreadable files are skipped."""
    if path is None:
        for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            yield file.read_text(encoding="utf-8")
    elif path.is_dir():
        for file in files_in(path, outputs):
            try:
                yield read_file(file, console)
            except (OSError, ValueError) as error:
                console.print(f"Skipped: {error}")
    else:
        yield read_file(path, console)


def read_text(path: Path | None, outputs: list[Path], console: Console) -> bytes:
    """The text of a file or folder as UTF-8, or by default the source of Python's standard library.

    A folder's text leaves out `outputs`, the files and folders that the run itself writes.
    """
    pieces = []
    size = 0
    for text in texts_at(path, outputs, console):
        pieces.append(text.encode())
        size += len(pieces[-1])
        if size > MAX_TEXT_BYTES:
            console.print(f"Using only the first {MAX_TEXT_BYTES // 2**20} MiB of the text.")
            break
    if size == 0:
        raise ValueError(f"{path} is empty or holds no text. Name a text file, or a folder that has some.")
    return b"\n".join(pieces)[:MAX_TEXT_BYTES]


def split(text: bytes, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and the last twentieth, which is held out."""
    held_out = max(len(text) // 20, context + 1)
    if len(text) < 2 * held_out:
        raise ValueError(f"The text has {len(text)} bytes, and --context {context} needs at least {2 * held_out}.")
    tokens = np.frombuffer(text, np.uint8)
    return tokens[:-held_out], tokens[-held_out:]


def batch_at(tokens: np.ndarray, index: int, args: argparse.Namespace) -> np.ndarray:
    """The batch of step `index`. It depends on that number alone, so a resumed run continues the same order."""
    rng = np.random.default_rng([args.seed, index])
    starts = rng.integers(len(tokens) - args.context, size=(args.batch, 1))
    return tokens[starts + np.arange(args.context + 1)].astype(np.int32)


def held_out_loss(model: GPT, tokens: np.ndarray, args: argparse.Namespace) -> float:
    losses = [eval_step(model, batch_at(tokens, index, args)) for index in range(HELD_OUT_BATCHES)]
    return float(np.mean(losses))


def sample(model: GPT, prompt: bytes, count: int, context: int) -> str:
    tokens = list(prompt)
    for seed in range(count):
        recent = tokens[-context:]
        window = np.array(recent + [0] * (context - len(recent)), np.int32)
        tokens.append(int(next_token(model, window, len(recent), seed)))
    return bytes(tokens).decode(errors="replace")


def print_sample(text: str, console: Console) -> None:
    """Print generated text, with `?` for control characters and for what the terminal cannot show."""
    text = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
    text = text.encode(console.encoding, "replace").decode(console.encoding)
    console.print(f"Sample:\n{text}")


def describe_start(first: int) -> str:
    if first == 0:
        return "Starting from step 0"
    return f"Resuming at step {first}"


def describe_source(status: perfkit.Status) -> str:
    """Where a step's executable came from and, if it had to be traced, why."""
    if status.reason:
        return f"{status.source}; {status.reason}"
    return status.source


def print_rates(monitor: perfkit.Monitor, unit: str, console: Console) -> None:
    """Say how fast the loop has been going. `unit` is what its items are."""
    metrics = monitor.metrics()
    console.print(
        f"{metrics['items_per_second']:,.0f} {unit} a second, at {metrics['utilization']:.0%} of the peak rate. "
        f"Data took {metrics['data_wait_share']:.0%} of the time, and saves {metrics['save_share']:.0%}."
    )


def check_same_run(saved: object, run: dict[str, object], directory: Path) -> None:
    """Refuse to resume a run that was started with other text or options."""
    if not isinstance(saved, dict):
        raise ValueError(f"{directory} holds another program's checkpoints. Pass another --directory.")
    differences = []
    for name, value in run.items():
        if saved.get(name) == value:
            continue
        if name == "text":
            differences.append("other text")
        else:
            differences.append(f"--{name} {saved.get(name)}")
    if differences:
        was = ", ".join(differences)
        raise ValueError(f"The run in {directory} was started with {was}. Use that again, or another --directory.")


def outputs_of(args: argparse.Namespace) -> list[Path]:
    """The files and folders that a run writes."""
    return [path for path in (args.directory, args.report) if path is not None]


def train(args: argparse.Namespace, console: Console) -> None:
    text = read_text(args.text, outputs_of(args), console)
    training, held_out = split(text, args.context)
    run = {"text": hashlib.sha256(text).hexdigest()}
    for name in RUN_OPTIONS:
        run[name] = getattr(args, name)
    losses: list[float] = []
    held_out_losses: dict[int, float] = {}
    report: dict[str, object] = {"losses": losses, "held_out": held_out_losses}

    step = perfkit.compile(train_step, fuse=True, precision=args.precision, tune=args.tune)
    monitor = perfkit.Monitor(step, items_per_step=args.batch * args.context)
    began = time.perf_counter()
    with perfkit.Checkpointer(
        args.directory, max_to_keep=2, save_interval_steps=args.save_every, handle_signals=True
    ) as checkpointer:
        if checkpointer.latest_step() is not None:
            check_same_run(checkpointer.extra(), run, args.directory)
        (model, optimizer), first = checkpointer.restore_or_init(lambda: make_state(args))
        console.print(f"{describe_start(first)}, on {len(text):,} bytes of text.")
        done = first
        if args.profile:
            console.print(perfkit.profile(step, model, optimizer, batch_at(training, first, args)))
        batches = (batch_at(training, index, args) for index in range(first, args.steps))
        for index, batch in enumerate(monitor.track(batches, max(args.steps - first, 0)), first):
            loss = step(model, optimizer, batch)
            losses.append(float(loss))
            done = index + 1
            if not np.isfinite(losses[-1]):
                raise ValueError(f"The loss is {losses[-1]} at step {done}, which is not saved. Lower --learning-rate.")
            if index == first:
                status = step.status()
                seconds = time.perf_counter() - began
                report.update(first_step_seconds=seconds, source=status.source, traced=status.traced)
                console.print(f"First step after {seconds:.1f} s (executable: {describe_source(status)}).")
            if done in (1, args.steps) or done % args.eval_every == 0:
                held_out_losses[done] = held_out_loss(model, held_out, args)
                console.print(f"step {done}: loss {losses[-1]:.3f}, held-out loss {held_out_losses[done]:.3f}")
            checkpointer.save(done, (model, optimizer), extra=run, force=done == args.steps)
            if checkpointer.preempted:
                console.print(f"Stopping at step {done}. Run the same command to go on.")
                break
    if done == first:
        console.print(f"Nothing left to train: pass --steps above {first} to go on.")
    elif not checkpointer.preempted:
        print_rates(monitor, "bytes", console)
    if args.report:
        args.report.write_text(json.dumps({**report, "first": first, "last": done}))
    if args.sample and not checkpointer.preempted:
        prompt = held_out[:16].tobytes()
        print_sample(sample(model, prompt, args.sample, args.context), console)


def parse_training_arguments(parser: argparse.ArgumentParser, positive: tuple[str, ...] = ()) -> argparse.Namespace:
    """Parse the command line, and check the options that the recipes share. `positive` names more that must be > 0."""
    args = parser.parse_args()
    for name in ("steps", "context", "batch", "learning_rate", "save_every", *positive):
        if not 0 < getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be positive")
    args.directory = args.directory.expanduser()
    if args.report:
        is_made_by_the_run = args.directory.resolve().is_relative_to(args.report.parent.resolve())
        if not args.report.parent.is_dir() and not is_made_by_the_run:
            parser.error(f"--report needs the folder {args.report.parent}, which does not exist")
        if args.report.is_dir():
            parser.error(f"--report needs a file, and {args.report} is a folder")
    return args


def run_in_terminal(work: Callable[[argparse.Namespace, Console], None], args: argparse.Namespace) -> None:
    """Do a recipe's work. An error that its user can mend ends the program with one line."""
    try:
        work(args, Console(markup=False, highlight=False, emoji=False, soft_wrap=True))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. {INSTALL_ADVICE}")
    except perfkit.MemoryBudgetError as error:
        least = "The step does not fit"
        if error.smallest:
            least = f"The step takes at least {error.smallest / 1e6:,.1f} MB"
        sys.exit(f"error: {least}. Raise --memory-budget, or lower --batch or --context.")
    except (OSError, ValueError, perfkit.PerfkitError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file or folder; by default Python's own source")
    parser.add_argument("--directory", type=Path, default=Path("runs/gpt"), help="where checkpoints go")
    parser.add_argument("--steps", type=int, default=400, help="the step to train up to")
    parser.add_argument("--layers", type=int, default=4, help="transformer blocks")
    parser.add_argument("--width", type=int, default=128, help=f"model width, a multiple of {HEAD_WIDTH}")
    parser.add_argument("--context", type=int, default=64, help="bytes that the model sees at once")
    parser.add_argument("--batch", type=int, default=16, help="sequences per step")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the data order")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--eval-every", type=int, default=50, help="steps between held-out losses")
    parser.add_argument("--sample", type=int, default=240, help="bytes of text to generate at the end")
    parser.add_argument("--precision", choices=["bfloat16"], help="for the matmuls; faster on recent hardware")
    parser.add_argument(
        "--tune", action="store_true", help="time the fused loops' settings first, and keep the fastest"
    )
    parser.add_argument("--profile", action="store_true", help="first show where a step's time goes")
    parser.add_argument("--report", type=Path, help="write the losses and timings to this JSON file")
    args = parse_training_arguments(parser, positive=("layers", "width", "eval_every"))
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if not 0 <= args.seed < 2**31 or args.sample < 0:
        parser.error("--seed must be from 0 to 2**31 - 1, and --sample cannot be negative")
    return args


def main() -> None:
    run_in_terminal(train, parse_arguments())


if __name__ == "__main__":
    main()
