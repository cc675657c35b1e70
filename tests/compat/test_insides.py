"""What the fingerprint assumes of the libraries' private parts."""

import typing

import beartype
import jax
import jaxtyping
import pydantic
import pytest
from omegaconf import OmegaConf

from perfkit._compat import configs, insides


def test_a_primitives_rules_are_in_the_tables():
    having = [table for table in insides.rule_tables() if jax.lax.neg_p in table]
    assert len(having) >= 3  # Forward, transposed and batched.
    assert callable(insides.lowerings(jax.lax.neg_p, insides.lowering_tables())["any platform"])


@pytest.mark.parametrize("decorate", [beartype.beartype, jaxtyping.jaxtyped(typechecker=beartype.beartype)])
def test_a_type_checkers_wrapper_gives_its_function_and_annotations(decorate):
    def function(x: int) -> int:
        return x

    assert insides.type_checked(decorate(function)) == (function, repr({"x": int, "return": int}))
    assert insides.type_checked(function) is None


def test_a_protocols_members_include_inherited_ones():
    class Named(typing.Protocol):
        name: str

    class Scaling(Named, typing.Protocol):
        def scale(self): ...

    assert insides.protocol_members(Scaling) == ["name", "scale"]


def test_an_interpolation_leads_to_its_target_without_being_resolved():
    entries = configs.entries(OmegaConf.create({"a": {"b": 1}, "c": "${a.b}"}))
    (target,) = configs.node_parts(entries["c"])[-1]
    assert target is configs.entries(entries["a"])["b"]


def test_a_models_schema_is_in_its_class():
    class Settings(pydantic.BaseModel):
        rate: float = 2.0

    assert configs.is_model_class(Settings)
    assert vars(Settings)[configs.MODEL_SCHEMA[0]]["rate"].default == 2.0
