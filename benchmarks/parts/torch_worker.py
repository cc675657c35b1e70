"""PyTorch's side of benchmarks/pytorch.py: a GPT-2 step that runs once for each line of its input.

Its arguments are a file with the weights and the batch, the sizes as JSON, a dtype, and "eager" or "compiled".
"""

import json
import sys

import numpy as np
import torch

from parts import gpt2, gpt2_torch


def main(file: str, sizes_text: str, dtype: str, mode: str) -> None:
    sizes = gpt2.Sizes(*json.loads(sizes_text))
    arrays = dict(np.load(file))
    batch = torch.tensor(arrays.pop("batch"), dtype=torch.int64)
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    del arrays
    optimizer = torch.optim.AdamW(weights.values(), gpt2.LEARNING_RATE, weight_decay=gpt2.WEIGHT_DECAY, fused=True)
    loss_of = gpt2_torch.loss_of
    if mode == "compiled":
        loss_of = torch.compile(loss_of, fullgraph=True)
    for _ in sys.stdin:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = loss_of(weights, batch, sizes, torch.float32)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
