"""The parts of library objects, and the libraries' ambient state, that can shape a program.

A fingerprint reads most objects through their attributes. These are the ones that keep what matters elsewhere:
jitted and cached functions, flags, type checkers' wrappers, JAX's tables of rules, and global settings.
"""

import abc
import functools
import gc
import inspect
import logging
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import jax
from jax._src import tree_util
from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import mlir
from jax._src.interpreters import partial_eval as private_partial_eval
from jax.interpreters import ad, batching, partial_eval

from perfkit._compat import configs

_LRU_CACHE = type(functools.cache(len))
FLAGS_MODULE = "absl.flags._flagvalues"
ARRAY_METHODS_MODULE = "jax._src.numpy.array_methods"  # It gives tracers their operators and methods.
MONITORING_MODULE = "jax._src.monitoring"
LOGGER_SETTINGS = ("level", "disabled", "propagate")
TYPE_CHECKERS = frozenset({"beartype", "jaxtyping"})
_TYPE_QUERIES = (("jaxtyping._decorator", "jaxtyped"), ("omegaconf._utils", "is_attr_class"))
_ADDRESS = re.compile(r"0x[0-9a-f]+")

# Bookkeeping that no program depends on, or settings that are matched elsewhere.
INERT_TYPES = frozenset(
    {
        "flax.nnx.tracers.TraceState",
        "flax.core.lift.TransformContext",
        "flax.configurations.Config",
        "_abc._abc_data",
        "pydantic_core._pydantic_core.PydanticUndefinedType",
    }
)


def parts(value: Any, type_name: str) -> Any:
    """What stands for `value`, where its attributes would say too little or too much. Otherwise None."""
    if type_name.endswith(".PjitFunction") and hasattr(value, "_jit_info"):
        added = {name: held for name, held in vars(value).items() if not name.startswith("__") and name != "_jit_info"}
        return added, value._jit_info._replace(fun_sourceinfo="", fun_signature=None)
    if type(value) is _LRU_CACHE:
        # The results that it remembers, which the function alone would not reproduce.
        hidden = [
            part for part in gc.get_referents(value) if part is not value.__dict__ and not _is_lru_machinery(part)
        ]
        return value.__wrapped__, hidden
    if type_name == "flax.ids.FlaxId":  # A serial number. Only which modules share one matters.
        return ()
    if type_name == f"{FLAGS_MODULE}.FlagHolder":
        return value.name, value.value, value.present
    return None


def _is_lru_machinery(part: Any) -> bool:
    """A bounded cache lists its keys and results directly, and again inside a dictionary of list elements."""
    if type(part) is dict:
        return any(type(item).__name__ == "_lru_list_elem" for item in part.values())
    return isinstance(part, type) and part.__module__ == "functools"


def is_flags(value: Any) -> bool:
    """Whether it is absl's `FLAGS`, or another set of flags."""
    return (type(value).__module__, type(value).__name__) == (FLAGS_MODULE, "FlagValues")


def settings_of(value: Any) -> dict[str, Any] | None:
    """The settings of `jax.config`, flags or a logger, which matter only when asked for by name. Otherwise None."""
    if value is jax.config:
        borrowed = {"jax_pgle_profiling_runs": None, "jax_enable_pgle": None}  # By `fresh_trace_caches`.
        values = {**jax.config.values, **borrowed}
        return {**values, **dict.fromkeys(("read", "_read", "values"), values)}
    if is_flags(value):
        return {name: value[name].value for name in value}
    if issubclass(type(value), logging.Logger):
        return {name: getattr(value, name) for name in (*LOGGER_SETTINGS, "name")}
    return None


def option(config: Any, name: Any) -> tuple[Any] | None:
    """The value of one absl flag, `ConfigDict` entry or OmegaConf node, if `config` is such an object and has it.

    The value comes in a tuple, as it may itself be None.
    """
    if is_flags(config) and name in config:
        return (config[name].value,)
    entries = configs.entries(config)
    if entries is None:
        if type(config).__module__ != "ml_collections.config_dict.config_dict" or not hasattr(type(config), "to_dict"):
            return None
        entries = config
    if name in entries and not hasattr(type(config), str(name)):  # A method hides an entry of its name.
        return (entries[name],)
    return None


