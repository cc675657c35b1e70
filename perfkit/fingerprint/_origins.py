"""Whose code is whose, and what a trace may touch and still be skipped next time.

Library code is matched as a whole and is not looked into. Everything else counts as user code,
installed or not, and is fingerprinted as it runs.
"""

import enum
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from types import CodeType
from typing import Any

from perfkit._compat import insides

# Given the same files and ambient state, these trace the same program from the same arguments.
LIBRARIES = frozenset(
    "absl annotated_types beartype chex diffrax einops equinox flax jax jax_plugins jaxlib jaxtyping lineax "
    "ml_collections ml_dtypes numpy omegaconf opt_einsum optax optimistix perfkit pydantic pydantic_core scipy "
    "treescope typing_extensions typing_inspection wadler_lindig".split()
)
# The parts of them that read files, clocks, other processes or global random state.
_IMPURE_LIBRARY_NAMES = re.compile(
    r"""numpy\.(random|ctypeslib|testing)\b
    | scipy\.(?!special\b|linalg\b|signal\b|fft\b|constants\b)
    | flax\.(io|training\.checkpoints)\b
    | jax\.(_src\.)?(distributed|clusters|experimental\.multihost_utils|experimental\.array_serialization)\b
    | absl\.(?!logging(\.(debug|info|warn|warning|error|fatal|exception|v?log|log_\w+))?$)
    | pydantic\.(v1|types|networks)\b
    | perfkit\.(cache|checkpoint|weights|load_weights)\b
    | .*\.(load|loadtxt|genfromtxt|fromfile|fromregex|memmap|open_memmap|DataSource|datetime64|live_arrays
          |get_printoptions|tree_deserialise_leaves|default_deserialise_filter_spec|GetKey)$""",
    re.VERBOSE,
)
SEEDED_GENERATORS = (("random", "default_rng"), ("random", "RandomState"))

_PURE_MODULES = frozenset(
    "abc bisect builtins cmath collections collections_abc contextlib copy dataclasses enum fractions functools "
    "hashlib heapq itertools json keyword logging math numbers operator pathlib pprint re reprlib statistics string "
    "struct textwrap types typing warnings zlib".split()
)
_PURE_NAMES = frozenset({"argparse.Namespace", "inspect._empty"})
_IMPURE_NAMES = frozenset(
    "__import__ breakpoint compile eval exec get_type_hints globals hash help id input open".split()
)

# These read attributes whose names the bytecode does not show.
REFLECTIVE_NAMES = frozenset(
    "builtins.dir builtins.getattr builtins.hasattr builtins.vars dataclasses.asdict dataclasses.astuple "
    "dataclasses.fields operator.attrgetter operator.methodcaller pprint.pformat".split()
)
REFLECTIVE_ATTRIBUTES = frozenset(
    "__dict__ __getattribute__ __getstate__ __reduce__ __reduce_ex__ __dataclass_fields__".split()
)
# These reach values that no fingerprint holds.
UNCHECKABLE_ATTRIBUTES = frozenset(
    "__annotations__ __builtins__ __closure__ __code__ __defaults__ __doc__ __globals__ __kwdefaults__ __subclasses__ "
    "cache_info f_back f_globals f_locals getEffectiveLevel isEnabledFor isatty "
    "memory_stats now today unsafe_buffer_pointer utcnow".split()
)
# Methods of paths and of absl's flags that a watch would notice. In code that runs unwatched, the name must do.
WATCHED_METHODS = frozenset(
    "exists flag_values_dict get_flag_value glob is_dir is_file iterdir open read_bytes read_text rglob stat".split()
)
# Members of classes and modules that describe them, or that Python fills in on demand.
CLASS_MACHINERY = frozenset(
    "__abstractmethods__ __annotate_func__ __annotations__ __annotations_cache__ __dataclass_params__ __dict__ "
    "__firstlineno__ __orig_bases__ __parameters__ __signature__ __slotnames__ __static_attributes__ __weakref__ "
    "__builtins__ __cached__ __loader__ __spec__ __protocol_attrs__ __non_callable_proto_members__ "
    "__warningregistry__".split()
)
# These tell one process from another.
RANK_NAMES = frozenset("process_index host_id local_devices local_mesh addressable_devices".split())
# What Python or a library may read from a user's object without the user's code naming it.
DUCK_ATTRIBUTES = frozenset(
    "_field_defaults _fields _member_map_ dtype init ndim shape sharding size update weak_type".split()
)


