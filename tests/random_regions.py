"""Seeded variants of attention and of losses, as people might write them. Many are near misses of the usual ones.

Each is a function of a dictionary of float arrays and one of other data, which returns a loss and auxiliary values.
"""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Case(NamedTuple):
    function: object
    floats: dict
    data: dict
    choices: dict  # For a failure's message.


class Chooser:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.choices = {}

    def pick(self, name, *options):
        self.choices[name] = self.random.choice(options)
        return self.choices[name]

    def mostly(self, name, usual, *others):
        """One of `usual`, or now and then one of `others`, so that most cases are one step from a usual form."""
        return self.pick(name, *(others if self.random.random() < 0.12 else usual))

    def normal(self, *shape):
        return self.arrays.normal(size=shape).astype(np.float32)


@jax.custom_jvp
def doubled_slope(x):
    return jnp.tanh(x)


doubled_slope.defjvp(lambda primals, tangents: (doubled_slope(*primals), 2 * tangents[0]))


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1e-3, 1e-3),))


@jax.custom_jvp
def straight_through_softmax(x):
    shifted = jnp.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


straight_through_softmax.defjvp(lambda primals, tangents: (straight_through_softmax(*primals), 0.1 * tangents[0]))


def by_hand(scores, peak=lambda x: x, total=lambda x: x, peak_axis=-1, total_axis=-1):
    exponentials = jnp.exp(scores - peak(scores.max(peak_axis, keepdims=True)))
    return exponentials / total(exponentials.sum(total_axis, keepdims=True))


WEIGHTINGS = {
    "softmax": jax.nn.softmax,
    "by hand": by_hand,
    "stopped peak": lambda scores: by_hand(scores, peak=jax.lax.stop_gradient),
    "stopped total": lambda scores: by_hand(scores, total=jax.lax.stop_gradient),
    "off by one": lambda scores: by_hand(scores, total=lambda total: total + 1),
    "over queries": lambda scores: jax.nn.softmax(jnp.maximum(scores, -50), -2),
    "total over queries": lambda scores: by_hand(jnp.maximum(scores, -9), total_axis=-2),
    "peak over queries": lambda scores: by_hand(jnp.maximum(scores, -9), peak_axis=-2),
    "log": lambda scores: jnp.exp(jax.nn.log_softmax(scores)),
    "sigmoid": jax.nn.sigmoid,
    "relu": lambda scores: jax.nn.relu(scores) ** 2,
    "own rule": straight_through_softmax,
    "stopped": lambda scores: jax.lax.stop_gradient(jax.nn.softmax(scores)),
    "squared": lambda scores: jax.nn.softmax(scores) ** 2,
    "flipped": lambda scores: jax.nn.softmax(scores)[..., ::-1],
}

MASKS = {  # Of the queries' positions as a column and the keys' as a row.
    "causal": lambda t, s: t >= s,
    "strict": lambda t, s: t > s,
    "shifted": lambda t, s: t + 3 >= s,
    "reversed": lambda t, s: t <= s,
    "window": lambda t, s: (t >= s) & (t - s < 7),
    "both ways": lambda t, s: abs(t - s) <= 5,
    "prefix": lambda t, s: (t >= s) | (s < 6),
    "blocks": lambda t, s: t // 8 == s // 8,
    "strided": lambda t, s: (t >= s) & ((t - s) % 2 == 0),
    "one hole": lambda t, s: (t >= s) & ~((t == 9) & (s == 4)),
    "keys": lambda t, s: s % 3 != 1,
}


