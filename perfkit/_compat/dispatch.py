"""JAX's C++ dispatcher, put in front of executables that perfkit chooses.

It checks shapes, dtypes, weak types, shardings and ambient settings at no extra cost, which
`jax.stages.Compiled` does only in part and Python does slowly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax

Choice = tuple[int, jax.stages.Compiled, Sequence[Any]]  # A tag, an executable, and the arrays to call it with.


def dispatcher(name: str, choose: Callable[[Sequence[Any]], Choice | None]) -> Callable[..., Any]:
    """A function of a list of arrays that returns `{tag: outputs}`, None, or an exception to raise.

    `choose(arrays)` gives `(tag, executable, arrays)`. It is asked once for each signature, and again for
    as long as it answers None or other arrays.
    """

    def on_miss(arrays: Sequence[Any]) -> tuple[Any, Any, bool]:
        # The last result tells JAX to forget this signature. Raising instead would send the
        # signature through Python for good.
        try:
            choice = choose(arrays)
            if choice is None:
                return None, None, True
            tag, compiled, inputs = choice
            result, fast_path = _first_call(tag, compiled, inputs)
            if inputs is not arrays:
                return result, None, True
            return result, fast_path, False
        except Exception as error:  # noqa: BLE001 - the caller raises it
            return error, None, True

    jit: Any = _jax.pjit
    return jit(
        name, None, on_miss, [], [], pxla.JitGlobalCppCacheKeys(), tree_util.dispatch_registry, pxla.cc_shard_arg
    )


def _first_call(tag: int, compiled: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Run the executable. Returns its tagged outputs, and what lets C++ run it next time, or None."""
    if compiled._call is None:
        compiled._call = compiled._executable.create_cpp_call(compiled._params)
    if not hasattr(compiled._call, "_cache_miss"):  # A program with callbacks has no C++ path.
        return {tag: jax.stages.Compiled.__call__(compiled, *arrays)}, None
    outputs, fast_path, _ = compiled._call._cache_miss(*arrays)
    tagged = {tag: outputs}
    if fast_path is not None:
        fast_path = fast_path._replace(out_pytree_def=tree_util.dispatch_registry.flatten(tagged)[1])
    return tagged, fast_path