def registered_subclasses(cls: type) -> list[str]:
    """The names of the classes that `ABCMeta.register` has added."""
    if "_abc_impl" not in vars(cls):
        return []
    registered = [reference() for reference in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
    return sorted(f"{other.__module__}.{other.__qualname__}" for other in registered if other is not None)


def is_protocol(cls: type) -> bool:
    """Whether the class is itself a `typing.Protocol`."""
    return bool(vars(cls).get("_is_protocol"))


def protocol_members(cls: type) -> list[str]:
    """The attributes that `isinstance` looks for, if `cls` is a protocol. Special methods always count."""
    if not is_protocol(cls):
        return []
    names: set[str] = set()
    for base in filter(is_protocol, cls.__mro__):
        names.update(vars(base), inspect.get_annotations(base))
    names -= {"_abc_impl", "_is_protocol", "_is_runtime_protocol"}
    return sorted(name for name in names if not name.startswith("__"))


def rule_tables() -> list[Mapping[Any, Any]]:
    """JAX's rules for transforming a primitive, each by primitive."""
    return [
        ad.primitive_jvps,
        private_ad.primitive_linearizations,
        ad.primitive_transposes,
        private_ad.fancy_transposes,
        batching.fancy_primitive_batchers,
        private_partial_eval.const_fold_rules,
        partial_eval.custom_partial_eval_rules,
        private_partial_eval.custom_staging_rules,
        partial_eval.dce_rules,
        private_partial_eval.forwarding_rules,
        partial_eval.partial_eval_jaxpr_custom_rules,
    ]


def lowering_tables() -> dict[str, Mapping[Any, Any]]:
    """JAX's tables of lowering rules, by platform."""
    return {"any platform": mlir._lowerings, **dict(sorted(mlir._platform_specific_lowerings.items()))}


def lowerings(primitive: Any, tables: Mapping[str, Mapping[Any, Any]]) -> dict[str, Any]:
    """The primitive's lowering rules, by platform."""
    return {platform: table[primitive].rule for platform, table in tables.items() if primitive in table}


def is_generated_by_library(code: types.CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether it is a flatten function that Equinox wrote, or a check that a type checker wrote."""
    file = code.co_filename
    if file.startswith(("<generated_", "<@beartype")):
        return True
    # jaxtyping has the checker wrap an empty function, whose annotations are the globals T0, T1 and so on.
    return file == "<string>" and not code.co_names and "T0" in namespace and "default0" in namespace


def only_checks_types(module: str, function: str) -> bool:
    """Whether the function only inspects types.

    jaxtyping evaluates annotations and the names of axes, and OmegaConf asks attrs about each value's class.
    """
    return module == "jaxtyping._array_types" or (module, function) in _TYPE_QUERIES


def type_checked(function: types.FunctionType) -> tuple[Any, ...] | None:
    """If it is jaxtyping's or beartype's wrapper: the function inside, and what is checked.

    The rest of such a wrapper can only raise an error.
    """
    code = function.__code__
    if code.co_filename.startswith("<@beartype"):
        inner = function.__wrapped__  # type: ignore[attr-defined]
    elif function.__globals__.get("__name__") == "jaxtyping._decorator" and code.co_name == "wrapped_fn":
        inner = (function.__closure__ or ())[code.co_freevars.index("fn")].cell_contents
    else:
        return None
    return inner, _ADDRESS.sub("", repr(getattr(inner, "__annotations__", None)))


def pytree_functions(cls: type) -> tuple[Any, Any] | None:
    """How `cls` is flattened and unflattened, if it is registered as a pytree."""
    entry = tree_util._registry.get(cls)
    if entry is None:
        return None
    return entry.to_iter, entry.from_iter


def ambient_state(package: str) -> dict[str, Any]:
    """The settings of an imported library that change what it traces."""
    if package == "flax":
        return _flax_state()
    if package == "equinox":
        return {name: value for name, value in vars(sys.modules["equinox._config"]).items() if name.isupper()}
    if package == "jaxtyping":
        return dict(vars(sys.modules["jaxtyping._config"].config))
    return {}


def _flax_state() -> dict[str, Any]:
    state = dict(sys.modules["flax.configurations"].config._values)
    state["logical axis rules"] = sys.modules["flax.core.spmd"].get_logical_axis_rules()
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None:
        state["nnx_graph_mode"] = nnx.set_graph_mode.current_value()
        state["nnx_graph_updates"] = nnx.set_graph_updates.current_value()
        state["flax_always_shard_variable"] = nnx.using_eager_sharding()
        state["variable defaults"] = dict(nnx.var_defaults())
    linen = sys.modules.get("flax.linen.module")
    if linen is not None:
        interceptors = tuple(linen._global_interceptor_stack)
        if interceptors:
            state["method interceptors"] = interceptors
    return {name: value for name, value in state.items() if value is not None}
