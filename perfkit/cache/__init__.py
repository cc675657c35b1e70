"""The cache behind `perfkit.compile` and `perfkit.ejit`: its upkeep, and direct use with JAX's own stages."""

from perfkit.cache._direct import load_compiled_fn, save_compiled_fn, smart_compile
from perfkit.cache._hashes import get_hash_of_lowering, get_safe_hash_int, hash_fn
from perfkit.cache._upkeep import (
    cache_stats,
    clear_cache,
    clear_thread_local_cache,
    load_cached_functions,
    version_info,
)

__all__ = [
    "cache_stats",
    "clear_cache",
    "clear_thread_local_cache",
    "get_hash_of_lowering",
    "get_safe_hash_int",
    "hash_fn",
    "load_cached_functions",
    "load_compiled_fn",
    "save_compiled_fn",
    "smart_compile",
    "version_info",
]