def attention(chooser):
    pick = chooser.pick
    mostly = chooser.mostly
    batch = pick("batch", 1, 2, 3)
    heads = pick("key heads", 1, 2)
    group = pick("group", 1, 1, 2)
    queries = pick("queries", 32, 37, 48)
    keys = pick("keys", queries, queries, queries, 24, 41)
    layout = pick("layout", "einsum", "matmul", "keys first", "vmap")
    scale = mostly("scale", ["none", "divide", "sqrt"], "negative", "learned", "late")
    cap = mostly("cap", [None, None, "before", "uneven"], "after")
    mask = pick("mask", None, "causal", "causal", *MASKS)
    numpy = pick("mask by", jnp, jnp, np)
    fill = mostly("fill", [-np.inf, -1e30, -1e9, float(np.finfo(np.float32).min)], -3.0, 0.0)
    form = pick("form", "where", "where", "inverted", "added")
    padding = mostly("padding", [None, None, "joined", "segments"], "apart")
    bias = mostly("bias", [None], "learned", "slopes")
    weighting = pick("weighting", *["softmax"] * 24, *["by hand"] * 6, *WEIGHTINGS)
    after = mostly("after", [None], "dropout", "entropy", "maximum")
    floats = {
        "q": chooser.normal(batch, queries, heads, group, 4),
        "k": chooser.normal(batch, keys, heads, 4),
        "v": chooser.normal(batch, keys, heads, pick("value width", 4, 4, 2, 6)),
        "bias": chooser.normal(heads, group, queries, keys),
        "scale": np.float32(0.7),
    }
    data = {"real": chooser.arrays.random((batch, keys)) > 0.3, "ids": chooser.arrays.integers(3, size=(batch, 64))}
    if fill == -np.inf or form == "added":  # Every query needs a key, or the original is NaN or is mere rounding.
        data["real"][:] = True
        data["ids"][:] = 0
        if mask and not MASKS[mask](np.arange(queries)[:, None], np.arange(keys)).any(-1).all():
            mask = None
    if cap == "after" or scale == "late":
        fill = max(fill, -1e30)

    def hide(scores, allowed):
        if form == "inverted":
            return jnp.where(~allowed, fill, scores)
        if form == "added":
            return scores + jnp.where(allowed, 0.0, max(fill, -1e30))
        return jnp.where(allowed, scores, fill)

    def function(floats, data):
        q, k, v = floats["q"], floats["k"], floats["v"]
        if layout == "matmul":
            scores = q.transpose(0, 2, 3, 1, 4) @ k.transpose(0, 2, 3, 1)[:, :, None]
        elif layout == "keys first":
            scores = jnp.einsum("bskd,btkgd->bkgts", k, q)
        elif layout == "vmap":
            scores = jax.vmap(jax.vmap(lambda q, k: jnp.einsum("tgd,sd->gts", q, k), 1))(q, k)
        else:
            scores = jnp.einsum("btkgd,bskd->bkgts", q, k)
        scores = {
            "divide": lambda: scores / 2,
            "sqrt": lambda: scores / jnp.sqrt(3),
            "negative": lambda: scores * -0.5,
            "learned": lambda: scores * floats["scale"],
        }.get(scale, lambda: scores)()
        if cap == "before":
            scores = 3 * jnp.tanh(scores / 3)
        if cap == "uneven":
            scores = 0.5 * jnp.tanh(scores) * 5
        t, s = numpy.arange(queries)[:, None], numpy.arange(keys)[None]
        if bias == "learned":
            scores += floats["bias"]
        if bias == "slopes":
            scores -= 0.1 * abs(t - s)
        allowed = MASKS[mask](t, s) if mask else None
        real = data["real"][:, None, None, None]
        if padding == "segments":
            real = (data["ids"][:, :queries, None] == data["ids"][:, None, :keys])[:, None, None]
        if padding == "apart":
            scores = jnp.where(real, scores, -1e20)
        elif padding:
            allowed = real if allowed is None else allowed & real
        if allowed is not None:
            scores = hide(scores, allowed)
        if cap == "after":
            scores = 3 * jnp.tanh(scores / 3)
        if scale == "late":
            scores = scores / 2
        weights = WEIGHTINGS[weighting](scores)
        if after == "dropout":
            weights = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, weights.shape), weights / 0.8, 0)
        output = jnp.einsum("bkgts,bskd->btkgd", weights, v)
        loss = jnp.sin(output).sum()
        if after == "entropy":
            loss += jnp.square(weights).sum(-1).mean()
        return loss, (output, weights.max() if after == "maximum" else None)

    return function, floats, data


def picked_by_rows(values, labels):
    flat = values.reshape(-1, values.shape[-1])
    return flat[jnp.arange(len(flat)), labels.ravel()].reshape(labels.shape)


