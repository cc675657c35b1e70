"""Where NNX and Linen keep their sharding annotations. Nothing here imports Flax before the user has."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.experimental.layout import Format
from jax.sharding import PartitionSpec

_NORMS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")


class Written(NamedTuple):
    """A sharding annotation as its layer wrote it, after Flax's logical axis rules."""

    spec: PartitionSpec
    layout: Any = None
    is_linen: bool = False
    text: str = ""  # The `repr` of an NNX variable's, before those rules.


def _is_subclass(cls: Any, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def of_variable(metadata: Mapping[str, Any]) -> Written | None:
    """The annotation in the metadata of an NNX variable, which the bridge may have made of a Linen box."""
    wanted = metadata.get("out_sharding")
    if not wanted:
        return None
    rules = metadata.get("sharding_rules")
    box_type = metadata.get("linen_meta_type")
    if _is_logical(box_type):
        return _by_priority(wanted, rules)
    found = _renamed(wanted, rules)
    layout = None
    if isinstance(found, Format):
        layout = found.layout
        found = found.sharding
    if found is None:
        return None
    return Written(getattr(found, "spec", found), layout, is_linen=box_type is not None, text=repr(wanted))


def names_a_layout(metadata: Mapping[str, Any]) -> bool:
    """Whether the annotation in a variable's metadata includes a device layout."""
    return isinstance(metadata.get("out_sharding"), Format)


def is_box_type(cls: type) -> bool:
    """Whether it wraps a Linen variable and says how to split it, as `nn.Partitioned` does."""
    return _is_subclass(cls, "flax.core.meta", "AxisMetadata") and hasattr(cls, "get_partition_spec")


def of_box(box: Any) -> Written | None:
    """The annotation of a Linen box such as `nn.Partitioned`, or None if it has none."""
    if _is_subclass(type(box), "flax.nnx.bridge.variables", "NNXMeta"):
        return of_variable(box.metadata)  # Its own method makes a variable, which Flax would try to place.
    spec = box.get_partition_spec()
    if not spec:
        return None
    if _is_logical(type(box)):
        return _by_priority(spec, box.rules)
    return Written(_renamed(spec, None), is_linen=True)


def _is_logical(box_type: Any) -> bool:
    return _is_subclass(box_type, "flax.linen.spmd", "LogicallyPartitioned")


def _renamed(wanted: Any, rules: Any) -> Any:
    """Apply NNX's logical axis rules. A name without a rule is taken for a mesh axis."""
    return sys.modules["flax.core.spmd"].get_pspec(wanted, rules)


def _by_priority(names: Any, rules: Any) -> Written | None:
    """Apply Linen's logical axis rules. None if there are no rules.

    The first rule whose mesh axis is free counts, and a name without one is not split.
    """
    spmd = sys.modules["flax.linen.spmd"]
    if rules is None:
        rules = spmd.get_logical_axis_rules()
    if not rules:
        return None
    return Written(spmd.logical_to_mesh_axes(tuple(names), rules), is_linen=True)


def ranks_in_layer(cls: type, statics: Mapping[str, Any]) -> dict[str, int]:
    """For one of NNX's own layers, how many dimensions it gives each of its parameters."""

    def is_one_of(*names: str) -> bool:
        return any(_is_subclass(cls, "flax.nnx", name) for name in names)

    def length(*names: str) -> int:
        return sum(len(statics.get(name) or ()) for name in names)

    if is_one_of("Linear"):
        return {"kernel": 2, "bias": 1}
    if is_one_of("LinearGeneral"):
        bias = length("batch_axis", "out_features")
        return {"kernel": bias + length("in_features"), "bias": bias}
    if is_one_of("Einsum"):
        return {"kernel": length("kernel_shape"), "bias": length("bias_shape")}
    if is_one_of("Conv", "ConvTranspose"):
        return {"kernel": length("kernel_shape"), "bias": 1}
    if is_one_of("Embed"):
        return {"embedding": 2}
    if is_one_of(*_NORMS):
        return {"scale": 1, "bias": 1}
    return {}
