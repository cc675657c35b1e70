"""Train a residual network in Equinox on scikit-learn's digits, within a memory budget. Run it again to resume."""

import argparse
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import perfkit

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    sys.exit(f'error: {error}. Install two of perfkit\'s extras: pip install ".[equinox,recipes]"')

SIDE = 8
CLASSES = 10
TEST_IMAGES = 360
# The schedule does not depend on --steps, so a longer run continues a shorter one exactly.
OPTIMIZER = optax.adamw(optax.warmup_exponential_decay_schedule(0.0, 5e-3, 10, 60, 0.5))


class Block(eqx.Module):
    convolutions: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.BatchNorm]
    dropout: eqx.nn.Dropout

    def __init__(self, width: int, key: jax.Array) -> None:
        self.convolutions = [
            eqx.nn.Conv2d(width, width, 3, padding=1, use_bias=False, key=k) for k in jax.random.split(key)
        ]
        self.norms = [eqx.nn.BatchNorm(width, "batch", momentum=0.9, mode="batch") for _ in range(2)]
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x: jax.Array, state: eqx.nn.State, key: jax.Array) -> tuple[jax.Array, eqx.nn.State]:
        y = x
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            y, state = norm(y, state)
            y = convolution(jax.nn.relu(y))
        return x + self.dropout(y, key=key), state


class ResNet(eqx.Module):
    stem: eqx.nn.Conv2d
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, depth: int, width: int, key: jax.Array) -> None:
        stem, head, *rest = jax.random.split(key, depth + 2)
        self.stem = eqx.nn.Conv2d(1, width, 3, padding=1, key=stem)
        self.blocks = [Block(width, key) for key in rest]
        self.head = eqx.nn.Linear(width, CLASSES, key=head)

    def __call__(self, image: jax.Array, state: eqx.nn.State, key: jax.Array) -> tuple[jax.Array, eqx.nn.State]:
        x = self.stem(image)
        for block, block_key in zip(self.blocks, jax.random.split(key, len(self.blocks)), strict=True):
            x, state = block(x, state, block_key)
        return self.head(jax.nn.relu(x).mean((1, 2))), state


def predict(model: ResNet, state: eqx.nn.State, images: jax.Array, key: jax.Array) -> tuple[jax.Array, eqx.nn.State]:
    batched = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    return batched(images, state, jax.random.split(key, len(images)))


def train_step(
    model: ResNet, state: eqx.nn.State, optimizer: optax.OptState, images: jax.Array, labels: jax.Array, seed: int
) -> tuple[ResNet, eqx.nn.State, optax.OptState, jax.Array]:
    def loss_of(model: ResNet) -> tuple[jax.Array, eqx.nn.State]:
        logits, new_state = predict(model, state, images, jax.random.key(seed))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new_state

    (loss, state), gradients = eqx.filter_value_and_grad(loss_of, has_aux=True)(model)
    updates, optimizer = OPTIMIZER.update(gradients, optimizer, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), state, optimizer, loss


@perfkit.compile
def accuracy(model: ResNet, state: eqx.nn.State, images: jax.Array, labels: jax.Array) -> jax.Array:
    logits, _ = predict(eqx.nn.inference_mode(model), state, images, jax.random.key(0))
    return jnp.mean(logits.argmax(-1) == labels)


def make_state(depth: int, width: int) -> tuple[ResNet, eqx.nn.State, optax.OptState]:
    model, state = eqx.nn.make_with_state(ResNet)(depth, width, jax.random.key(0))
    return model, state, OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """E. Alpaydin and C. Kaynak's 1,797 handwritten digits, from the UCI repository, in a fixed random order."""
    try:
        from sklearn import datasets
    except ImportError:
        raise ValueError("The images come with scikit-learn: pip install scikit-learn") from None
    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images = images[order] / 8 - 1  # From 0..16 to -1..1.
    images = images.reshape(-1, 1, SIDE, SIDE)
    return images.astype(np.float32), labels[order].astype(np.int32)


def train(args: argparse.Namespace) -> None:
    step = perfkit.compile(train_step, memory_budget=args.memory_budget)
    images, labels = load_digits()

    def batch_at(index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.random.default_rng(index).integers(TEST_IMAGES, len(images), size=args.batch)
        return images[rows], labels[rows]

    monitor = perfkit.Monitor(step, items_per_step=args.batch)
    losses = []
    with perfkit.Checkpointer(
        args.directory, max_to_keep=2, save_interval_steps=50, handle_signals=True
    ) as checkpointer:
        (model, state, optimizer), first = checkpointer.restore_or_init(lambda: make_state(args.depth, args.width))
        print(f"Resuming at step {first}." if first else "Starting from step 0.")
        batches = map(batch_at, range(first, args.steps))
        for index, batch in enumerate(monitor.track(batches, max(args.steps - first, 0)), first):
            model, state, optimizer, loss = step(model, state, optimizer, *batch, index)
            losses.append(float(loss))
            if index == first:
                status = step.status()
                print(f"Executable: {status.source}, in {status.memory_bytes / 1e6:.1f} MB, with {status.remat}.")
            if index == first or (index + 1) % 25 == 0 or index + 1 == args.steps:
                score = float(accuracy(model, state, images[:TEST_IMAGES], labels[:TEST_IMAGES]))
                print(f"step {index + 1}: loss {losses[-1]:.3f}, test accuracy {score:.1%}")
            checkpointer.save(index + 1, (model, state, optimizer), force=index + 1 == args.steps)
            if checkpointer.preempted:
                print(f"Stopping at step {index + 1}. Run the same command to go on.")
                break
    if not losses:
        print(f"Nothing left to train: pass --steps above {first} to go on.")
    elif args.report:
        status = step.status()
        details = {name: getattr(status, name) for name in ("source", "traced", "memory_bytes", "remat")}
        args.report.write_text(json.dumps({"losses": losses, "accuracy": score, **details}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--memory-budget", default="12MB", help="for the training step, such as 12MB or 1.5GiB")
    parser.add_argument("--directory", type=Path, default=Path("runs/digits"), help="where checkpoints go")
    parser.add_argument("--steps", type=int, default=150, help="the step to train up to")
    parser.add_argument("--depth", type=int, default=4, help="residual blocks")
    parser.add_argument("--width", type=int, default=32, help="channels")
    parser.add_argument("--batch", type=int, default=64, help="images per step")
    parser.add_argument("--report", type=Path, help="write the losses, accuracy and plan to this JSON file")
    args = parser.parse_args()
    for name in ("steps", "depth", "width", "batch"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be positive")
    try:
        train(args)
    except (OSError, ValueError, perfkit.PerfkitError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