def picked_from_the_last_row(values, labels):
    flat = values.reshape(-1, values.shape[-1])
    return flat[jnp.arange(len(flat))[::-1], labels.ravel()].reshape(labels.shape)


def picked_by_grid(values, labels):
    return values[jnp.arange(labels.shape[0])[:, None], jnp.arange(labels.shape[1]), labels]


def focal(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jax.lax.stop_gradient(1 - jnp.exp(-losses)) ** 2 * losses


def one_hot(logits, labels):
    return jax.nn.one_hot(labels, logits.shape[-1])


def flattened(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.reshape(labels.size, -1), labels.ravel())
    return losses.reshape(labels.shape)


LOSSES = {  # For each position.
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "flattened": flattened,
    "taken": lambda logits, labels: -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0],
    "indexed": lambda logits, labels: -picked_by_rows(jax.nn.log_softmax(logits), labels),
    "grid": lambda logits, labels: -picked_by_grid(jax.nn.log_softmax(logits), labels),
    "other rows": lambda logits, labels: -picked_from_the_last_row(jax.nn.log_softmax(logits), labels),
    "smoothed": lambda logits, y: optax.softmax_cross_entropy(logits, optax.smooth_labels(one_hot(logits, y), 0.1)),
    "over time": lambda logits, labels: -(jax.nn.log_softmax(logits, 1) * one_hot(logits, labels)).sum(-1),
    "focal": focal,
    "binary": lambda logits, labels: optax.sigmoid_binary_cross_entropy(logits, one_hot(logits, labels)).mean(-1),
    "hinge": lambda logits, labels: jax.nn.relu(logits * (1 - 2 * one_hot(logits, labels))).mean(-1),
    "squared": lambda logits, labels: jnp.square(logits - one_hot(logits, labels)).mean(-1),
    "top": lambda logits, labels: jax.nn.logsumexp(jax.lax.top_k(logits, 3)[0], -1) - picked_by_rows(logits, labels),
    "sorted": lambda logits, labels: jnp.sort(logits)[..., -2] * labels,
}

CHANGES = {
    "cap": lambda logits: 4 * jnp.tanh(logits / 4),
    "own jvp": doubled_slope,
    "own vjp": clipped_gradient,
    "half stopped": lambda logits: logits + jax.lax.stop_gradient(logits),
    "centred": lambda logits: logits - logits.mean((0, 1)),
    "normalised": lambda logits: logits / (1 + logits.std(-1, keepdims=True)),
    "cumulative": lambda logits: jnp.cumsum(logits, 1) / 8,
    "rolled": lambda logits: jnp.roll(logits, 1, 1),
    "first set": lambda logits: logits.at[..., 0].set(-9.0),
    "first row set": lambda logits: logits.at[:, 0].set(0.5),
    "padded": lambda logits: jnp.pad(logits, [(0, 0), (0, 0), (0, 3)], constant_values=-20.0),
    "by position": lambda logits: logits * (1 + jax.lax.broadcasted_iota(jnp.float32, logits.shape, 1) / 50),
    "complex": lambda logits: (jnp.exp(1j * logits) * (2 + 1j)).real,
    "noise": lambda logits: logits + jax.random.normal(jax.random.key(1), logits.shape),
}


