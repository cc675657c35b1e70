"""A CPU that perfkit takes for a GPU. All of JAX's cuDNN wrapper runs, down to the two calls into the library."""

import contextlib
import dataclasses
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir as _mlir
from jax.interpreters import mlir

from perfkit.tuning import _selection
from perfkit.tuning._sites import Site


def _logits(query, key, bias, *, scale, mask_type, sliding_window_length, **_):
    key = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
    logits = scale * jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=jnp.float32)
    if bias.size:
        assert bias.shape[0] in (1, len(query))
        logits += bias
    distance = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    if mask_type == cudnn.MaskType.CAUSAL:
        logits = jnp.where((distance >= 0) & (distance < (sliding_window_length or 2**30)), logits, -jnp.inf)
    return logits


def _mix(weights, value):
    value = jnp.repeat(value, weights.shape[1] // value.shape[2], 2)
    return jnp.einsum("bnts,bsnh->btnh", weights, value.astype(weights.dtype))


def _forward(query, key, value, bias, *_, is_training, **options):
    logits = _logits(query, key, bias, **options)
    output = _mix(jax.nn.softmax(logits), value).astype(query.dtype)
    return [output, jax.nn.logsumexp(logits, -1)] if is_training else [output]


def _backward(query, key, value, bias, *rest, variadic_args, **options):
    """As in any flash attention, the weights come back from their logsumexp."""
    total, output, cotangent = (array.astype(jnp.float32) for array in rest[6:9])
    logits, to_operands = jax.vjp(lambda *operands: _logits(*operands, **options), query, key, bias)
    weights = jnp.exp(logits - total[..., None])
    to_weights, to_value = jax.vjp(_mix, weights, value)[1](cotangent)
    offset = (output * cotangent).sum(-1).swapaxes(1, 2)[..., None]
    to_query, to_key, to_bias = to_operands(weights * (to_weights - offset))
    return [to_query, to_key, to_value, to_bias][: 3 + variadic_args[1]]


def _lowering(function):
    return mlir.lower_fun(function, multiple_results=True)


@contextlib.contextmanager
def pretending(platform, *, has_cudnn=True):
    site_of = Site.of
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91300) if has_cudnn else None
    with (
        mock.patch.object(Site, "of", lambda *args: dataclasses.replace(site_of(*args), platform=platform)),
        mock.patch.object(cudnn, "cuda_versions", versions),
        mock.patch.dict(_selection._compile_failures, clear=True),
        # Left in place, these rules would count as a patch to JAX in every later test.
        mock.patch.dict(_mlir._platform_specific_lowerings["cpu"]),
    ):
        mlir.register_lowering(cudnn._dot_product_attention_fwd_p, _lowering(_forward), platform="cpu")
        mlir.register_lowering(cudnn._dot_product_attention_bwd_p, _lowering(_backward), platform="cpu")
        yield
