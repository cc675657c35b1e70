"""Fine-tune a pretrained GPT-2 on your text, within a memory budget. Run it again to go on where it was.

It needs perfkit's extra "recipes". The first run downloads the model, which for distilgpt2 is 350 MB.
"""

import argparse
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from gpt_nnx import (
    batch_at,
    check_same_run,
    describe_source,
    describe_start,
    outputs_of,
    parse_training_arguments,
    print_rates,
    print_sample,
    read_text,
    run_in_terminal,
)
from rich.console import Console

import perfkit

DEFAULT_TEXT_CHARACTERS = 2**19
PIECE_CHARACTERS = 2**16
HELD_OUT_BATCHES = 2
STORED_MASKS = (".attn.bias", ".attn.masked_bias")
DISTILGPT2_BUDGET = "1.7GB"  # Less than the default batch takes without remat.
# The settings of a config.json that this model is written for.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

NAMES = [
    ("wte.weight", "wte/embedding"),
    ("wpe.weight", "wpe/embedding"),
    ("h.{i}.{block}.{layer}.weight", "h/{i}/{block}/{layer}/kernel"),
    ("h.{i}.{block}.{layer}.bias", "h/{i}/{block}/{layer}/bias"),
    ("h.{i}.ln_{n}.weight", "h/{i}/ln_{n}/scale"),
    ("h.{i}.ln_{n}.bias", "h/{i}/ln_{n}/bias"),
    ("ln_f.weight", "ln_f/scale"),
    ("ln_f.bias", "ln_f/bias"),
]


