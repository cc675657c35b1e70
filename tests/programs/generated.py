"""generated.py SEED COUNT FOLDER base|changed: run random programs under perfkit and under jax.jit.

A program is a chain of stages, each of which gets a number by some road. `changed` alters one thing in each.
"""

import importlib
import json
import os
import random
import sys
from pathlib import Path

import jax
import numpy as np

import perfkit

# Each road gives definitions and an expression for the number {v}. {n} makes its names unique.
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
    ("os.environ['GENERATED{n}'] = '{v}'", "float(os.environ['GENERATED{n}'])"),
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
HEADER = """import argparse, dataclasses, enum, functools, operator, os, types
import jax, jax.numpy as jnp, numpy as np, optax"""


def generate(seed, is_changed):
    """The source, the argument, and whether it reads the environment."""
    rng = random.Random(seed)
    stages = [
        [rng.choice(ROADS), rng.choice(PLACES), rng.randrange(4), rng.randrange(2, 9) / 2]
        for _ in range(rng.randint(1, 3))
    ]
    x, unread = np.arange(1, 4, dtype=np.float32), 0
    stage, change = rng.choice(stages), rng.choice(["value"] * 6 + ["operation", "order", "dtype", "unread"])
    if is_changed:
        stage[3] += 0.25 * (change == "value")
        stage[2] += change == "operation"
        x, unread = x.astype(np.float16) if change == "dtype" else x, int(change == "unread")
    lines = [HEADER]
    for n, ((definitions, expression), place, operation, value) in enumerate(stages):
        fields = {"n": n, "v": value, "u": unread}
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
    return "\n".join(lines), x, any(road is ROADS[-1] for road, *_ in stages)


first, count, folder, is_changed = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4] == "changed"
sys.path.insert(0, str(folder))
cases = []
for seed in range(first, first + count):
    source, x, reads_environment = generate(seed, is_changed)
    (folder / f"program{seed}.py").write_text(source)
    importlib.invalidate_caches()
    step = importlib.import_module(f"program{seed}").step
    compiled = (perfkit.compile, perfkit.ejit)[seed % 2](step)
    actual = np.asarray(compiled(x))
    case = {"seed": seed, "value": actual.tolist(), "traced": compiled.status().traced, "is_opaque": reads_environment}
    case["reason"] = compiled.status().reason
    if is_changed:
        expected = np.asarray(jax.jit(step)(x))
        case["is_right"] = actual.dtype == expected.dtype and np.array_equal(actual, expected, equal_nan=True)
    cases.append(case)
    del sys.modules[f"program{seed}"]
    os.remove(folder / f"program{seed}.py")
print(json.dumps({"cases": cases}))
