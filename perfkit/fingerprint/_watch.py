"""Feeds a fingerprint with the code that a trace runs."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from perfkit._compat import configs, insides, python
from perfkit.fingerprint import _origins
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
    """For perfkit's own work in the middle of a trace, whose outcome it accounts for in another way."""
    before, _thread.is_unwatched = _thread.is_unwatched, True
    try:
        yield
    finally:
        _thread.is_unwatched = before


@contextlib.contextmanager
def watching(fingerprint: Fingerprint) -> Iterator[None]:
    """Trace inside this context, and inside `fresh_trace_caches`, so that no user code hides in JAX's caches."""
    entered: dict[int, CodeType] = {}  # The values keep the identities from being reused.
    library_code: dict[int, CodeType] = {}

    def observe(frame: FrameType) -> bool:
        code = frame.f_code
        if _thread.is_unwatched:
            return False
        if id(code) in entered:
            fingerprint.on_call(frame)
            return False
        if id(code) in library_code:
            return _observe_library(frame, fingerprint)
        if _origin(frame) is not CodeOrigin.USER:
            library_code[id(code)] = code
            fingerprint.on_library_run(code, frame.f_globals)
            return _observe_library(frame, fingerprint)
        if _is_cache_lookup(frame):
            return False
        is_reached = fingerprint.on_run(code)
        if not is_reached and fingerprint.doubt is None and not _is_one_way(frame):
            fingerprint.look_for_patches()
            is_reached = fingerprint.on_run(code)
            if not is_reached:
                fingerprint.cannot_vouch(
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
            fingerprint.cannot_vouch("a debugger or profiler kept perfkit from watching the trace; run without it")
    fingerprint.on_trace_end()


def _origin(frame: FrameType) -> CodeOrigin:
    return _origins.origin_of_code(frame.f_globals, frame.f_code)


def _observe_library(frame: FrameType, fingerprint: Fingerprint) -> bool:
    """Flags, paths and namespaces count as data, so what is done with them matters. True for all other code."""
    package = _origins.package_of(frame.f_globals.get("__name__", ""))
    caller, name = frame.f_back, frame.f_code.co_name
    if frame.f_globals.get("__name__") == insides.FLAGS_MODULE and frame.f_code.co_qualname.startswith("FlagValues."):
        if name != "__getattr__" and caller and _origin(caller) is CodeOrigin.USER and not _is_one_way(frame):
            fingerprint.cannot_vouch(f"{caller.f_code.co_qualname} calls {name} on absl's flags")
        return False
    if package in configs.PACKAGES:
        _observe_config(frame, fingerprint)
        return False
    if package not in ("argparse", "pathlib"):
        return True
    if package == "argparse":
        if name in ("__contains__", "__eq__", "__repr__") and not (_is_cache_lookup(frame) or _is_one_way(frame)):
            fingerprint.on_reflection()
    elif caller and _origin(caller) is not CodeOrigin.LIBRARY and name not in _PATH_TEXT_METHODS:
        is_internal = _origins.package_of(caller.f_globals.get("__name__", "")) == "pathlib"
        if not is_internal and not name.startswith("_") and not _is_one_way(frame):
            path = frame.f_locals.get("self", "")
            fingerprint.cannot_vouch(f"{caller.f_code.co_qualname} calls {name} on the file {path}")
    return False


def _observe_config(frame: FrameType, fingerprint: Fingerprint) -> None:
    """Reading an attribute is the one use of a config that the bytecode accounts for."""
    if frame.f_code.co_name in configs.OUTSIDE_READERS:
        fingerprint.cannot_vouch(f"the step calls {frame.f_code.co_qualname}, whose input is outside the process")
    if (variable := configs.environment_variable(frame)) is not None:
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
    """Libraries hash and compare static values to find cached work, which does not make the values count."""
    is_lookup = False
    while frame is not None and (
        frame.f_code.co_name == "__hash__"
        or (frame.f_code.co_name == "__eq__" and (frame.f_code.co_filename == "<string>" or _is_argparse(frame)))
    ):
        frame, is_lookup = frame.f_back, True
    return is_lookup and frame is not None and _origin(frame) is CodeOrigin.LIBRARY


def _is_argparse(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "argparse"


def _is_one_way(frame: FrameType | None) -> bool:
    """Whether the frame is part of logging, printing, importing, type checking or finalizing."""
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("perfkit.step"):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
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
