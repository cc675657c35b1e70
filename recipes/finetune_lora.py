"""Fine-tune a pretrained Llama with LoRA, and export the adapter. Stop it at any time, and run it again to go on.

It needs perfkit's extra "recipes". The first run downloads the model, which for SmolLM2-135M is 270 MB.
"""

import argparse
import functools
import hashlib
import json
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from finetune_gpt2 import load_tokenizer, pieces
from flax import nnx
from gpt_nnx import (
    MAX_TEXT_BYTES,
    check_same_run,
    describe_source,
    describe_start,
    files_in,
    outputs_of,
    parse_training_arguments,
    print_rates,
    read_file,
    read_text,
    run_in_terminal,
)
from llama import Llama
from rich.console import Console

import perfkit

DEFAULT_TEXT_CHARACTERS = 2**18
HELD_OUT_BATCHES = 2
NO_LABEL = -1
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
RUN_OPTIONS = ("context", "batch", "rank", "seed")  # They must not change within a run.

Batch = dict[str, Any]


class Example(NamedTuple):
    tokens: np.ndarray
    given: int  # How many of them are a prompt, which is read but not learned.


def summed_loss(model: Llama, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The loss summed over the tokens that have a label, and their number."""
    has_label = batch["labels"] != NO_LABEL
    labels = jnp.where(has_label, batch["labels"], 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["tokens"]), labels)
    return (losses * has_label).sum(), has_label.sum()


def loss_of(model: Llama, batch: Batch) -> jax.Array:
    total, count = summed_loss(model, batch)
    return total / count


def train_step(model: Llama, optimizer: nnx.Optimizer, batch: Batch, microbatches: int) -> jax.Array:
    # Microbatches differ in their numbers of labels. The result is still the mean over the whole batch's.
    loss, gradients = perfkit.value_and_grad(loss_of, microbatches=microbatches, wrt=nnx.LoRAParam)(model, batch)
    optimizer.update(model, gradients)
    return loss


eval_step = perfkit.compile(summed_loss, fuse=True, roll=True)


def encode(text: str, tokenizer: Any) -> list[int]:
    return [token for piece in pieces(text) for token in tokenizer.encode(piece, add_special_tokens=False).ids]


def paragraphs(text: str, tokenizer: Any, context: int) -> Iterator[Example]:
    """An example for each paragraph, or several for a long one."""
    opening = list(tokenizer.encode("").ids)  # Some models want a token first.
    for paragraph in text.split("\n\n"):
        tokens = np.array(opening + encode(paragraph.strip("\n"), tokenizer), np.int32)
        for start in range(0, len(tokens) - 1, context):
            yield Example(tokens[start : start + context + 1], 1)


def prompt_and_completion(line: str, title: str) -> list[str]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{title} is not JSON ({error}). Each line must hold one whole object.") from None
    texts = []
    for key in "prompt", "completion":
        if not isinstance(row, dict) or not isinstance(row.get(key), str):
            raise ValueError(f'{title} needs a string under "{key}".')
        texts.append(row[key].encode(errors="replace").decode())  # JSON can spell half of a character.
    return texts


def completions(file: Path, tokenizer: Any, context: int, console: Console) -> Iterator[Example]:
    """An example for each line of JSON that has a "prompt" and a "completion"."""
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{file} is larger than {MAX_TEXT_BYTES // 2**20} MiB, which is the most that this recipe reads."
        )
    opening = list(tokenizer.encode("").ids)
    cut = 0
    dropped = 0
    for number, line in enumerate(read_file(file, console).split("\n"), 1):
        if not line.strip():
            continue
        texts = prompt_and_completion(line, f"Line {number} of {file}")
        prompt = opening + encode(texts[0], tokenizer)
        tokens = prompt + encode(texts[1], tokenizer)
        example = Example(np.array(tokens[: context + 1], np.int32), max(len(prompt), 1))
        if len(example.tokens) > example.given:
            cut += len(tokens) > context + 1
            yield example
        else:
            dropped += 1
    if cut or dropped:
        console.print(
            f"{cut:,} lines are cut to --context, and {dropped:,} dropped for having no completion within it."
        )


def read_examples(args: argparse.Namespace, console: Console) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and the last twentieth, which is held out."""
    tokenizer = load_tokenizer(args.model)
    if args.text is not None and args.text.suffix.lower() in JSON_SUFFIXES:
        examples = list(completions(args.text, tokenizer, args.context, console))
    elif args.text is not None and any(
        file.suffix.lower() == ".jsonl" for file in files_in(args.text, outputs_of(args))
    ):
        raise ValueError(f"{args.text} holds .jsonl files, which would be learned as plain text. Name one of them.")
    else:
        text = read_text(args.text, outputs_of(args), console).decode(errors="ignore")
        if args.text is None:
            text = text[:DEFAULT_TEXT_CHARACTERS]
        examples = list(paragraphs(text, tokenizer, args.context))
    if len(examples) < 2:
        raise ValueError(f"{args.text} gives {len(examples)} examples. It needs one to train on, and one to hold out.")
    held_out = max(len(examples) // 20, 1)
    return examples[:-held_out], examples[-held_out:]


def as_row(example: Example, context: int) -> Batch:
    """Pad an example. Neither its prompt nor the padding has labels."""
    length = len(example.tokens) - 1
    tokens = np.zeros(context, np.int32)
    tokens[:length] = example.tokens[:-1]
    labels = np.full(context, NO_LABEL, np.int32)
    labels[example.given - 1 : length] = example.tokens[example.given :]
    return {"tokens": tokens, "labels": labels}


def make_loader(examples: list[Example], args: argparse.Namespace) -> Any:
    """Batches without end, shuffled anew in each epoch."""
    import grain

    rows = grain.MapDataset.source(examples).shuffle(seed=args.seed).repeat()
    batches = rows.map(functools.partial(as_row, context=args.context)).batch(args.batch)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))


