"""A lowered program's text, without what differs between two lowerings of the same program.

The text holds the source locations of Pallas kernels, and the addresses of `custom_partitioning` rules.
"""

import base64
import hashlib
import re
from collections.abc import Callable
from typing import Any

from jax._src import custom_partitioning
from jax._src.lib import tpu
from jax.extend.mlir import ir
from jax.interpreters import mlir

# Pallas embeds each kernel as MLIR bytecode: raw for GPUs, and in base64 for TPUs.
_RAW_KERNEL = re.compile(r'"ML\\EFR[^"\\]*+(?:\\.[^"\\]*+)*+"')
_BASE64_KERNEL = re.compile(r"TUzvU[g-v][A-Za-z0-9+/=]++")
_KERNEL_LOCATIONS = re.compile(r"(?:, ?)?\\22debug_locations\\22: ?\\22[A-Za-z0-9+/=]*+\\22")
_KERNEL_HASH = re.compile(r'kernel_hash = "[^"\\]*+(?:\\.[^"\\]*+)*+"')
_ADDRESS = re.compile(r'backend_config = "(\d+)"')
_RULE_PARTS = ("partition", "propagate_user_sharding", "infer_sharding_from_operands", "static_args")

PartitioningRule = Any  # What JAX keeps alive for one call of a `custom_partitioning` function.


def comparable_text(lowered: Any, name_rule: Callable[[PartitioningRule], str]) -> str:
    """The text without kernels' files and lines, and with `name_rule(rule)` for each rule's address."""
    text = _without_kernel_locations(lowered.as_text())
    rules = {str(id(rule)): rule for rule in partitioning_rules(lowered)}
    if not rules:
        return text

    def name(match: re.Match[str]) -> str:
        rule = rules.get(match[1])
        if rule is None:
            return match[0]
        return f"partitioning_rule = {name_rule(rule)}"

    return _ADDRESS.sub(name, text)


def is_partitioning_rule(kept_alive: Any) -> bool:
    """Whether an object that a lowering keeps alive is a `PartitioningRule`."""
    return isinstance(kept_alive, custom_partitioning._ShardingCallbackInfo)


def partitioning_rules(lowered: Any) -> list[PartitioningRule]:
    """The rules of the program's calls of `custom_partitioning` functions."""
    return list(filter(is_partitioning_rule, lowered._lowering.compile_args["keepalive"]))


def parts_of_rule(rule: PartitioningRule) -> dict[str, Any]:
    """The Python functions that XLA calls while it compiles, and their static arguments. The text shows none."""
    parts = {name: getattr(rule, name, None) for name in _RULE_PARTS}
    return {**parts, "structure": (str(rule.in_tree), str(rule.out_tree))}


def _without_kernel_locations(text: str) -> str:
    text = _KERNEL_LOCATIONS.sub("", text)
    text = _BASE64_KERNEL.sub(lambda match: _kernel_digest(base64.b64decode(match[0])), text)
    text, raw_kernels = _RAW_KERNEL.subn(lambda match: _kernel_digest(_bytes_of(match[0])), text)
    if raw_kernels:
        text = _KERNEL_HASH.sub("", text)
    return text


def _bytes_of(literal: str) -> bytes:
    with mlir.make_ir_context():
        return ir.StringAttr(ir.Attribute.parse(literal)).value_bytes


def _kernel_digest(bytecode: bytes) -> str:
    with _context_for_kernels():
        try:
            kernel = ir.Module.parse(bytecode)
        except ir.MLIRError:  # Its locations then count, which can only cause a needless compile.
            return hashlib.sha256(bytecode).hexdigest()
        return hashlib.sha256(kernel.operation.get_asm(binary=True, print_generic_op_form=True)).hexdigest()


def _context_for_kernels() -> Any:
    # Imported here, because only programs with kernels need them.
    from jax._src.lib import mosaic_gpu_dialect, triton

    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    for dialect in (tpu, mosaic_gpu_dialect, triton.dialect):
        if dialect is not None:
            dialect.register_dialect(context)
    return context
