"""generated.py SEED COUNT FOLDER base|changed: run random programs under perfkit and under jax.jit.

A program is a chain of stages, each of which gets a number by some road. `changed` alters one thing in each.
"""

import contextlib
import importlib
import json
import os
import random
import sys
from pathlib import Path

import jax
import numpy as np

import perfkit
from perfkit._compat import tracing

# Each road gives definitions and an expression for the number {v}. {n} makes its names unique. {b} is the number
# before any change, {c} says whether it has changed, and nothing reads {u}.
ROADS = [
    ("", "{v}"),
    ("G{n} = {v}", "G{n}"),
    ("def make{n}(k):\n    return lambda: k\nf{n} = make{n}({v})", "f{n}()"),
    ("def f{n}(k={v}):\n    return k", "f{n}()"),
    ("f{n} = functools.partial(operator.add, {v})", "f{n}(0)"),
    ("D{n} = dict(a=[0, {v}], unread={u})", "D{n}['a'][1]"),
    ("D{n} = dict(a={v}, b=0)", "sum(D{n}.values())"),
    ("A{n} = argparse.Namespace(k={v}, unread={u})", "A{n}.k"),
    ("A{n} = argparse.Namespace(k={v}, unread={u})\ndef f{n}(a):\n    return a.k", "f{n}(A{n})"),
    ("A{n} = argparse.Namespace(k1={v})", "getattr(A{n}, 'k%d' % x.ndim)"),
    ("@dataclasses.dataclass\nclass C{n}:\n    k: float\nc{n} = C{n}({v})", "dataclasses.asdict(c{n})['k']"),
    (
        "class B{n}:\n    k = {v}\nclass C{n}(B{n}):\n    def get(self):\n        return self.k\nc{n} = C{n}()",
        "c{n}.get()",
    ),
    ("class C{n}:\n    @property\n    def k(self):\n        return {v}", "C{n}().k"),
    ("E{n} = enum.Enum('E{n}', dict(K={v}))", "E{n}.K.value"),
    ("T{n} = np.arange(400.0, dtype=np.float32)\nT{n}[77] = {v}", "(T{n} + 0 * x[0])[77]"),
    ("T{n} = jax.device_put(np.float32({v}))", "T{n}"),
    ("G{n} = {v}\nf{n} = jax.jit(lambda: G{n})\nf{n}.trace()", "f{n}()"),
    ("G{n} = {v}\nf{n} = functools.lru_cache(4)(lambda: G{n})\nf{n}()\ndel G{n}", "f{n}()"),
    (
        "f{n} = jax.custom_vjp(lambda y: y)\nf{n}.defvjp(lambda y: (y, 0), lambda _, g: (g * {v},))",
        "jax.grad(f{n})(1.0)",
    ),
    ("s{n} = optax.linear_schedule({v}, 0.0, 10)", "s{n}(0)"),
    ("M{n} = types.ModuleType('M{n}')\nM{n}.k = {v}", "M{n}.k"),
    ("def f{n}():\n    return f{n}.k\nf{n}.k = {v}", "f{n}()"),
    (
        "A{n} = argparse.Namespace(k={b})\nB{n} = argparse.Namespace(k={v})\ndef g{n}():\n    return A{n}.k\n"
        "def f{n}():\n    global A{n}\n    old, A{n} = A{n}, B{n}\n    k = g{n}()\n    A{n} = old\n    return k",
        "f{n}()",
    ),
    (
        "def make{n}(a, b):\n    def get():\n        return a.k\n    def swap():\n        nonlocal a\n"
        "        old, a = a, b\n        k = get()\n        a = old\n        return k\n    return swap\n"
        "f{n} = make{n}(argparse.Namespace(k={b}), argparse.Namespace(k={v}))",
        "f{n}()",
    ),
    (
        "L{n} = [argparse.Namespace(k={b})]\nB{n} = argparse.Namespace(k={v})\ndef g{n}():\n    return L{n}[-1].k\n"
        "@contextlib.contextmanager\ndef push{n}():\n    L{n}.append(B{n})\n    yield\n    L{n}.pop()\n"
        "def f{n}():\n    with push{n}():\n        return g{n}()",
        "f{n}()",
    ),
    (
        "A{n} = argparse.Namespace(**dict(sorted(dict(a={b}, b=9.0).items(), reverse={c})))",
        "list(vars(A{n}).values())[0]",
    ),
    (
        "class C{n}:\n    k = 0\nc{n} = C{n}()\nclass C{n}:\n    k = {v}\ndef f{n}():\n    return C{n}.k",
        "c{n}.k + f{n}()",
    ),
    (
        "N{n} = dict(__name__='flax')\nexec('def f(): return {v}', N{n})\nf{n} = N{n}['f']",
        "f{n}()",
    ),
    (
        "@typing.runtime_checkable\nclass P{n}(typing.Protocol):\n    extra: int\n"
        "A{n} = argparse.Namespace(**dict(extra=1) if {c} else dict())",
        "{b} + isinstance(A{n}, P{n})",
    ),
    (
        "patch(eqx.nn.Identity, '__call__', functools.partialmethod(lambda self, y, k: y * k, k={v}) if {c} else None)",
        "{b} * eqx.nn.Identity()(1.0)",
    ),
    (
        "patch(jax.nn, 'log_sigmoid', jax.nn.softplus if {c} else None)",
        "optax.losses.sigmoid_binary_cross_entropy(jnp.float32({b}), 0.0)",
    ),
    ("patch(jax.nn.leaky_relu.__wrapped__, '__defaults__', (-{v},))", "jax.nn.leaky_relu(-1.0)"),
    (
        "patch(ad.primitive_jvps, jax.lax.tan_p, ad.primitive_jvps[jax.lax.exp_p] if {c} else None)",
        "jax.grad(jnp.tan)({b})",
    ),
    ("O{n} = OmegaConf.create(dict(a=dict(k={v}), b='${{a.k}}', unread={u}))", "O{n}.b"),
    ("O{n} = OmegaConf.create(dict(a=dict(k={v}), unread={u}))\ndef f{n}(o):\n    return o['a'].k", "f{n}(O{n})"),
    (
        "class C{n}(pydantic.BaseModel):\n    k: float\n    unread: int\nc{n} = C{n}(k={v}, unread={u})\n"
        "def f{n}(c):\n    return c.k",
        "f{n}(c{n})",
    ),
    ("Z{n} = set(['a', '{v}'])", "{b} + ('{b}' in Z{n})"),
]
# A program that takes one of these is traced in every process.
OPAQUE_ROADS = [
    ("os.environ['GENERATED{n}'] = '{v}'", "float(os.environ['GENERATED{n}'])"),
    ("V{n} = contextvars.ContextVar('k')\nV{n}.set({v})", "V{n}.get()"),
    ("Z{n} = set(['0', '{v}'])", "sum(map(float, Z{n}))"),
]
# Where the stage's code sits.
PLACES = [
    "stage{n} = body{n}",
    "stage{n} = jax.jit(body{n})",
    "stage{n} = jax.checkpoint(body{n})",
    "def stage{n}(x):\n    return jax.lax.scan(lambda y, _: (body{n}(y), None), x, None, 1)[0]",
    "class S{n}:\n    __call__ = staticmethod(body{n})\nstage{n} = S{n}()",
    "stage{n} = functools.wraps(body{n})(lambda x, f=body{n}: f(x))",
]
OPERATIONS = ["x * ({})", "x + ({})", "jnp.sin(x) - ({})", "x[::-1] / ({})"]
HEADER = """import argparse, contextlib, contextvars, dataclasses, enum, functools, operator, os, types, typing
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax, pydantic
from jax.interpreters import ad
from omegaconf import OmegaConf
from __main__ import patch"""
patches = contextlib.ExitStack()


