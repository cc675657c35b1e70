"""Resume each style of model from its own folder, train it, and save."""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp

import examples
import perfkit
from counting import counted

parser = argparse.ArgumentParser()
parser.add_argument("directory", type=Path)
parser.add_argument("stop", type=int)
parser.add_argument("--styles", nargs="+", default=["nnx"])
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--trust", action="store_true")
parser.add_argument("--other-work", action="store_true")
args = parser.parse_args()

if args.other_work:
    jax.jit(lambda x: jax.nn.relu(x).mean())(jnp.ones((6, 4)))

report = {}
for style in args.styles:
    init, body = examples.STYLES[style]
    step, losses = perfkit.compile(body), []
    with perfkit.Checkpointer(args.directory / style, max_to_keep=1, trust=args.trust) as checkpointer:
        with counted() as counts:
            state, first = checkpointer.restore_or_init(init)
            for index in range(first, args.stop):
                state, loss = examples.advance(step, state, index)
                losses.append(loss)
            if args.evaluate and style == "nnx":
                perfkit.compile(examples.nnx_eval)(state[0], examples.batch())
        checkpointer.save(args.stop, state)
    reasons = [status.reason for status in step.history()]
    report[style] = {"first": first, "losses": losses, "source": step.status().source, "reasons": reasons, **counts}
print(json.dumps(report))
