"""The implementations that suit one call of `attention`, and the one that it takes untuned.

JAX's own attention and the blockwise one compile everywhere, and one of them is the default. A vendor's kernel is
added, and preferred, for calls on which it is known to give JAX's results.
"""

import math

import jax

from perfkit._compat import tracing
from perfkit.distributed import free_devices
from perfkit.kernels import _kernel
from perfkit.kernels._vendor_attention import can_run_per_device
from perfkit.tuning import Config, Field, Site

PALLAS_BLOCK_SIZES = (128, 256, 512, 1024)
_BLOCK_SIZES = {"cpu": (256, 64, 128, 512), "other": (1024, 512, 2048)}  # The first is the default.
_MIN_BLOCK_SIZE = 16
_FEW_QUERIES = 8  # As in decoding, where tiles save nothing.
_MAX_SCORES = 2**28  # On one device. A larger trial of JAX's own could exhaust the host, which cannot be caught.
_MAX_CUDNN_WIDTH = 256
_CUDNN_TAKES_ANY_VMAP = jax.__version_info__ >= (0, 11, 2)  # Before, only of all operands at once.
_UNTUNED_PALLAS_BLOCK_SIZE = 512
_XLA: Config = {"implementation": "xla"}
_CUDNN: Config = {"implementation": "cudnn"}


def block_sizes(platform: str) -> tuple[int, ...]:
    """The block sizes to try for the blockwise implementation, the default first."""
    return _BLOCK_SIZES.get(platform, _BLOCK_SIZES["other"])


def field(site: Site) -> Field:
    """The configs that the tuner may choose from for this call."""
    return _with_vendors(site, _portable(site))


def tiled_field(site: Site) -> Field:
    """As `field`, without JAX's own attention, and with no tile that holds all the scores of a long sequence."""
    (query, key, *_), _ = site.arguments()
    half = max(math.ceil(max(query.shape[1], key.shape[1]) / 2), _MIN_BLOCK_SIZE)
    sizes = [min(size, half) for size in block_sizes(site.platform)]
    return _with_vendors(site, [{"implementation": "blockwise", "block_size": size} for size in sizes])


def _with_vendors(site: Site, configs: list[Config]) -> Field:
    if site.platform == "gpu" and _suits_cudnn(site):
        return _kernel.field_of_configs([*configs, _CUDNN], preferred=_CUDNN)
    if site.platform == "tpu":
        by_size = {size: {"implementation": "pallas", "block_size": size} for size in _pallas_sizes(site)}
        return _kernel.field_of_configs(
            [*configs, *by_size.values()], preferred=by_size.get(_UNTUNED_PALLAS_BLOCK_SIZE)
        )
    return _kernel.field_of_configs(configs)


def _portable(site: Site) -> list[Config]:
    """The configs that compile everywhere, the default first."""
    (query, key, *_), _ = site.arguments()
    batch, queries, heads, _ = query.shape
    keys = key.shape[1]
    longest = max(queries, keys, 1)
    blockwise: list[Config] = [
        {"implementation": "blockwise", "block_size": min(size, longest)} for size in block_sizes(site.platform)
    ]
    scores = batch * heads * queries * keys
    if site.platform == "cpu":
        if scores > _MAX_SCORES:
            return blockwise
        if queries <= _FEW_QUERIES:
            return [_XLA, *blockwise]
        return [*blockwise, _XLA]
    # On an accelerator the loop launches many small kernels, and is worth that only to save much memory.
    if scores > _MAX_SCORES * free_devices(site.mesh):
        return blockwise
    return [_XLA, *blockwise]


def _suits_cudnn(site: Site) -> bool:
    """Whether cuDNN gives JAX's results. Only a compile tells whether this GPU and this cuDNN take the call."""
    (query, key, value, bias, mask, query_padding, key_padding, *segment_ids), options = site.arguments()
    batch, queries, _, _ = query.shape
    keys = key.shape[1]
    width = max(query.shape[-1], value.shape[-1])
    window = options["window"]
    if query.dtype.itemsize != 2 or width % 8 or width > _MAX_CUDNN_WIDTH or not query.size or not key.size:
        return False
    if queries % 2 or keys % 2:  # JAX refuses the gradient.
        return False
    # cuDNN rounds a bias, and treats padding otherwise than JAX does.
    if bias is not None or query_padding is not None or key_padding is not None or "softcap" in options:
        return False
    if options["is_causal"] and queries != keys:
        return False
    if window is not None and not (options["is_causal"] and min(window) >= 0):
        return False
    if tracing.is_vmapping() and not _CUDNN_TAKES_ANY_VMAP:
        return False
    if mask is None and not segment_ids:
        return True
    mask_shape: tuple[int, ...] = (1, 1)
    if mask is not None:
        mask_shape = mask.shape[:2]
    if segment_ids:  # They become a mask for each sequence.
        mask_shape = (batch, mask_shape[1])
    if tracing.is_vmapping():  # JAX's rule fails for a mask that heads or rows share.
        return False
    # A mask reaches cuDNN as a bias for every score, which JAX's rule does not split as it does the queries.
    is_small = math.prod(mask_shape) * queries * keys <= _MAX_SCORES * free_devices(site.mesh)
    return is_small and not options["return_residual"] and can_run_per_device(site.mesh)


def _pallas_sizes(site: Site) -> list[int]:
    """The block sizes with which the Pallas kernel takes this call, if any."""
    (query, key, _, *extras), options = site.arguments()
    if "softcap" in options:
        return []
    queries = query.shape[1]
    keys = key.shape[1]
    if any(extra is not None for extra in extras) or options["window"] is not None or options["return_residual"]:
        return []
    if (options["is_causal"] and queries != keys) or not can_run_per_device(site.mesh):
        return []
    return [size for size in PALLAS_BLOCK_SIZES if queries % size == keys % size == 0]
