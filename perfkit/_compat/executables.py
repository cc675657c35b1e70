"""Compiling, serializing and loading executables.

JAX's `serialize_executable` accepts some executables whose copies fail or crash, and refuses those with callbacks.
These functions tell such cases apart, and reach into `Lowered` and `Compiled` for what a stored copy needs.
"""

import contextlib
import dataclasses
import inspect
import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import monitoring
from jax._src import compilation_cache, config
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jaxlib import gpu_solver, lapack

from perfkit._compat import jaxprs, program_text, safe_compile

_Stage = TypeVar("_Stage")

CAN_REBIND_CALLBACKS = "host_callbacks" in inspect.signature(compilation_cache.get_executable_and_time).parameters
_DROPS_BARRIERS = jax.__version_info__ < (0, 12)
_OBJECT_FILE_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe")
_HYBRID_CALL = re.compile(r"(cu|hip|oneapi)hybrid_")  # On GPUs, `eig` and pivoted QR call LAPACK on the host.
_PYTHON_PARTS = ("host_callbacks", "keepalive", "ordered_effects", "unordered_effects")


def constants(lowered: Any) -> list[Any]:
    """Captured arrays that JAX hoisted out of the program, so that its text does not show them."""
    return list(lowered._lowering.const_args)


def calling_convention(lowered: Any) -> list[str]:
    """What an executable knows beyond the program's text: dropped arguments, weak types, devices."""
    lowering = lowered._lowering
    details = lowering.compile_args
    avals = [*details["all_args_info"].in_avals, *details["global_out_avals"]]
    return [
        str([(aval.str_short(), getattr(aval, "weak_type", False)) for aval in avals]),
        str(sorted(details["kept_var_idx"])),
        str([(device.platform, device.id) for device in lowering._device_list or ()]),
        str((details["committed"], details["in_shardings"], details["out_shardings"])),
        str((*lowering._compiler_options_kvs, *safe_compile.missing_options(lowered).items())),
    ]


def devices_of_lowered(lowered: Any) -> list[Any]:
    """The devices that the program was lowered for, in order."""
    return list(lowered._lowering._device_list or ())


def splits_anything(lowered: Any) -> bool:
    """False if every device does the same work on the same arrays, and so needs no other."""
    return re.search(r'\{"[^"]*"[,}:]|manual_computation|devices=\[', lowered.as_text()) is not None


def has_callbacks(lowered: Any) -> bool:
    """Whether the program calls Python on the host."""
    return bool(lowered._lowering.compile_args["host_callbacks"])


def uses_refs(lowered: Any) -> bool:
    """Whether the program takes or captures a `jax.Ref`."""
    return lowered._lowering.compile_args["mut"] is not None


def why_unserializable(lowered: Any) -> str | None:
    """Why no working copy of the program can be stored, or None."""
    details = lowered._lowering.compile_args
    if details["host_callbacks"] and not CAN_REBIND_CALLBACKS:
        return (
            "it calls back into Python (jax.debug.print, eqx.error_if or another callback), "
            f"and JAX {jax.__version__} cannot load such a program"
        )
    if _needs_python_objects(details["keepalive"]):
        return "it refers to Python objects, as jax.debug.inspect_array_sharding does"
    if uses_refs(lowered):
        return "it uses a jax.Ref"
    return None


def _needs_python_objects(kept_alive: Sequence[Any]) -> bool:
    """Whether running needs any of these. A partitioning rule is called only while compiling."""
    return not all(map(program_text.is_partitioning_rule, kept_alive))


def keeping_remat(options: Mapping[str, Any], jaxpr: Any, platform: str) -> dict[str, Any]:
    """Compiler options under which remat saves memory. Older CPU compilers drop its barriers, and then undo it."""
    if platform != "cpu" or not _DROPS_BARRIERS:
        return dict(options)
    if not any(jaxprs.is_backward_remat(eqn) for eqn, _ in jaxprs.equations(jaxpr)):
        return dict(options)
    # A small loop is compiled as one kernel, by an emitter that aborts the process at a barrier.
    passes = ["cse_barrier_expander", "small-while-loop-hoisting"]
    if options.get("xla_disable_hlo_passes"):
        passes.insert(0, options["xla_disable_hlo_passes"])
    return {**options, "xla_disable_hlo_passes": ",".join(passes)}


def compile_afresh(lowered: Any) -> tuple[jax.stages.Compiled, bool]:
    """Compile with JAX's persistent cache out of the way. Also says whether that succeeded.

    An executable that JAX loaded from its cache serializes without complaint, and the copy then fails
    on its first run, after its donated inputs are gone.
    """
    thread = threading.get_ident()
    hits = []

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits" and threading.get_ident() == thread:
            hits.append(event)

    # Whether the cache is in use is global state, which another thread can set again meanwhile.
    monitoring.register_event_listener(listen)
    try:
        # An executable that another host compiled and sent is a loaded one too.
        with _without_jax_cache(), config.share_binary_between_hosts(False):
            return safe_compile.compile_safely(lowered), not hits
    finally:
        monitoring.unregister_event_listener(listen)


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    if jax.config.values["jax_compilation_cache_dir"] is None and compilation_cache._cache is None:
        yield
        return
    reset_cache()
    try:
        with config.enable_compilation_cache(False):
            yield
    finally:
        reset_cache()


def devices_of(compiled: Any) -> list[Any]:
    """The executable's devices, in the order that loading needs."""
    return list(compiled._executable._unloaded_executable.device_list)