def patch(owner, name, value):
    """Until the end of the program's case. None leaves the library alone."""
    if value is None:
        return
    if isinstance(owner, dict):
        patches.callback(owner.__setitem__, name, owner[name])
        owner[name] = value
    else:
        patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def generate(seed, is_changed):
    """The source, the argument, and whether it takes an opaque road."""
    rng = random.Random(seed)
    stages = [
        [rng.choice(ROADS + OPAQUE_ROADS), rng.choice(PLACES), rng.randrange(4), rng.randrange(2, 9) / 2]
        for _ in range(rng.randint(1, 3))
    ]
    x, unread = np.arange(1, 4, dtype=np.float32), 0
    stage, change = rng.choice(stages), rng.choice(["value"] * 6 + ["operation", "order", "dtype", "unread"])
    before = [value for *_, value in stages]
    if is_changed:
        stage[3] += 0.25 * (change == "value")
        stage[2] += change == "operation"
        x, unread = x.astype(np.float16) if change == "dtype" else x, int(change == "unread")
    lines = [HEADER]
    for n, ((definitions, expression), place, operation, value) in enumerate(stages):
        fields = {"n": n, "v": value, "b": before[n], "c": value != before[n], "u": unread}
        result = OPERATIONS[operation % 4].format(expression.format(**fields))
        lines += (
            definitions.format(**fields),
            f"def body{n}(x):\n    return ({result}).astype(x.dtype)",
            place.format(n=n),
        )
    names = [f"stage{n}" for n in range(len(stages))][:: -1 if is_changed and change == "order" else 1]
    lines.append(
        f"STAGES = [{', '.join(names)}]\ndef step(x):\n    for stage in STAGES:\n        x = stage(x)\n    return x\n"
    )
    return "\n".join(lines), x, any(road in OPAQUE_ROADS for road, *_ in stages)


first, count, folder, is_changed = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4] == "changed"
sys.path.insert(0, str(folder))
cases = []
for seed in range(first, first + count):
    source, x, is_opaque = generate(seed, is_changed)
    (folder / f"program{seed}.py").write_text(source)
    importlib.invalidate_caches()
    step = importlib.import_module(f"program{seed}").step
    compiled = (perfkit.compile, perfkit.ejit)[seed % 2](step)
    actual = np.asarray(compiled(x))
    case = {"seed": seed, "value": actual.tolist(), "traced": compiled.status().traced, "is_opaque": is_opaque}
    case["reason"] = compiled.status().reason
    if is_changed:
        with tracing.fresh_trace_caches():  # JAX's own caches know nothing of patches.
            expected = np.asarray(jax.jit(step)(x))
        case["is_right"] = actual.dtype == expected.dtype and np.array_equal(actual, expected, equal_nan=True)
    cases.append(case)
    patches.close()
    del sys.modules[f"program{seed}"]
    os.remove(folder / f"program{seed}.py")
print(json.dumps({"cases": cases}))