class Config(NamedTuple):
    """The model's sizes, named as in config.json. The defaults are those of distilgpt2."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 6
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5


class Block(nnx.Module):
    def __init__(self, config: Config, attention: Callable[..., jax.Array], rngs: nnx.Rngs) -> None:
        width = config.n_embd
        inner = 4 * width if config.n_inner is None else config.n_inner
        self.heads = config.n_head
        self.attention = attention
        self.ln_1 = norm(config, rngs)
        self.ln_2 = norm(config, rngs)
        self.attn = nnx.Dict(c_attn=nnx.Linear(width, 3 * width, rngs=rngs), c_proj=nnx.Linear(width, width, rngs=rngs))
        self.mlp = nnx.Dict(c_fc=nnx.Linear(width, inner, rngs=rngs), c_proj=nnx.Linear(inner, width, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(self.attn.c_attn(self.ln_1(x)), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        mixed = self.attention(query, key, value, is_causal=True)
        x += self.attn.c_proj(mixed.reshape(x.shape))
        return x + self.mlp.c_proj(jax.nn.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """GPT-2 without dropout. Its attributes have the names of the published weights."""

    def __init__(self, config: Config, attention: Callable[..., jax.Array] = jax.nn.dot_product_attention) -> None:
        rngs = nnx.Rngs(0)
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.h = nnx.List([Block(config, attention, rngs) for _ in range(config.n_layer)])
        self.ln_f = norm(config, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.wte.attend(self.hidden(tokens))

    def hidden(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe.embedding[: tokens.shape[1]]
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


def norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # GPT-2 has a few huge activations, which the fast variance would lose digits to.
    return nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, use_fast_variance=False, rngs=rngs)


def loss_of(model: GPT2, batch: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()


def train_step(model: GPT2, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


eval_step = perfkit.compile(loss_of, fuse=True)


@perfkit.compile
def next_token(model: GPT2, window: jax.Array, length: int) -> jax.Array:
    logits = model.wte.attend(model.hidden(window[None])[0, length - 1])
    logits, tokens = jax.lax.top_k(logits, min(40, len(logits)))
    return tokens[jax.random.categorical(jax.random.key(length), logits)]


def with_optimizer(model: GPT2, learning_rate: float) -> tuple[GPT2, nnx.Optimizer]:
    adam = optax.adamw(optax.linear_schedule(learning_rate / 5, learning_rate, 5))
    return model, nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), adam), wrt=nnx.Param)


def fetch(model: str, name: str) -> Path:
    """A file of the model, which is a folder or a name on the Hugging Face Hub."""
    folder = Path(model).expanduser()
    if folder.exists() or model.startswith(("/", ".", "~")):
        if not (folder / name).is_file():
            cause = f"has no {name}" if folder.is_dir() else "is not a folder"
            raise ValueError(f"{folder} {cause}. Name a folder that transformers' save_pretrained wrote.")
        return folder / name
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{model} is no folder, and its {name} cannot be downloaded: {cause}") from None


def load_config(model: str) -> Config:
    file = fetch(model, "config.json")
    try:
        given = {"n_layer": 12, **json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None
    for name, value in SUPPORTED.items():
        if given.get(name, value) != value:
            raise ValueError(f"{file} has {name}={given[name]!r}, and this recipe supports only {value!r}.")
    settings = {name: given[name] for name in Config._fields if given.get(name) is not None}
    for name, value in settings.items():
        types = (int, float) if name == "layer_norm_epsilon" else (int,)
        if type(value) not in types or value <= 0:
            raise ValueError(f"{file} has {name}={value!r}, which must be a positive number.")
    config = Config(**settings)
    if config.n_embd % config.n_head:
        raise ValueError(f"{file} has n_head={config.n_head}, which does not divide n_embd={config.n_embd}.")
    return config


def load_tokenizer(model: str) -> Any:
    import tokenizers

    file = fetch(model, "tokenizer.json")
    try:
        described = {**json.loads(file.read_bytes()), "truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    except Exception as error:  # noqa: BLE001 - it raises nothing narrower
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
    if hasattr(tokenizer, "compile"):  # Version 1 of tokenizers added that step.
        return tokenizer.compile()
    return tokenizer


def load_model(model: str, **options: Any) -> GPT2:
    config = load_config(model)
    file = fetch(model, "model.safetensors")
    _, probe = perfkit.load_weights({}, file)  # It reads no tensor, and lists them all as unused.
    # GPT2LMHeadModel writes its weights under a prefix, and GPT2Model does not.
    prefix = "transformer." if "transformer.wte.weight" in probe.unused else ""
    names = [(prefix + name, path) for name, path in NAMES]
    network, report = perfkit.load_weights(lambda: GPT2(config, **options), file, names=names)
    for name in report.unused:
        if name == "lm_head.weight":
            head, _ = perfkit.load_weights(network.wte.embedding[...], file, at=name)
            if not np.array_equal(head, network.wte.embedding[...]):
                raise ValueError(f"{file} has an lm_head of its own, and this recipe supports only a tied one.")
        elif not name.endswith(STORED_MASKS):
            raise ValueError(f"{file} has {name}, which its config has no place for.")
    return network


def pieces(text: str) -> Iterator[str]:
    """Cut `text` up, at line ends if possible. A tokenizer takes over 100 times the memory of what it is given."""
    start = 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        last_newline = text.rfind("\n", start, end)
        if end < len(text) and last_newline != -1:
            end = last_newline + 1
        yield text[start:end]
        start = end


def tokenize(text: str, title: object, tokenizer: Any, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and the last twentieth, which is held out."""
    # The empty piece gives np.concatenate an array even if there is no text.
    parts = [np.array(tokenizer.encode(piece).ids, np.int32) for piece in ("", *pieces(text))]
    tokens = np.concatenate(parts)
    held_out = max(len(tokens) // 20, context + 1)
    if len(tokens) < 2 * held_out:
        raise ValueError(f"{title} has {len(tokens)} tokens, and --context {context} needs at least {2 * held_out}.")
    return tokens[:-held_out], tokens[-held_out:]


def sample(model: GPT2, prompt: list[int], count: int) -> list[int]:
    window = np.array(prompt + [0] * count, np.int32)
    for length in range(len(prompt), len(window)):
        window[length] = next_token(model, window, length)
    return window.tolist()


def memory_budget(args: argparse.Namespace, config: Config) -> str | None:
    if args.memory_budget == "auto" and config == Config() and args.batch * args.context <= 1024:
        return DISTILGPT2_BUDGET
    if args.memory_budget in ("auto", "none"):
        return None
    return args.memory_budget


def describe_run(args: argparse.Namespace, config: Config, tokens: np.ndarray) -> dict[str, object]:
    """What must not change within a run."""
    origin = args.model
    folder = Path(args.model).expanduser()
    if folder.exists():
        origin = folder.resolve()
    return {
        "text": hashlib.sha256(tokens).hexdigest(),
        "context": args.context,
        "batch": args.batch,
        "model": f"{origin} as {config}",
        "seed": args.seed,
    }


def print_first_step(status: perfkit.Status, seconds: float, console: Console) -> None:
    console.print(f"First step after {seconds:.1f} s (executable: {describe_source(status)}).")
    plan = ", ".join(status.remat.values()) if status.remat else "none"
    console.print(f"It takes {status.memory_bytes / 1e6:,.1f} MB, with remat {plan}: {status.hyperparams}")


def train(args: argparse.Namespace, console: Console) -> None:
    text = read_text(args.text, outputs_of(args), console).decode(errors="ignore")
    if args.text is None:
        text = text[:DEFAULT_TEXT_CHARACTERS]
    config = load_config(args.model)
    tokenizer = load_tokenizer(args.model)
    if max(args.context, args.sample + 8) > config.n_positions:
        raise ValueError(f"--context, and --sample with 8 more, must be within {config.n_positions} positions.")
    training, held_out = tokenize(text, args.text or "The text", tokenizer, args.context)
    if max(training.max(), held_out.max()) >= config.vocab_size:
        raise ValueError(f"The tokenizer of {args.model} gives tokens beyond its model's {config.vocab_size}.")
    run = describe_run(args, config, training)
    losses: list[float] = []
    report: dict[str, Any] = {"losses": losses, "held_out": []}

    def evaluate(model: GPT2, done: int) -> None:
        batches = (batch_at(held_out, index, args) for index in range(HELD_OUT_BATCHES))
        loss = float(np.mean([eval_step(model, batch) for batch in batches]))
        report["held_out"].append(loss)
        console.print(f"step {done}: held-out loss {loss:.3f}")

    budget = memory_budget(args, config)
    step = perfkit.compile(
        train_step, fuse=True, precision=args.precision, memory_budget=budget, tune=args.tune or False
    )
    monitor = perfkit.Monitor(step, items_per_step=args.batch * args.context)
    with perfkit.Checkpointer(
        args.directory, max_to_keep=1, save_interval_steps=args.save_every, handle_signals=True
    ) as checkpointer:
        if checkpointer.latest_step() is not None:
            check_same_run(checkpointer.extra(), run, args.directory)
        began = time.perf_counter()
        (model, optimizer), first = checkpointer.restore_or_init(
            lambda: with_optimizer(load_model(args.model), args.learning_rate),
            like=lambda: with_optimizer(GPT2(config), args.learning_rate),  # A resumed run reads no pretrained weights.
        )
        console.print(f"{describe_start(first)}, on {len(training):,} tokens.")
        if first == 0:
            evaluate(model, 0)
        done = first
        batches = (batch_at(training, index, args) for index in range(first, args.steps))
        for index, batch in enumerate(monitor.track(batches, max(args.steps - first, 0)), first):
            loss = step(model, optimizer, batch)
            losses.append(float(loss))
            done = index + 1
            if not np.isfinite(losses[-1]):
                raise ValueError(f"The loss is {losses[-1]} at step {done}. Lower --learning-rate.")
            if index == first:
                status = step.status()
                report.update(source=status.source, traced=status.traced, memory_bytes=status.memory_bytes)
                print_first_step(status, time.perf_counter() - began, console)
            if done == args.steps or done % args.save_every == 0:
                evaluate(model, done)
            checkpointer.save(done, (model, optimizer), extra=run, force=done == args.steps)
            if checkpointer.preempted:
                console.print(f"Stopping at step {done}. Run the same command to go on.")
                break
    if done == first:
        console.print(f"Nothing left to train: pass --steps above {first} to go on.")
    elif not checkpointer.preempted:
        print_rates(monitor, "tokens", console)
    if args.report:
        args.report.write_text(json.dumps({**report, "first": first, "last": done}))
    if args.sample and not checkpointer.preempted:
        tokens = sample(model, held_out[:8].tolist(), args.sample)
        print_sample(tokenizer.decode(tokens), console)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file or folder; by default Python's own source")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--directory", type=Path, default=Path("runs/gpt2"), help="where checkpoints go")
    parser.add_argument("--steps", type=int, default=12, help="the step to train up to")
    parser.add_argument("--context", type=int, default=256, help="tokens that the model sees at once")
    parser.add_argument("--batch", type=int, default=4, help="sequences per step")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="after five steps of warming up")
    parser.add_argument(
        "--memory-budget",
        default="auto",
        help=f"a size, or none; auto is {DISTILGPT2_BUDGET} for distilgpt2, else none",
    )
    parser.add_argument("--precision", choices=["bfloat16"], help="for the matmuls; faster on recent hardware")
    parser.add_argument("--tune", type=float, default=60, metavar="SECONDS", help="to spend on tuning; 0 for none")
    parser.add_argument("--seed", type=int, default=0, help="for the data order")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints and held-out losses")
    parser.add_argument("--sample", type=int, default=40, help="tokens to generate at the end")
    parser.add_argument("--report", type=Path, help="write the losses and the start to this JSON file")
    args = parse_training_arguments(parser)
    if not all(0 <= value < 2**31 for value in (args.seed, args.sample, args.tune)):
        parser.error("--seed, --sample and --tune must be from 0 to 2**31 - 1")
    return args


def main() -> None:
    run_in_terminal(train, parse_arguments())


if __name__ == "__main__":
    main()
