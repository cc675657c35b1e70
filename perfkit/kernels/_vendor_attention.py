"""Attention by cuDNN on GPUs and by JAX's Pallas kernel on TPUs, with the results of JAX's own implementation.

On a mesh, both run in a `shard_map`, on each device's share of the batch and the heads. XLA cannot split a Pallas
kernel, and JAX's rule for cuDNN fails the compile for many splits that XLA may choose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from perfkit._compat import tracing
from perfkit.distributed import Axes, free_axes, mesh_of, traced_row_axes
from perfkit.kernels import _kernel


def cudnn_attention(query: Any, key: Any, value: Any, bias: Any, mask: Any, **options: Any) -> Any:
    """Attention by cuDNN. `options` are those of `jax.nn.dot_product_attention`."""
    query, key, value, bias = _kernel.varying_alike([query, key, value, bias], [mask])
    sees_a_key = None
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*mask.shape[:2], query.shape[1], key.shape[1]))
        window = options["local_window_size"]
        allowed = _kernel.allowed_by_position(query.shape[1], key.shape[1], options["is_causal"], window)
        sees_a_key = (mask & allowed).any(-1)
        mask |= ~sees_a_key[..., None]  # cuDNN would give such a query a wrong gradient.

    stock: Any = jax.nn.dot_product_attention
    operands = jax.tree.map(_mapped_axes_first, [query, key, value, bias, mask])
    result = jax.tree.map(_mapped_axes_first, stock(*operands, implementation="cudnn", **options))
    if sees_a_key is None:
        return result
    if options["return_residual"]:
        return _average_unless(sees_a_key, result[0], value), result[1]
    return _average_unless(sees_a_key, result, value)


def _mapped_axes_first(array: jax.Array) -> jax.Array:
    """The same array, with the axis of any `vmap` moved to the front.

    JAX maps cuDNN only over a leading axis, which is where a reshape leaves that axis.
    """
    return jax.lax.reshape(jax.lax.reshape(array, (1, *array.shape)), array.shape)


def _average_unless(sees_a_key: jax.Array, result: jax.Array, value: jax.Array) -> jax.Array:
    """`result`, with the average of all values for each query that sees no key, as in JAX."""
    average = jnp.repeat(value.mean(1, keepdims=True), result.shape[2] // value.shape[2], axis=2)
    return jnp.where(sees_a_key.swapaxes(1, 2)[..., None], result, average)


def pallas_attention(query: Any, key: Any, value: Any, *, scale: float, is_causal: bool, block_size: int) -> jax.Array:
    """Attention by JAX's flash attention kernel for TPUs, which takes the heads before the positions."""
    from jax.experimental.pallas.ops.tpu import flash_attention  # Here, because it takes a second to import.

    sizes = dict.fromkeys(flash_attention.BlockSizes.__dataclass_fields__, block_size) | {"block_b": 1}
    kernel = functools.partial(
        flash_attention.flash_attention,
        causal=is_causal,
        sm_scale=scale,
        block_sizes=flash_attention.BlockSizes(**sizes),
    )
    heads = query.shape[2]
    operands = [
        jnp.repeat(operand, heads // operand.shape[2], axis=2).swapaxes(1, 2)
        for operand in _kernel.varying_alike([query, key, value])
    ]
    if tracing.checks_vma():
        return _pallas_in_shard_map(kernel, *operands).swapaxes(1, 2)
    return kernel(*operands).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pallas_in_shard_map(kernel: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """Run the kernel and its backward pass without `check_vma`.

    That check requires a Pallas call to say over which axes its results vary, and this kernel does not.
    """
    return _unchecked(kernel, *operands)


def _pallas_forward(kernel: Callable[..., jax.Array], *operands: jax.Array) -> tuple[jax.Array, Any]:
    return _unchecked(functools.partial(jax.vjp, kernel), *operands)


def _pallas_backward(_: Any, pull_back: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    return _unchecked(lambda cotangent, pull_back: pull_back(cotangent), cotangent, pull_back)


_pallas_in_shard_map.defvjp(_pallas_forward, _pallas_backward)


def _unchecked(function: Callable[..., Any], *operands: Any) -> Any:
    """Trace `function` without the check, for types that vary over nothing. Its results vary as its operands do."""
    leaves = jax.tree.leaves(operands)
    untyped = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), operands)
    with tracing.without_vma_checks():
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*untyped)
        results = jax.extend.core.jaxpr_as_fun(jaxpr)(*leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), [_varying_like(result, leaves[0]) for result in results])


def _varying_like(array: jax.Array, model: jax.Array) -> jax.Array:
    axes = jax.typeof(model).manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(sorted(axes, key=str)), to="varying")


def can_run_per_device(mesh: Any) -> bool:
    """Whether a call under this mesh is known to reach the kernel as one device's share."""
    if mesh.empty:
        return tracing.device_count() == 1
    if mesh.size == 1 or mesh.are_all_axes_manual:
        return True
    return not mesh.manual_axes and not tracing.is_vmapping()


class MeshSplit(NamedTuple):
    """The mesh axes over which the batch and the heads are split."""

    batch: Axes
    heads: Axes


def split_for(query: Any, key: Any) -> MeshSplit | None:
    """How to split a call over its mesh, or None to leave it as it is.

    The batch is split as the step's is, and the heads over the other axes.
    """
    mesh = mesh_of(query)
    # `shard_map` would give every device the whole of a mapped axis, which is usually the batch.
    if mesh.empty or mesh.size == 1 or mesh.manual_axes or tracing.is_vmapping():
        return None
    batch = _axes_dividing(len(query), traced_row_axes(query), mesh)
    others = [axis for axis in free_axes(mesh) if axis not in batch]
    return MeshSplit(batch, _axes_dividing(key.shape[2], others, mesh))


def run_per_device(attend: Callable[..., Any], split: MeshSplit | None, *operands: Any) -> Any:
    """Call `attend` on each device's share of the query, key, value, bias, mask, paddings and segment ids."""
    if split is None:
        return attend(*operands)
    batch, heads = split

    def of_scores(array: Any) -> PartitionSpec:
        if array is None:
            return PartitionSpec()
        batch_axes = batch if array.shape[0] > 1 else None
        head_axes = heads if array.shape[1] > 1 else None
        return PartitionSpec(batch_axes, head_axes)

    query, _, _, bias, mask, *by_sequence = operands
    spec = PartitionSpec(batch, None, heads)
    sequence_specs = [PartitionSpec(batch) for _ in by_sequence]
    in_specs = (spec, spec, spec, of_scores(bias), of_scores(mask), *sequence_specs)
    mesh = mesh_of(query)
    return jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=spec)(*operands)


def _axes_dividing(size: int, axes: Sequence[str], mesh: Any) -> Axes:
    """As many of `axes`, in order, as split a dimension of this size evenly."""
    chosen = []
    for axis in axes:
        if size % mesh.shape[axis] == 0:
            chosen.append(axis)
            size //= mesh.shape[axis]
    return tuple(chosen)
