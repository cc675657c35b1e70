"""Train with a fused operation written in C++: the gate of a SwiGLU layer, with its gradient and a tuned tile size.

Run it twice. The second run takes the kernels and the step from the checkpoint, so it needs no compiler.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import perfkit

SOURCE = r"""
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;

// 1 / (1 + exp(-x)), without the call to libm that would keep the loops from being vectorised.
static inline float Sigmoid(float x) {
  const float t = std::min(std::max(-x, -87.0f), 87.0f);
  const float rounded = t * 1.44269504f + 12582912.0f;  // Its low bits now hold the nearest power of two.
  const float n = rounded - 12582912.0f;
  const float r = t - n * 0.693359375f + n * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r / 720)))));
  uint32_t bits;
  float power;
  std::memcpy(&bits, &rounded, 4);
  bits = (bits + 127) << 23;
  std::memcpy(&power, &bits, 4);
  return 1 / (1 + series * power);
}

// Calls `use(index, sigmoid(gate[index]))` for every element, TILE at a time.
template <typename Use>
static ffi::Error ForEach(In gate, In up, Use use) {
  const int64_t count = gate.element_count();
  if (up.element_count() != gate.element_count()) return ffi::Error::InvalidArgument("gate and up differ in size");
  const float* g = gate.typed_data();
  for (int64_t start = 0; start < count; start += TILE) {
    const int64_t size = std::min<int64_t>(TILE, count - start);
    float sigmoids[TILE];
    for (int64_t i = 0; i < size; ++i) sigmoids[i] = Sigmoid(g[start + i]);
    for (int64_t i = 0; i < size; ++i) use(start + i, sigmoids[i]);
  }
  return ffi::Error::Success();
}

static ffi::Error Forward(In gate, In up, Out out) {
  const float *g = gate.typed_data(), *u = up.typed_data();
  float* y = out->typed_data();
  return ForEach(gate, up, [=](int64_t i, float s) { y[i] = g[i] * s * u[i]; });
}

static ffi::Error Backward(In gate, In up, In cotangent, Out gate_gradient, Out up_gradient) {
  const float *g = gate.typed_data(), *u = up.typed_data(), *dy = cotangent.typed_data();
  float *dg = gate_gradient->typed_data(), *du = up_gradient->typed_data();
  return ForEach(gate, up, [=](int64_t i, float s) {
    dg[i] = dy[i] * u[i] * s * (1 + g[i] * (1 - s));
    du[i] = dy[i] * g[i] * s;
  });
}

#ifdef BACKWARD
XLA_FFI_DEFINE_HANDLER_SYMBOL(swiglu, Backward, ffi::Ffi::Bind().Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<In>());
#else
XLA_FFI_DEFINE_HANDLER_SYMBOL(swiglu, Forward, ffi::Ffi::Bind().Arg<In>().Arg<In>().Ret<In>());
#endif
"""
TILES = [16, 256, 4096]
WIDTH = 64


def kernel(tile: int, *macros: str) -> perfkit.native.Kernel:
    return perfkit.native.compile(SOURCE, "swiglu", options=[f"-DTILE={tile}", "-fno-trapping-math", *macros])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused(tile: int, gate: jax.Array, up: jax.Array) -> jax.Array:
    return kernel(tile)(gate, up, out=gate)


def fused_forward(tile: int, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return fused(tile, gate, up), (gate, up)


def fused_backward(tile: int, inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate, up = inputs
    return kernel(tile, "-DBACKWARD")(gate, up, cotangent, out=(gate, up))


fused.defvjp(fused_forward, fused_backward)


@perfkit.autotune(hyperparams={"tile": TILES})
def swiglu(gate: jax.Array, up: jax.Array, *, tile: int = 256) -> jax.Array:
    return fused(tile, gate, up)


def reference(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.gate = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(swiglu(self.gate(x), self.up(x)))


def make_state() -> tuple[Layer, nnx.Optimizer]:
    model = Layer(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


@perfkit.compile(tune=True)
def train_step(model: Layer, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    """One step of learning to multiply neighbouring inputs."""

    def loss_of(model: Layer) -> jax.Array:
        return jnp.square(model(x) - x * jnp.roll(x, 1, -1)).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def largest_error(tile: int) -> float:
    """Compare the kernel's result and both gradients with plain JAX, on a size that no tile divides."""
    gate, up, cotangent = 3 * np.random.default_rng(0).normal(size=(3, 37, 301)).astype(np.float32)
    results = []
    for function in functools.partial(fused, tile), reference:
        value, pull_back = jax.vjp(function, gate, up)
        results.append(np.stack([value, *pull_back(cotangent)]))
    actual, expected = results
    return float(np.max(np.abs(actual - expected) / (1 + np.abs(expected))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--directory", default="runs/custom_kernel", help="where checkpoints go")
    parser.add_argument("--steps", type=int, default=300, help="how many more steps to train")
    parser.add_argument("--report", type=Path, help="write the losses and the start to this JSON file")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    began = time.perf_counter()
    losses = []
    with perfkit.Checkpointer(args.directory, max_to_keep=2) as checkpointer:
        state, start = checkpointer.restore_or_init(make_state)
        for index in range(start, start + args.steps):
            x = np.random.default_rng(index).normal(size=(512, WIDTH))
            losses.append(float(train_step(*state, x)))
            if index == start:
                status = train_step.history()[0]
                print(f"First step after {time.perf_counter() - began:.1f} s: {status.source}, {status.hyperparams}")
        checkpointer.save(start + args.steps, state, force=True)
    tile = status.hyperparams["swiglu"]["tile"]
    error = largest_error(tile)
    print(f"Steps {start} to {start + args.steps}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
    print(f"The kernel and its gradients are within {error:.1e} of JAX's.")
    if args.report:
        report = {"source": status.source, "traced": status.traced, "tile": tile, "losses": losses, "error": error}
        args.report.write_text(json.dumps(report))


if __name__ == "__main__":
    try:
        main()
    except (perfkit.PerfkitError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
