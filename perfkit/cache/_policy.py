"""Whose code is whose, and what a trace may touch and still be skipped next time.

Library code is matched as a whole and is not looked into. Everything else counts as user code,
installed or not, and is fingerprinted as it runs.
"""

import enum
import functools
import re
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

# Given the same files and ambient state, these trace the same program from the same arguments.
LIBRARIES = frozenset(
    "absl chex einops equinox flax jax jax_plugins jaxlib jaxtyping ml_collections ml_dtypes numpy opt_einsum "
    "optax perfkit scipy treescope typing_extensions wadler_lindig".split()
)
# The parts of them that read files, clocks, other processes or global random state.
_IMPURE_LIBRARY_NAMES = re.compile(
    r"""numpy\.(random|ctypeslib|testing)\b
    | scipy\.(?!special\b|linalg\b|signal\b|fft\b|constants\b)
    | flax\.(io|training\.checkpoints)\b
    | jax\.(_src\.)?(distributed|clusters|experimental\.multihost_utils|experimental\.array_serialization)\b
    | absl\.(?!logging(\.(debug|info|warn|warning|error|fatal|exception|v?log|log_\w+))?$)
    | perfkit\.(cache|checkpoint)\b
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
# These tell one process from another.
RANK_NAMES = frozenset("process_index host_id local_devices local_mesh addressable_devices".split())
# What Python or a library may read from a user's object without the user's code naming it.
DUCK_ATTRIBUTES = frozenset(
    "_field_defaults _fields _member_map_ dtype init ndim shape sharding size update weak_type".split()
)


class Origin(enum.Enum):
    LIBRARY = enum.auto()
    PYTHON = enum.auto()
    USER = enum.auto()


_STANDARD_LIBRARY = tuple({sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), sys.base_exec_prefix})


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def origin_of_module(name: Any) -> Origin:
    if not isinstance(name, str):
        return Origin.USER
    package = package_of(name)
    if package in LIBRARIES:
        return Origin.LIBRARY
    if package in sys.stdlib_module_names:
        return _origin_of_file(getattr(sys.modules.get(package), "__file__", None))
    return Origin.PYTHON if name.startswith("namedtuple_") else Origin.USER


@functools.cache
def _origin_of_file(file: str | None) -> Origin:
    """A user's `code.py` or `profile.py` can have the name of a standard module."""
    is_standard = file is None or (file.startswith(_STANDARD_LIBRARY) and not is_installed(file))
    return Origin.PYTHON if is_standard else Origin.USER


def origin_of_code(namespace: Mapping[str, Any], filename: str) -> Origin:
    """By the code's globals: `functools.wraps` rewrites a function's `__module__`."""
    if filename.startswith("<generated_"):  # Equinox writes each module's flatten functions.
        return Origin.LIBRARY
    return origin_of_module(namespace.get("__name__"))


def is_pure(module: str, name: str = "") -> bool:
    """Whether a module of Python's or of a library's, or a name in it, gives the same results in every process."""
    package = package_of(module)
    if package in LIBRARIES:
        return not _IMPURE_LIBRARY_NAMES.match(f"{module}.{name}" if name else module)
    if module in ("builtins", "typing"):
        return name not in _IMPURE_NAMES
    return (
        f"{module}.{name}" in _PURE_NAMES or package.lstrip("_") in _PURE_MODULES or package.startswith("namedtuple_")
    )