_STANDARD_LIBRARY = tuple({sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), sys.base_exec_prefix})


class CodeOrigin(enum.Enum):
    """Whose code it is: one of `LIBRARIES`, Python's standard library, or anyone else's."""

    LIBRARY = enum.auto()
    PYTHON = enum.auto()
    USER = enum.auto()


def package_of(module: str) -> str:
    """The top-level package of a dotted name."""
    return module.partition(".")[0]


def is_installed(file: str) -> bool:
    """Whether the file is in a folder of installed packages."""
    return "site-packages" in file or "dist-packages" in file


def origin_of_module(name: Any) -> CodeOrigin:
    """Whose code the module of this name is. Anything but a string counts as the user's."""
    if not isinstance(name, str):
        return CodeOrigin.USER
    package = package_of(name)
    if package not in LIBRARIES and package not in sys.stdlib_module_names:
        if name.startswith("namedtuple_"):  # The globals of the methods that Python writes for a named tuple.
            return CodeOrigin.PYTHON
        return CodeOrigin.USER
    return origin_of_file(name, _file_of(name) or _file_of(package))


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")


def origin_of_file(module: Any, file: str | None) -> CodeOrigin:
    """Whose code a file is that was loaded as `module`.

    Any file can be loaded under a library's name, and a user's `code.py` has the name of a standard module.
    """
    if not isinstance(module, str):
        return CodeOrigin.USER
    package = package_of(module)
    return _origin_of_file(package, _file_of(package), file)


@functools.cache
def _origin_of_file(package: str, package_file: str | None, file: str | None) -> CodeOrigin:
    if package in LIBRARIES:
        if _belongs_to_library(package, package_file, file):
            return CodeOrigin.LIBRARY
    elif package in sys.stdlib_module_names:
        if file is None or file.startswith("<frozen "):
            return CodeOrigin.PYTHON
        if file.startswith(_STANDARD_LIBRARY) and not is_installed(file):
            return CodeOrigin.PYTHON
    return CodeOrigin.USER


def _belongs_to_library(package: str, package_file: str | None, file: str | None) -> bool:
    if file is None:  # It is not imported yet, or is a namespace package, or was made by hand.
        return package not in sys.modules or hasattr(sys.modules[package], "__path__")
    if package_file is None:
        return f"{os.sep}{package}{os.sep}" in file
    folder, name = os.path.split(package_file)
    if name.startswith("__init__.") and os.path.basename(folder) == package:
        return file.startswith(folder + os.sep)
    return file == package_file and is_installed(file) and name == f"{package}.py"


def origin_of_code(namespace: Mapping[str, Any], code: CodeType) -> CodeOrigin:
    """Whose code it is, by its globals and file: `functools.wraps` rewrites a function's `__module__`."""
    module = namespace.get("__name__")
    if insides.is_generated_by_library(code, namespace):
        return CodeOrigin.LIBRARY
    if code.co_qualname.startswith("__create_fn__.") or str(module).startswith("namedtuple_"):
        return origin_of_module(module)  # Python wrote it, for a dataclass or a named tuple of that module.
    origin = origin_of_file(module, code.co_filename)
    if origin is CodeOrigin.LIBRARY and getattr(sys.modules.get(str(module)), "__dict__", None) is not namespace:
        return CodeOrigin.USER  # A second copy, whose variables nothing else describes.
    return origin


def is_pure(module: str, name: str = "") -> bool:
    """Whether a module of Python's or of a library's, or a name in it, gives the same results in every process."""
    package = package_of(module)
    if package in LIBRARIES:
        qualified = f"{module}.{name}" if name else module
        return not _IMPURE_LIBRARY_NAMES.match(qualified)
    if module in ("builtins", "typing"):
        return name not in _IMPURE_NAMES
    if f"{module}.{name}" in _PURE_NAMES:
        return True
    return package.lstrip("_") in _PURE_MODULES or package.startswith("namedtuple_")
