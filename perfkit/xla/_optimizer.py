"""`XLAOptimizer`, which sets up a process in one call: XLA's flags, JAX's options and JAX's persistent cache."""

import os
from typing import Any

import jax

from perfkit import _files, _report
from perfkit._checks import check_choice
from perfkit._compat import backends
from perfkit._text import hash_text
from perfkit.cache import cache_directory, cpu_features, is_cache_enabled, max_cache_bytes
from perfkit.xla._flags import BACKENDS, apply_xla_flags

_SHORTEST_COMPILE_KEPT_SECONDS = 0.05


class XLAOptimizer:
    """Sets XLA's flags, JAX's options and JAX's persistent cache. It changes no result and nothing that you have set.

    Make it before the first array.

    Args:
        target_hardware: `"cpu"`, `"gpu"`, `"tpu"`, or `"auto"` for the one that JAX will pick. The attribute of this
            name holds the outcome.

    Raises:
        ValueError: There is no such hardware.

    Example:
        >>> from perfkit import xla
        >>> xla.XLAOptimizer("cpu").target_hardware  # doctest: +SKIP
        'cpu'
        >>> xla.XLAOptimizer("cuda")
        Traceback (most recent call last):
        ValueError: target_hardware...
    """

    def __init__(self, target_hardware: str = "auto") -> None:
        check_choice("target_hardware", target_hardware, ("auto", *BACKENDS))
        if target_hardware == "auto":
            target_hardware = backends.likely_default()
        self.target_hardware = target_hardware
        self.setup_xla_flags()
        self.setup_jax_config()
        self.setup_compilation_cache()

    def setup_xla_flags(self) -> None:
        """Call `apply_xla_flags` for the target hardware."""
        apply_xla_flags(self.target_hardware)

    def setup_jax_config(self) -> None:
        """Have JAX's persistent cache keep short compiles too. Initialising a model is made of many."""
        _set_if_default("jax_persistent_cache_min_compile_time_secs", default=1.0, value=_SHORTEST_COMPILE_KEPT_SECONDS)

    def setup_compilation_cache(self) -> None:
        """Give JAX's persistent cache a private folder in perfkit's, for the jits that perfkit does not wrap."""
        options = jax.config.values
        if options["jax_compilation_cache_dir"] is not None or not options["jax_enable_compilation_cache"]:
            return
        if not is_cache_enabled():
            return
        try:
            # Machines can share a home directory, and XLA loads code for instructions that the processor lacks.
            directory = cache_directory() / "jax" / hash_text(cpu_features())
            _files.make_private_directory(directory)
        except OSError as error:
            _report.fallback(
                f"JAX's persistent cache stays off: {error}. Set PERFKIT_CACHE_DIR to a writable directory."
            )
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
        _set_if_default("jax_compilation_cache_max_size", default=-1, value=max_cache_bytes())
        backends.reopen_jax_cache()


def _set_if_default(name: str, *, default: Any, value: Any) -> None:
    """Set one of JAX's options, unless the user has set it in the environment or changed it from `default`."""
    if name.upper() not in os.environ and jax.config.values[name] == default:
        jax.config.update(name, value)
