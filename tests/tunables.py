"""Tunable functions whose candidates differ in speed so much that no test depends on a close race."""

import jax
import jax.numpy as jnp

import perfkit
from counting import counted


def delayed(x, turns=30_000):
    return x + 1e-30 * jax.lax.fori_loop(0, turns, lambda _, y: jnp.cos(y), jax.lax.stop_gradient(x))


@jax.custom_jvp
def tanh_with_a_wrong_gradient(x):
    return jnp.tanh(x)


tanh_with_a_wrong_gradient.defjvps(lambda tangent, _, x: tangent)


def activate(x, method="slow"):
    print(f"[{method}]")
    if method == "broken":
        raise NotImplementedError("no such kernel")
    if method in ("slow", "slower"):
        return jnp.tanh(delayed(x, 30_000 if method == "slow" else 40_000))
    return {"fast": jnp.tanh, "wrong": jnp.sin, "wrong gradient": tanh_with_a_wrong_gradient}[method](x)


def activation(methods=("slow", "broken", "wrong", "fast"), **options):
    return perfkit.autotune(activate, hyperparams={"method": methods}, **options)


def traced_methods(action):
    with counted() as counts:
        action()
    return {line.strip("[]") for line in counts["output"].splitlines()}
