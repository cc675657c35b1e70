"""Donation, a memory budget against the allocator's peak, and offloading to the host."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import gpt
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import perfkit
from parts import measuring
from parts.row import Row, Skip

RUNTIME_ALLOWANCE = 1.05  # The compiler's figure leaves out the allocator's rounding, and the program's constants.


def linear_state(width: int) -> tuple[nnx.Linear, nnx.Optimizer]:
    model = nnx.Linear(width, width, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.01 / width), wrt=nnx.Param)


def linear_step(model: nnx.Linear, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    return gpt.update(model, optimizer, lambda model: jnp.square(model(batch)).mean())


def buffers(state: Any) -> dict[int, int]:
    """Sizes by address. A reference to an array would keep perfkit from donating it."""
    return {array.unsafe_buffer_pointer(): array.nbytes for array in jax.tree.leaves(jax.block_until_ready(state))}


def donation(row: Row) -> None:
    width = row.sized(cpu=64, accelerator=4096)
    batch = measuring.normal(0, (32, width), "float32")
    model, optimizer = linear_state(width)
    step = perfkit.compile(linear_step)
    losses = [float(step(model, optimizer, batch))]

    before = buffers((model, optimizer))
    losses.append(float(step(model, optimizer, batch)))
    after = buffers((model, optimizer))
    reused = sum(size for address, size in after.items() if address in before)
    row.report(state_bytes=sum(after.values()), reused_bytes=reused, step_bytes=step.status().memory_bytes)
    row.check_at_least("share_updated_in_place", reused / sum(after.values()), 0.99)

    kept = model.kernel[...]
    values = np.array(kept + 0)  # Reading `kept` itself would leave a copy of it on the host.
    losses.append(float(step(model, optimizer, batch)))
    row.check_equal("kept_array_survives", np.array_equal(kept, values), True)

    plain = measuring.PlainStep(linear_step, linear_state(width), batch)
    expected = [float(plain()) for _ in losses]
    row.check_at_most("loss_error", measuring.error(losses, expected), measuring.float32_tolerance(row))
    row.check_at_most("progress_error", measuring.error(np.diff(losses), np.diff(expected)), 0.1)


def gpt_case(row: Row) -> tuple[Callable[[], Any], jax.Array]:
    """A GPT whose memory is mostly activations. Under SGD at a rate of 1, a weight's update is its gradient."""
    layers, width, context, rows = row.sized(cpu=(2, 32, 128, 2), accelerator=(4, 256, 512, 16))

    def make_state() -> tuple[gpt.GPT, nnx.Optimizer]:
        model = gpt.GPT(layers, width, context, 256, jax.nn.dot_product_attention)
        return model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)

    return make_state, jax.device_put(np.random.default_rng(0).integers(256, size=(rows, context + 1), dtype=np.int32))


def compare_with_plain(row: Row, step: Callable[[], jax.Array], state: Any, plain: measuring.PlainStep) -> None:
    """Checks one step from equal states, and then times both."""
    initial = [np.array(array) for array in jax.tree.leaves(nnx.state(state))]

    def updates(variables: nnx.State) -> list[np.ndarray]:
        return [np.array(new) - old for new, old in zip(jax.tree.leaves(variables), initial, strict=True)]

    tolerance = measuring.float32_tolerance(row)
    expected = float(plain())
    row.report(plain_loss=expected)
    row.check_at_most("loss_error", measuring.error(step(), expected), tolerance)
    update_error = measuring.error(updates(nnx.state(state)), updates(plain.variables()))
    row.check_at_most("update_error", update_error, tolerance)
    row.report(step_ms=measuring.milliseconds(row, step), plain_ms=measuring.milliseconds(row, plain))


def budget_search(row: Row) -> None:
    make_state, batch = gpt_case(row)
    state = make_state()
    plain = measuring.PlainStep(gpt.stock_step, make_state(), batch)
    most = measuring.memory_bytes(plain.compiled)
    least = perfkit.compile(gpt.stock_step, remat="full").precompile(*state, batch).memory_bytes
    row.report(plain_bytes=most, full_remat_bytes=least)
    row.check_at_most("full_remat_share", least / most, 0.95)

    budget = (least + most) // 2
    step = perfkit.compile(gpt.stock_step, memory_budget=budget)
    began = time.perf_counter()
    status = step.precompile(*state, batch)
    row.report(budget_bytes=budget, step_bytes=status.memory_bytes, plan=Counter(status.remat.values()))
    row.report(search_seconds=time.perf_counter() - began)
    row.check_at_most("step_bytes", status.memory_bytes, budget)
    compare_with_plain(row, lambda: step(*state, batch), state, plain)


def budget_peak(row: Row) -> None:
    """The peak cannot be reset, and compiling for a GPU runs trials on it. So this process only loads the step."""
    budget = row.figure_of("budget.search", "budget_bytes")
    make_state, batch = gpt_case(row)
    state = make_state()
    step = perfkit.compile(gpt.stock_step, memory_budget=budget)
    loss = float(step(*state, batch))
    jax.block_until_ready(step(*state, batch))
    status = step.status()
    peak = measuring.peak_bytes()
    row.report(budget_bytes=budget, step_bytes=status.memory_bytes, peak_bytes=peak)
    print("The allocator's counters:", jax.local_devices()[0].memory_stats())
    row.check_equal("source", status.source, "disk")
    expected = row.figure_of("budget.search", "plain_loss")
    row.check_at_most("loss_error", measuring.error(loss, expected), measuring.float32_tolerance(row))
    if peak is None:
        raise Skip("this device's allocator keeps no peak. The step was loaded and checked")
    row.check_at_most("peak_over_budget", peak / budget, RUNTIME_ALLOWANCE)
    row.check_at_least("peak_over_figure", peak / status.memory_bytes, 0.5)  # Or the counter misses the temporaries.


def offload(row: Row) -> None:
    kinds = [memory.kind for memory in jax.local_devices()[0].addressable_memories()]
    if not row.is_cpu and "pinned_host" not in kinds:
        raise Skip(f"this device has no pinned_host memory, only {', '.join(kinds)}")
    make_state, batch = gpt_case(row)
    state = make_state()
    step = perfkit.compile(gpt.stock_step, remat=row.sized(cpu="dots_no_batch", accelerator="offload"))
    plain = measuring.PlainStep(gpt.stock_step, make_state(), batch)
    compare_with_plain(row, lambda: step(*state, batch), state, plain)

    on_device = step.status().memory_bytes
    on_host = step.lower(*state, batch).compile().memory_analysis().host_temp_size_in_bytes
    most = measuring.memory_bytes(plain.compiled)
    row.report(plain_bytes=most, step_bytes=on_device, host_bytes=on_host)
    row.check_at_most("share_left_on_device", on_device / most, 0.99)
    if row.is_cpu:
        raise Skip("a CPU has no other memory. 'dots_no_batch', which keeps the same values, was checked in its place")
    row.check_at_least("host_bytes", on_host, 1)