def held_out_loss(model: Llama, examples: list[Example], args: argparse.Namespace) -> float:
    rows = args.batch // args.microbatches
    examples = examples[: HELD_OUT_BATCHES * args.batch]
    examples += [Example(np.zeros(1, np.int32), 1)] * (-len(examples) % rows)  # Without labels, to fill the last batch.
    sums = []
    for start in range(0, len(examples), rows):
        padded = [as_row(example, args.context) for example in examples[start : start + rows]]
        sums.append(eval_step(model, jax.tree.map(lambda *parts: np.stack(parts), *padded)))
    total, count = np.sum(sums, axis=0)
    return float(total / count)


def describe_run(
    args: argparse.Namespace, config: llama.Config, base: Llama, examples: list[Example]
) -> dict[str, object]:
    """What must not change within a run. Its checkpoints do not hold the base model, so that is among it."""
    text = hashlib.sha256()
    for example in examples:
        text.update(np.append(example.tokens, [NO_LABEL, example.given]))
    checksum = zlib.crc32(repr(config).encode())
    for array in jax.tree.leaves(base):
        checksum = zlib.crc32(np.asarray(array), checksum)
    run = {"text": text.hexdigest(), "model": f"(weights and config {checksum:08x})"}
    return run | {name: getattr(args, name) for name in RUN_OPTIONS}


def make_state(model: Llama, examples: list[Example], args: argparse.Namespace) -> dict[str, Any]:
    """All that a checkpoint holds. The frozen weights are no part of it."""
    # The schedule does not depend on --steps, so a longer run continues a shorter one exactly.
    adam = optax.adamw(optax.linear_schedule(args.learning_rate / 5, args.learning_rate, 5))
    return {
        "adapter": nnx.state(model, nnx.LoRAParam),
        "optimizer": nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), adam), wrt=nnx.LoRAParam),
        "batches": perfkit.prefetch(make_loader(examples, args)),
    }


def export_best(model: Llama, best: int, args: argparse.Namespace, console: Console) -> None:
    adapter, _ = perfkit.load_weights(nnx.state(model, nnx.LoRAParam), args.directory, at="adapter", step=best)
    folder = args.directory / "adapter"
    llama.save_adapter(adapter, args.rank, args.model, folder)
    console.print(f"The adapter of step {best}, which has the lowest held-out loss, is in {folder}.")


