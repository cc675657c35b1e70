"""Tells a fingerprint which code a trace runs.

An interpreter hook reports the start of each Python function. The user's code is handed to the fingerprint before it
runs. A library's code is only noted, apart from calls on flags, configs and paths, which can read outside data.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from perfkit._compat import configs, insides, python
from perfkit.fingerprint import _dataclasses, _origins
from perfkit.fingerprint._fingerprint import Fingerprint
from perfkit.fingerprint._origins import CodeOrigin

# Whatever these modules call returns nothing to the trace.
_ONE_WAY_MODULES = ("logging", "absl.logging", "warnings", "_py_warnings", insides.MONITORING_MODULE, "weakref")
_IMPORT_MODULES = ("importlib._bootstrap", "_frozen_importlib")
# What a path does with its own text, as opposed to the file system.
_PATH_TEXT_METHODS = frozenset("__eq__ __format__ __fspath__ __hash__ __repr__ __str__ name stem suffix".split())


class _WatchState(threading.local):
    is_unwatched = False


_thread = _WatchState()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide this thread's calls from the fingerprint.

    This is for perfkit's own work in the middle of a trace, whose outcome it accounts for in another way.
    """
    before = _thread.is_unwatched
    _thread.is_unwatched = True
    try:
        yield
    finally:
        _thread.is_unwatched = before


@contextlib.contextmanager
def watching(fingerprint: Fingerprint) -> Iterator[None]:
    """Report to `fingerprint` the code that this thread runs within the context.

    Trace inside `fresh_trace_caches` too, or JAX's caches would keep some of the user's code from running.
    """
    entered: dict[int, CodeType] = {}  # The values keep the identities from being reused.
    library_code: dict[int, CodeType] = {}

    def observe(frame: FrameType) -> bool:
        """True if further calls of this code are of no interest."""
        code = frame.f_code
        if _thread.is_unwatched or _dataclasses.writes_docstring(frame):
            return False
        if id(code) in entered:
            fingerprint.on_call(frame)
            return False
        if id(code) in library_code:
            return _observe_library(frame, fingerprint)
        defined = _dataclasses.class_defined_by(frame)
        if defined is not None:
            fingerprint.on_new_dataclass(defined)
            entered.update((id(piece), piece) for piece in _dataclasses.setup_code(code))
            return False
        if _origin(frame) is not CodeOrigin.USER:
            library_code[id(code)] = code
            fingerprint.on_library_run(code, frame.f_globals)
            return _observe_library(frame, fingerprint)
        if _is_cache_lookup(frame):
            return False
        is_reached = fingerprint.on_run(code)
        if not is_reached and fingerprint.uncacheable_reason is None and not _is_one_way(frame):
            fingerprint.look_for_patches()
            is_reached = fingerprint.on_run(code)
            if not is_reached:
                fingerprint.mark_uncacheable(
                    f"the trace ran {code.co_qualname} ({code.co_filename}), which the fingerprint does not reach; "
                    "let the step get it from an argument or a global"
                )
        if is_reached:
            entered[id(code)] = code
            fingerprint.on_call(frame)
        return False

    # A collection would run other people's finalizers in the middle of the trace.
    with python.collector_paused(), python.observing_calls(observe) as saw_everything:
        yield
        if not saw_everything():
            fingerprint.mark_uncacheable("a debugger or profiler kept perfkit from watching the trace; run without it")
    fingerprint.on_trace_end()


def _origin(frame: FrameType) -> CodeOrigin:
    return _origins.origin_of_code(frame.f_globals, frame.f_code)


def _observe_library(frame: FrameType, fingerprint: Fingerprint) -> bool:
    """Check a call into a library. True if further calls of this code are of no interest.

    Flags, configs, paths and namespaces count as data, so what is done with them matters.
    """
    module = frame.f_globals.get("__name__", "")
    package = _origins.package_of(module)
    if module == insides.FLAGS_MODULE and frame.f_code.co_qualname.startswith("FlagValues."):
        _observe_flags(frame, fingerprint)
    elif package in configs.PACKAGES:
        _observe_config(frame, fingerprint)
    elif package == "argparse":
        _observe_namespace(frame, fingerprint)
    elif package == "pathlib":
        _observe_path(frame, fingerprint)
    else:
        return True
    return False