def serialize(compiled: Any, with_callbacks: bool) -> bytes:
    """The executable as bytes, for `load`, or with callbacks for `load_with_callbacks`."""
    if not with_callbacks:
        compiled._executable._unloaded_executable.keepalive = []  # Partitioning rules, which have done their work.
        return serialize_executable.serialize(compiled)[0]
    unloaded = dataclasses.replace(compiled._executable._unloaded_executable, **{name: [] for name in _PYTHON_PARTS})
    with io.BytesIO() as file:
        serialize_executable._JaxPjrtPickler(file).dump(unloaded)
        return file.getvalue()


def prepare_custom_calls(names: Sequence[str]) -> None:
    """Initialize the libraries behind these custom calls, before a loaded program runs.

    Lowering a LAPACK call fills in its function pointers. Without them a loaded program segfaults.
    """
    if any(name.startswith(("lapack_", "blas_")) for name in names):
        lapack._lapack.initialize()
    if any(_HYBRID_CALL.match(name) for name in names):
        gpu_solver.initialize_hybrid_kernels()


def load(blob: bytes, inputs: int, outputs: int, devices: Sequence[Any]) -> jax.stages.Compiled:
    """Unpickle and load a function of flat arrays. This runs whatever code `blob` holds."""
    in_tree = jax.tree.structure(((0,) * inputs, {}))
    out_tree = jax.tree.structure([0] * outputs)
    loaded = serialize_executable.deserialize_and_load(
        blob, in_tree, out_tree, backend=devices[0].client, execution_devices=devices
    )
    return safe_compile.accepting_packed(loaded)


def load_with_callbacks(blob: bytes, lowered: Any, devices: Sequence[Any]) -> jax.stages.Compiled:
    """Load a program that calls Python, and connect it to the functions that `lowered` was traced with."""
    details = lowered._lowering.compile_args

    class Unpickler(serialize_executable._JaxPjrtUnpickler):
        def persistent_load(self, pid: Any) -> Any:
            if pid[0] != "exec":
                return super().persistent_load(pid)
            return self.backend.deserialize_executable(pid[1], self.execution_devices, None, details["host_callbacks"])

    unloaded = Unpickler(io.BytesIO(blob), devices[0].client, devices).load()
    unloaded = dataclasses.replace(unloaded, **{name: details[name] for name in _PYTHON_PARTS})
    loaded = jax.stages.Compiled(unloaded.load(), constants(lowered), lowered.args_info, lowered.out_tree)
    return safe_compile.accepting_packed(loaded)


def flattened(lowered: Any) -> jax.stages.Lowered:
    """The same program as a function from flat arrays to a list, which is the form that is stored."""
    flat = recast(lowered, jax.stages.Lowered)
    flat.args_info = tuple(jax.tree.leaves(lowered.args_info)), {}
    flat.out_tree = jax.tree.structure([0] * lowered.out_tree.num_leaves)
    flat._in_types = None
    flat._out_types = None
    return flat


def with_trees(compiled: Any, in_tree: Any, out_tree: Any) -> jax.stages.Compiled:
    """The same executable, taking and returning pytrees of other structures."""
    args_info = in_tree.unflatten(jax.tree.leaves(compiled.args_info))
    return jax.stages.Compiled(compiled._executable, compiled._params.const_args, args_info, out_tree)


def has_high_level_types(lowered: Any) -> bool:
    """Whether it takes or returns hijax types, which only JAX's own `Compiled` can take apart and put together."""
    avals = []
    for types in lowered._in_types, lowered._out_types:
        if types:
            avals += types[1]
    return any(aval.is_high for aval in avals)


def check_serializable(compiled: Any) -> None:
    """Raise `ValueError` if a copy of an executable that someone else compiled would not work."""
    unloaded = compiled._executable._unloaded_executable
    if unloaded.host_callbacks or _needs_python_objects(unloaded.keepalive):
        raise ValueError("it calls back into Python")
    if compiled._params.is_high:
        raise ValueError("it takes or returns hijax types")


def check_copy_runs(blob: bytes, compiled: Any) -> None:
    """Raise `ValueError` if `blob`, the serialized form of `compiled`, would fail when it is run.

    A CPU executable that was loaded, or that JAX's cache served, serializes without its machine code. Some programs
    have none to begin with. Either kind returns at once, so a trial run tells them apart.
    """
    devices = devices_of(compiled)
    if devices[0].platform != "cpu" or any(magic in blob for magic in _OBJECT_FILE_MAGIC):
        return
    infos = jax.tree.leaves(compiled.args_info)
    copy = load(blob, len(infos), compiled.out_tree.num_leaves, devices)
    try:
        jax.block_until_ready(copy(*[jax.numpy.zeros(info.shape, info.dtype) for info in infos]))
    except jax.errors.JaxRuntimeError as error:
        raise ValueError("it was itself loaded, or served by JAX's persistent cache") from error


def recast(stage: Any, cls: type[_Stage]) -> _Stage:
    """A copy of a `Lowered` or `Compiled` as an instance of the subclass `cls`."""
    copy = object.__new__(cls)
    slots: list[str] = []
    for base in type(stage).__mro__:
        slots += vars(base).get("__slots__", ())
    for name in (*slots, *getattr(stage, "__dict__", ())):
        if hasattr(stage, name):
            setattr(copy, name, getattr(stage, name))
    return copy
