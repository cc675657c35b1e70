"""everyday.py VALUE STEPS FOLDER [NAME...]: steps that use common libraries and give VALUE. None reads STEPS.

Each run restores the checkpoint in FOLDER, calls the named steps or all of them, and saves again.
"""

# ruff: noqa: F821 - jaxtyping names its axes in strings
import dataclasses
import functools
import json
import os
import sys

import beartype
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
import pydantic
from flax import nnx
from jaxtyping import Array, Float, jaxtyped
from omegaconf import OmegaConf

import perfkit

V, STEPS, FOLDER = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
X = jnp.ones(2)
steps = {}


def case(name, function, *args, **options):
    steps[name] = perfkit.compile(function, **options), args


def rate_of(config):
    return config.model.rate


def closing_over(config):
    return lambda x: x * rate_of(config)


class Configured(nnx.Module):
    def __init__(self, config):
        self.config = config
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return x * self.config.model.rate + 0 * self.linear(x)


class StaticallyConfigured(eqx.Module):
    config: object = eqx.field(static=True)

    def __call__(self, x):
        return x * self.config.model.rate


def in_every_place(library, config):
    case(f"{library} closure", closing_over(config))
    case(f"{library} static argument", lambda config, x: x * config.model.rate, config, static_argnums=0)
    case(f"{library} on an NNX model", Configured.__call__, Configured(config))
    case(f"{library} on an Equinox model", StaticallyConfigured.__call__, StaticallyConfigured(config))


@dataclasses.dataclass
class Schema:
    rate: float = V


os.environ["EVERYDAY_RATE"] = str(V)
OmegaConf.register_resolver("half", lambda number: number / 2)
OMEGA = OmegaConf.create(
    {
        "model": {"rate": V, "rates": [1, V], "relative": "${.rate}"},
        "steps": STEPS,
        "output": "runs/${steps}",
        "copied": "${model.rate}",
        "alias": "${model}",
        "twice": 2 * V,
        "halved": "${half:${twice}}",
        "environment": "${oc.env:EVERYDAY_RATE}",
    }
)
SMALL, STRUCTURED = OmegaConf.create({"key": "a", "a": V, "b": "${${key}}"}), OmegaConf.structured(Schema)
DECODED = OmegaConf.create({"rate": "${oc.decode:${oc.env:EVERYDAY_RATE}}"})
case("omegaconf", lambda x: x * OMEGA.model.rate)
case("omegaconf items", lambda x: x * OMEGA["model"]["rates"][1])
case("omegaconf get", lambda x: x * OMEGA.model.get("rate", 0))
case("omegaconf loop", lambda x: x * max(value for _, value in STRUCTURED.items()))
case("omegaconf to_container", lambda x: x * OmegaConf.to_container(SMALL, resolve=True)["b"])
case("omegaconf interpolation", lambda x: x * OMEGA.copied)
case("omegaconf relative", lambda x: x * OMEGA.model.relative)
case("omegaconf alias", lambda x: x * OMEGA.alias.rate)
case("omegaconf nested key", lambda x: x * SMALL.b)
case("omegaconf resolver", lambda x: x * OMEGA.halved)
case("omegaconf environment", lambda x: x * float(OMEGA.environment))
case("omegaconf decoded", lambda x: x * DECODED.rate)
case("omegaconf made in the step", lambda x: x * float(OmegaConf.create({"a": "${oc.env:EVERYDAY_RATE}"}).a))
in_every_place("omegaconf", OMEGA)


class ModelSettings(pydantic.BaseModel, frozen=True):
    rate: float = pydantic.Field(default=V, gt=0)

    @property
    def doubled(self):
        return 2 * self.rate

    @pydantic.field_validator("rate")
    @classmethod
    def check(cls, rate):
        return rate


class Settings(pydantic.BaseModel, frozen=True):
    model: ModelSettings
    steps: int


class Open(pydantic.BaseModel, extra="allow"):
    _hidden: float = pydantic.PrivateAttr(V)


PYDANTIC, OPEN = Settings(model=ModelSettings(rate=V), steps=STEPS), Open(rate=V)
case("pydantic", lambda x: x * PYDANTIC.model.rate)
case("pydantic property", lambda x: x * PYDANTIC.model.doubled / 2)
case("pydantic dump", lambda x: x * sum(PYDANTIC.model.model_dump().values()))
case("pydantic default", lambda x: x * ModelSettings().rate)
case("pydantic extra", lambda x: x * OPEN.rate)
case("pydantic private", lambda x: x * OPEN._hidden)
in_every_place("pydantic", PYDANTIC)


@jaxtyped(typechecker=beartype.beartype)
def checked(x: Float[Array, "width"], factor: int = 1) -> Float[Array, "width"]:
    return x * V * factor


@beartype.beartype
def merely_beartyped(x: jax.Array, names: list[str]) -> jax.Array:
    return x * V


@jaxtyped(typechecker=beartype.beartype)
class Checked(eqx.Module):
    weight: Float[Array, "width"]

    @jaxtyped(typechecker=beartype.beartype)
    def __call__(self, x: Float[Array, "width"]) -> Float[Array, "width"]:
        return Checked(x).weight * self.weight * V


def checks_inside(x):
    @jaxtyped(typechecker=beartype.beartype)
    def inner(y: Float[Array, "width"]) -> Float[Array, "2*width-width"]:
        return y * V

    return inner(x)


case("jaxtyping inside the step", checks_inside)
case("jaxtyping", lambda x: checked(x))
case("jaxtyping around the step", checked)
case("jaxtyping on a model", lambda model, x: model(x), Checked(X))
case("beartype", lambda x: merely_beartyped(x, ["a"]))


def integrate(x):
    term = diffrax.ODETerm(lambda t, y, slope: slope * V)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.5, 0 * x, args=x, max_steps=4, throw=False).ys[0]


def find_root(x):
    solver = optimistix.Newton(rtol=1e-5, atol=1e-5)
    return optimistix.root_find(lambda y, target: y - V * target, solver, x, args=x, throw=False).value


def find_fixed_point(x):
    """The default adjoint checks its linear solve by a callback, whatever `throw` is."""
    solver, adjoint = optimistix.FixedPointIteration(rtol=1e-5, atol=1e-5), optimistix.RecursiveCheckpointAdjoint()
    solution = optimistix.fixed_point(lambda y, x: V * x, solver, x, x, max_steps=4, adjoint=adjoint, throw=False)
    return solution.value


case("optimistix", find_root)
case("diffrax gradient", jax.grad(lambda x: integrate(x).sum()))
case("optimistix gradient", jax.grad(lambda x: find_fixed_point(x).sum()))


def scaled(x, by, shift):
    return x * by + shift


def scaling(by, shift):
    return lambda x: scaled(x, by, shift)


case("first partial", functools.partial(scaled, by=V, shift=0))
case("second partial", functools.partial(scaled, by=V - 1, shift=1))
case("first closure", scaling(V, 0))
case("second closure", scaling(V - 1, 1))

report = {}
with perfkit.Checkpointer(FOLDER) as checkpointer:
    state, first = checkpointer.restore_or_init(lambda: jnp.zeros(()))
    for name in sys.argv[4:] or steps:
        step, args = steps[name]
        value = float(step(*args, X)[0])
        report[name] = {"value": value, "traced": step.status().traced, "reason": step.status().reason}
    checkpointer.save(first + 1, state)
print(json.dumps({"cases": report}))