def loss(chooser):
    pick = chooser.pick
    batch = pick("batch", 1, 2, 5, 8)
    length = pick("length", 16, 19, 32)
    vocab = pick("vocab", 32, 45)
    head = pick("head", "matmul", "transposed", "einsum", "vmap", "flat", "low rank")
    has_bias = pick("bias", True, False)
    change = pick("change", *[None] * 10, *CHANGES)
    shift = pick("shift", None, None, None, "last", "first", "twice", "stride")
    name = pick("loss", "optax", "optax", *LOSSES)
    distils = pick("distils", False, False, False, False, True)
    penalty = pick("penalty", None, None, "by row", "apart", "nonlinear", "maximum")
    reduction = pick("reduction", "mean", "sum", "masked", "by sequence", "worst", "root", "learned", "selected")
    aux = pick("aux", None, "accuracy", "rows", "parts", "range")
    floats = {
        "hidden": chooser.normal(batch, length, 4),
        # A zero weight puts every logit on the kinks of relu and softplus.
        "weight": chooser.normal(4, vocab) * pick("size", 1, 1, 1, 0 if name in ("binary", "hinge") else 1),
        "table": chooser.normal(vocab, 4),
        "bias": chooser.normal(vocab),
        "down": chooser.normal(4, 2),
        "up": chooser.normal(2, vocab),
        "shares": chooser.normal(batch, length),
    }
    data = {"labels": chooser.arrays.integers(vocab, size=(batch, length), dtype=np.int32)}

    def function(floats, data):
        hidden, weight, table = floats["hidden"], floats["weight"], floats["table"]
        logits = {
            "matmul": lambda: hidden @ weight,
            "transposed": lambda: hidden @ table.T,
            "einsum": lambda: jnp.einsum("btd,vd->btv", hidden, table),
            "vmap": lambda: jax.vmap(jax.vmap(lambda row: table @ row))(hidden),
            "flat": lambda: (hidden.reshape(-1, 4) @ weight).reshape(batch, length, vocab),
            "low rank": lambda: hidden @ weight + (hidden @ floats["down"]) @ floats["up"],
        }[head]()
        if has_bias:
            logits += floats["bias"]
        if change:
            logits = CHANGES[change](logits)
        whole = logits
        kept = {None: slice(None), "first": slice(1, None), "stride": slice(None, None, 2)}.get(shift, slice(-1))
        logits, labels, shares = logits[:, kept], data["labels"][:, kept], floats["shares"][:, kept]
        if shift == "twice":
            logits = logits + 0.5 * whole[:, 1:]
        losses = LOSSES[name](logits, labels)
        if distils:
            teacher = jax.nn.softmax(jax.lax.stop_gradient(jnp.cos(hidden[:, kept]) @ table.T))
            losses -= (teacher * jax.nn.log_softmax(logits[..., :vocab])).sum(-1)
        if penalty == "by row":
            losses += 0.01 * jax.nn.logsumexp(logits, -1) ** 2
        real = labels > 5
        total = {
            "mean": lambda: losses.mean(),
            "sum": lambda: losses.sum(),
            "masked": lambda: (losses * real).sum() / jnp.maximum(real.sum(), 1),
            "by sequence": lambda: (jnp.where(real, losses, 0).sum(1) / (1 + real.sum(1))).mean(),
            "worst": lambda: losses.mean(1).max(),
            "root": lambda: jnp.sqrt(1 + jnp.square(losses).mean()),
            "learned": lambda: (losses * shares).sum() / jnp.square(shares).sum(),
            "selected": lambda: losses.mean(where=real),
        }[reduction]()
        first = total
        if penalty == "apart":
            total += 0.01 * jnp.square(jax.nn.logsumexp(whole, -1)).mean()
        if penalty == "nonlinear":
            total *= 1 + jnp.square(logits).mean()
        if penalty == "maximum":
            total += logits.max()
        return total, {
            None: lambda: None,
            "accuracy": lambda: (logits.argmax(-1) == labels).mean(),
            # Rounding can break a near tie either way, so the chosen logit is compared, and not its index.
            "rows": lambda: (losses, jnp.take_along_axis(logits, logits.argmax(-1, keepdims=True), -1)),
            "parts": lambda: first,
            "range": lambda: (logits.min(), jnp.isfinite(logits).all()),
        }[aux]()

    return function, floats, data


def case(seed):
    chooser = Chooser(seed)
    function, floats, data = (attention if seed % 2 else loss)(chooser)
    surrounding = chooser.pick("within", *[None] * 6, "jit", "checkpoint", "scan", "cond")

    def surrounded(floats, data):
        if surrounding == "scan":
            total, aux = jax.lax.scan(lambda total, _: _added(total, *function(floats, data)), 0.0, length=2)
            return total, aux
        if surrounding == "cond":
            return jax.lax.cond(
                True, function, lambda *args: jax.tree.map(jnp.zeros_like, function(*args)), floats, data
            )
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}.get(surrounding, lambda f: f)(function)(floats, data)

    return Case(surrounded, floats, data, chooser.choices)


def _added(total, loss, aux):
    return 0.5 * total + loss, aux
