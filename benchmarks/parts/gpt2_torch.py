"""The step of gpt2_jax.py under `torch.compile`, with PyTorch's fused attention and AdamW."""

import time

import torch
from torch.nn import functional

from parts import gpt2
from parts.row import Row, Skip


def loss_of(
    weights: dict[str, torch.Tensor], batch: torch.Tensor, sizes: gpt2.Sizes, dtype: torch.dtype
) -> torch.Tensor:
    weights = {name: weight.to(dtype) for name, weight in weights.items()}

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        scale = weights[f"{name}.scale"]
        return functional.layer_norm(x, scale.shape, scale, weights[f"{name}.bias"], gpt2.NORM_EPSILON)

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.kernel"].T, weights[f"{name}.bias"])

    x = functional.embedding(batch[:, :-1], weights["wte.embedding"]) + weights["wpe.embedding"]
    for layer in range(sizes.layers):
        block = f"h.{layer}"
        parts = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (sizes.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + linear(f"{block}.attn.c_proj", mixed.transpose(1, 2).flatten(2))
        inner = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x = x + linear(f"{block}.mlp.c_proj", functional.gelu(inner, approximate="tanh"))
    logits = functional.linear(norm("ln_f", x), weights["wte.embedding"])
    return functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())


def compiled(row: Row) -> None:
    if not row.is_cpu and not torch.cuda.is_available():
        raise Skip(f"PyTorch {torch.__version__} does not see the GPU")
    device = row.sized(cpu="cpu", accelerator="cuda")
    dtype = getattr(torch, row.device["dtype"])
    sizes = gpt2.sizes_for(row)
    row.report(torch=str(torch.__version__))

    weights = {
        name: torch.tensor(array, device=device, requires_grad=True) for name, array in gpt2.weights(sizes).items()
    }
    batch = torch.tensor(gpt2.batch(sizes), device=device, dtype=torch.int64)
    optimizer = torch.optim.AdamW(weights.values(), gpt2.LEARNING_RATE, weight_decay=gpt2.WEIGHT_DECAY, fused=True)
    compiled_loss = torch.compile(loss_of, fullgraph=True)

    def step() -> torch.Tensor:
        loss = compiled_loss(weights, batch, sizes, dtype)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses, median = gpt2.measure(row, step, time.perf_counter())
    if not row.is_cpu:
        row.report(peak_bytes=torch.cuda.max_memory_allocated())
    gpt2.compare_with_stock(row, losses, median)