def train(args: argparse.Namespace, console: Console) -> None:
    config = llama.load_config(args.model)
    if args.context > config.max_position_embeddings:
        raise ValueError(f"--context must be within the model's {config.max_position_embeddings} positions.")
    training, held_out = read_examples(args, console)
    if max(example.tokens.max() for example in training + held_out) >= config.vocab_size:
        raise ValueError(f"The tokenizer of {args.model} gives tokens beyond its model's {config.vocab_size}.")
    began = time.perf_counter()
    model = llama.load_model(args.model, config)
    run = describe_run(args, config, model, training + held_out)
    llama.add_adapter(model, args.rank, nnx.Rngs(args.seed))
    losses: list[float] = []
    report: dict[str, Any] = {"losses": losses, "batches": [], "held_out": {}}

    def evaluate(done: int) -> dict[str, float]:
        loss = held_out_loss(model, held_out, args)
        report["held_out"][done] = loss
        console.print(f"step {done}: held-out loss {loss:.3f}")
        return {"held_out_loss": loss}

    step = perfkit.compile(train_step, static_argnames="microbatches", fuse=True, roll=True, precision=args.precision)
    monitor = perfkit.Monitor(step, items_per_step=args.batch * args.context)
    with perfkit.Checkpointer(
        args.directory,
        max_to_keep=1,
        keep_best=("held_out_loss", "min"),
        save_interval_steps=args.save_every,
        handle_signals=True,
    ) as checkpointer:
        if checkpointer.latest_step() is not None:
            check_same_run(checkpointer.extra(), run, args.directory)
        state, first = checkpointer.restore_or_init(lambda: make_state(model, training, args))
        nnx.update(model, state["adapter"])
        console.print(f"{describe_start(first)}, on {len(training):,} examples.")
        if first == 0:
            evaluate(0)
        done = first
        for index, batch in enumerate(monitor.track(state["batches"], max(args.steps - first, 0)), first):
            report["batches"].append(zlib.crc32(np.asarray(batch["tokens"])))
            losses.append(float(step(model, state["optimizer"], batch, microbatches=args.microbatches)))
            done = index + 1
            if not np.isfinite(losses[-1]):
                raise ValueError(f"The loss is {losses[-1]} at step {done}. Lower --learning-rate.")
            if index == first:
                status = step.status()
                report.update(source=status.source, traced=status.traced)
                seconds = time.perf_counter() - began
                console.print(f"First step after {seconds:.1f} s (executable: {describe_source(status)}).")
            metrics = None
            if done == args.steps or done % args.save_every == 0:
                metrics = evaluate(done)
            state["adapter"] = nnx.state(model, nnx.LoRAParam)
            checkpointer.save(done, state, extra=run, metrics=metrics, force=done == args.steps)
            if checkpointer.preempted:
                console.print(f"Stopping at step {done}. Run the same command to go on.")
                break
        state["batches"].close()
        best = checkpointer.best_step()
    if done == first:
        console.print(f"Nothing left to train: pass --steps above {first} to go on.")
    elif not checkpointer.preempted:
        print_rates(monitor, "tokens", console)
    if args.report:
        args.report.write_text(json.dumps({**report, "first": first, "last": done, "best": best}))
    if best is not None and not checkpointer.preempted:
        export_best(model, best, args, console)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "text",
        nargs="?",
        type=Path,
        help='a text file or folder, or a .jsonl file with "prompt" and "completion"; by default Python\'s own source',
    )
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument(
        "--directory", type=Path, default=Path("runs/lora"), help="where checkpoints and the adapter go"
    )
    parser.add_argument("--steps", type=int, default=20, help="the step to train up to")
    parser.add_argument("--context", type=int, default=128, help="tokens that the model sees at once")
    parser.add_argument("--batch", type=int, default=4, help="examples per step")
    parser.add_argument("--microbatches", type=int, default=2, help="parts to compute a batch in")
    parser.add_argument("--rank", type=int, default=8, help="of the adapter")
    parser.add_argument("--learning-rate", type=float, default=5e-4, help="after five steps of warming up")
    parser.add_argument("--precision", choices=["bfloat16"], help="for the matmuls; faster on recent hardware")
    parser.add_argument("--seed", type=int, default=0, help="for the adapter and the data order")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints and held-out losses")
    parser.add_argument("--report", type=Path, help="write the losses and the batches' checksums to this JSON file")
    args = parse_training_arguments(parser, positive=("microbatches", "rank"))
    if args.batch % args.microbatches:
        parser.error("--microbatches must divide --batch")
    if not 0 <= args.seed < 2**31:
        parser.error("--seed must be from 0 to 2**31 - 1")
    return args


def main() -> None:
    run_in_terminal(train, parse_arguments())


if __name__ == "__main__":
    main()
