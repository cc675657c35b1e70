"""Random towers of layers in plain JAX, from a seed. Some layers differ from their neighbours in one thing only."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH = 4
ROWS = 6


@dataclasses.dataclass
class Flow:
    """What the pieces of a layer can read and write."""

    x: jax.Array
    given: dict  # Arrays that all layers can reach.
    history: list  # Each earlier layer's result.
    penalties: list
    reported: list
    first: jax.Array | None = None
    count: jax.Array | int = 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def scale_gradient(x, factor):
    return x


scale_gradient.defvjp(lambda x, factor: (x, None), lambda factor, _, cotangent: (factor * cotangent,))


def with_slope(x, slope):
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda primals, tangents: (jnp.tanh(primals[0]), slope * tangents[0]))
    return function(x)


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0)


def running_statistics(flow, own, depth, odd):
    mean = flow.x.mean(0)
    flow.reported.append(0.9 * own["statistic"] + 0.1 * mean)
    return flow.x - mean


def early_output(flow, own, depth, odd):
    (flow.reported if odd else flow.penalties).append(jnp.square(flow.x).mean())
    return flow.x


def early_exit(flow, own, depth, odd):
    (flow.reported if odd else flow.penalties).append(jnp.linalg.norm(flow.x @ own["weight"]))
    return flow.x


def first_layers_value(flow, own, depth, odd):
    if flow.first is None:
        flow.first = flow.x
    return flow.x + 0.5 * flow.first


def counted_key(flow, own, depth, odd):
    flow.count = flow.count + jnp.uint32(1)
    return dropout(jax.random.fold_in(flow.given["key"], flow.count), flow.x)


def coupling(flow, own, depth, odd):
    start = 2 * (depth % 2)
    return flow.x + jnp.tile(jnp.sin(flow.x[:, start : start + 2]), (1, 2))


def inner_loop(flow, own, depth, odd):
    return lax.scan(lambda x, _: (jnp.tanh(x @ own["weight"]) * (1.0 + odd), None), flow.x, length=2)[0]


def branch(flow, own, depth, odd):
    # Not zero: centred values add up to that, and rounding would choose the branch.
    return lax.cond(flow.x.sum() > 0.01, lambda x: x @ own["weight"], jnp.cos if odd else jnp.sin, flow.x)


# Each takes the flow, the layer's own arrays, its number, and whether it is the one that differs.
PIECES = {
    "activation": lambda flow, own, depth, odd: (jax.nn.gelu if odd else jax.nn.relu)(flow.x),
    "softmax": lambda flow, own, depth, odd: jax.nn.softmax(flow.x, axis=int(odd)),
    "power": lambda flow, own, depth, odd: jnp.tanh(flow.x) ** (2 + odd),
    "number": lambda flow, own, depth, odd: flow.x / (1.0 + 0.1 * depth),
    "signed zero": lambda flow, own, depth, odd: flow.x * jnp.copysign(1.0, -0.0 if odd else 0.0),
    "table": lambda flow, own, depth, odd: flow.x * np.linspace(0.5, 1 + 0.1 * depth, WIDTH, dtype=np.float32),
    "window": lambda flow, own, depth, odd: jnp.where(jnp.tri(ROWS, WIDTH, depth % 3, dtype=bool), flow.x, 0.1),
    "shared mask": lambda flow, own, depth, odd: jnp.where(flow.given["mask"], flow.x, -flow.x),
    "shared weight": lambda flow, own, depth, odd: flow.x @ (own["weight"] if odd else flow.given["shared"]),
    "stacked weight": lambda flow, own, depth, odd: flow.x @ flow.given["stacked"][0 if odd else depth],
    "frozen weight": lambda flow, own, depth, odd: flow.x @ (flow.given["frozen"] if odd else own["weight"]),
    "indexed key": lambda flow, own, depth, odd: dropout(flow.given["keys"][depth], flow.x),
    "folded key": lambda flow, own, depth, odd: dropout(jax.random.fold_in(flow.given["key"], depth), flow.x),
    "counted key": counted_key,
    "statistics": running_statistics,
    "early output": early_output,
    "early exit": early_exit,
    "skip": lambda flow, own, depth, odd: flow.x + 0.5 * flow.history[-2 - odd],
    "mirror": lambda flow, own, depth, odd: flow.x + 0.5 * flow.history[len(flow.history) // 2],
    "input": lambda flow, own, depth, odd: flow.x + flow.history[0],
    "first layer's value": first_layers_value,
    "coupling": coupling,
    "backward rule": lambda flow, own, depth, odd: scale_gradient(flow.x, 0.5 + odd),
    "forward rule": lambda flow, own, depth, odd: with_slope(flow.x, 0.5 + odd),
    "stopped": lambda flow, own, depth, odd: flow.x - 0.5 * lax.stop_gradient(flow.x).max(),
    "checkpoint": lambda flow, own, depth, odd: jax.checkpoint(lambda x: jnp.sin(x + depth) @ own["weight"])(flow.x),
    "inner loop": inner_loop,
    "branch": branch,
}
SURROUNDINGS = ("nothing", "nothing", "vmap", "scan", "checkpoint", "jit", "cond")
DERIVATIVES = ("reverse", "reverse", "reverse", "none", "second", "forward")


@dataclasses.dataclass
class Tower:
    layers: list  # For each, the names of its pieces, and which of them differs from its neighbours' if any.
    surroundings: str
    derivative: str

    @classmethod
    def from_seed(cls, seed):
        draw = random.Random(seed)
        layers = []
        for _ in range(draw.choice([1, 1, 2])):
            kinds = [draw.sample(list(PIECES), draw.randint(1, 4)) for _ in range(draw.choice([1, 1, 2]))]
            for pieces in kinds * draw.randint(3, 6):
                layers.append((pieces, draw.choice(pieces) if draw.random() < 0.12 else None))
        surroundings = draw.choice(SURROUNDINGS)
        derivative = draw.choice(DERIVATIVES)
        if derivative == "forward" and any("backward rule" in pieces for pieces, _ in layers):
            derivative = "reverse"  # JAX has no forward mode for it.
        return cls(layers, surroundings, derivative)

    def arguments(self):
        generator = np.random.default_rng(0)

        def normal(*shape):
            return 0.5 * generator.standard_normal(shape, np.float32)

        depth = len(self.layers)
        weights = {
            "layers": [{"weight": normal(WIDTH, WIDTH), "bias": normal(WIDTH)} for _ in range(depth)],
            "shared": normal(WIDTH, WIDTH),
            "stacked": normal(depth, WIDTH, WIDTH),
        }
        fixed = {"statistics": [normal(WIDTH) for _ in range(depth)], "frozen": normal(WIDTH, WIDTH)}
        return weights, {**fixed, "key": jax.random.key(0)}, normal(2, ROWS, WIDTH)

    def run(self, weights, fixed, x):
        keys = jax.random.split(fixed["key"], len(self.layers))
        given = {**weights, **fixed, "keys": keys, "mask": jnp.tri(ROWS, WIDTH, dtype=bool)}
        flow = Flow(x, given, history=[x, -x, 2 * x], penalties=[], reported=[])
        for depth, (pieces, odd) in enumerate(self.layers):
            own = {**weights["layers"][depth], "statistic": fixed["statistics"][depth]}
            flow.x = flow.x @ own["weight"] + own["bias"]
            for name in pieces:
                flow.x = PIECES[name](flow, own, depth, name == odd)
            flow.x = 0.7 * flow.history[-1] + jnp.tanh(flow.x)
            flow.history.append(flow.x)
        return jnp.square(flow.x).mean() + sum(flow.penalties), (flow.reported, flow.count)

    def loss(self, weights, fixed, xs):
        run = functools.partial(self.run, weights, fixed)
        if self.surroundings in ("vmap", "scan"):
            losses, state = jax.vmap(run)(xs) if self.surroundings == "vmap" else lax.map(run, xs)
            return losses.sum(), state
        if self.surroundings == "cond":
            return lax.cond(xs.sum() < 1e6, lambda: run(xs[0]), lambda: run(xs[1]))
        wrap = {"nothing": lambda function: function, "checkpoint": jax.checkpoint, "jit": jax.jit}[self.surroundings]
        return wrap(run)(xs[0])

    def step(self, weights, fixed, xs):
        if self.derivative == "none":
            return self.loss(weights, fixed, xs)
        if self.derivative == "reverse":
            return jax.value_and_grad(self.loss, has_aux=True)(weights, fixed, xs)
        if self.derivative == "forward":
            return jax.linearize(lambda weights: self.loss(weights, fixed, xs)[0], weights)[1](weights)

        def penalty(weights):
            slope, state = jax.grad(self.loss, argnums=2, has_aux=True)(weights, fixed, xs)
            return jnp.square(slope).sum(), state

        return jax.value_and_grad(penalty, has_aux=True)(weights)