def _observe_flags(frame: FrameType, fingerprint: Fingerprint) -> None:
    """Reading one flag as an attribute is the only use of absl's flags that can be checked again."""
    caller = frame.f_back
    name = frame.f_code.co_name
    if name == "__getattr__" or caller is None:
        return
    if _origin(caller) is CodeOrigin.USER and not _is_one_way(frame):
        fingerprint.mark_uncacheable(f"{caller.f_code.co_qualname} calls {name} on absl's flags")


def _observe_namespace(frame: FrameType, fingerprint: Fingerprint) -> None:
    """These methods of `argparse.Namespace` read its attributes without naming them."""
    if frame.f_code.co_name not in ("__contains__", "__eq__", "__repr__"):
        return
    if not _is_cache_lookup(frame) and not _is_one_way(frame):
        fingerprint.on_reflection()


def _observe_path(frame: FrameType, fingerprint: Fingerprint) -> None:
    """Any public method of a path may read the file system, but for those that only give its text."""
    caller = frame.f_back
    name = frame.f_code.co_name
    if caller is None or _origin(caller) is CodeOrigin.LIBRARY or name in _PATH_TEXT_METHODS:
        return
    is_internal = _origins.package_of(caller.f_globals.get("__name__", "")) == "pathlib"
    if not is_internal and not name.startswith("_") and not _is_one_way(frame):
        path = frame.f_locals.get("self", "")
        fingerprint.mark_uncacheable(f"{caller.f_code.co_qualname} calls {name} on the file {path}")


def _observe_config(frame: FrameType, fingerprint: Fingerprint) -> None:
    """Reading an attribute is the one use of a config that the bytecode accounts for."""
    if frame.f_code.co_name in configs.OUTSIDE_READERS:
        fingerprint.mark_uncacheable(f"the step calls {frame.f_code.co_qualname}, whose input is outside the process")
    variable = configs.environment_variable(frame)
    if variable is not None:
        fingerprint.on_environment_read(variable)
    if fingerprint.reads_whole_configs:
        return
    # Only the outermost call counts: the library compares, iterates and copies for its own purposes.
    caller = frame.f_back
    while caller is not None and _origin(caller) is not CodeOrigin.USER:
        if _origins.package_of(caller.f_globals.get("__name__", "")) in configs.PACKAGES:
            return
        if _origin(caller) is CodeOrigin.LIBRARY:
            break
        caller = caller.f_back
    name = frame.f_code.co_name
    is_lookup = name in configs.LOOKUP_METHODS and caller is not None and _origin(caller) is CodeOrigin.LIBRARY
    if name not in configs.HARMLESS_METHODS and not is_lookup and not _is_one_way(frame):
        fingerprint.on_config_method()


def _is_cache_lookup(frame: FrameType | None) -> bool:
    """Whether a library is hashing or comparing static values to find cached work, which does not make them count."""
    is_lookup = False
    while frame is not None and (
        frame.f_code.co_name == "__hash__"
        or (frame.f_code.co_name == "__eq__" and (frame.f_code.co_filename == "<string>" or _is_argparse(frame)))
    ):
        is_lookup = True
        frame = frame.f_back
    return is_lookup and frame is not None and _origin(frame) is CodeOrigin.LIBRARY


def _is_argparse(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "argparse"


def _is_one_way(frame: FrameType | None) -> bool:
    """Whether the frame is part of logging, printing, importing, type checking or finalizing.

    Nothing comes back from those to the trace. The search ends at `perfkit.step`, which calls the user's function.
    """
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("perfkit.step"):
        code = frame.f_code
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_IMPORT_MODULES) or module in _ONE_WAY_MODULES or code.co_name == "__del__":
            return True
        if insides.only_checks_types(module, code.co_name):
            return True
        if code.co_name in ("write", "flush") and code.co_argcount:
            stream = frame.f_locals.get(code.co_varnames[0])
            if stream is sys.stdout or stream is sys.stderr:
                return True
        frame = frame.f_back
    return False
