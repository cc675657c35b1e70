"""Each private name of JAX, jaxlib, Flax, Equinox and Orbax that perfkit uses, with what it assumes of that name.

A failure here after an upgrade names what changed. A scan of the source keeps the two tables complete.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from flax import linen, nnx
from jax.experimental import serialize_executable

import perfkit
from perfkit._compat import backends, insides, program_text
from perfkit._compat.orbax import ocp

PRIVATE_PATH = re.compile(r"(jax|flax|equinox|orbax)(\.\w+)*\._[a-zA-Z][\w.]*|jaxlib\.[a-z_]*[a-z](\.[\w.]+)?")
PRIVATE_ATTRIBUTE = re.compile(r"_[a-zA-Z]\w*[a-z0-9]")
PYTHONS = {"_asdict", "_current_frames", "_field_defaults", "_fields", "_getframe", "_make", "_replace"}
# In `_compat`: the files about Python, OmegaConf and Pydantic, and the other files' names that are not the libraries'.
OTHER_FILES = {"call_sites.py", "configs.py", "memory.py", "python.py"}
OTHER_NAMES = set(
    "_abc_impl _after_commit _deleter _deletion _get_dump _has_finalized _is_protocol _is_runtime_protocol _jitted "
    "_known _lock _logsumexp_impl _lru_list_elem _native _positions _primary_host _registered _write".split()
) | {"_read", "_sharding"}  # A key in a dictionary of ours, and a file's name.


def is_a(*types):
    return lambda value: isinstance(value, types)


def has(*names):
    return lambda value: all(hasattr(value, name) for name in names)


def takes(count, *keywords):
    """A function that accepts so many arguments by position, and these by keyword."""
    return lambda function: inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))


def is_setting(value):
    def check(setting):
        with setting(value):
            return setting.value == value

    return check


def is_rule_table(table):
    return isinstance(table, Mapping) and all(isinstance(key, jax.extend.core.Primitive) for key in table)


def is_called_by(transform):
    """A module that has a frame on the stack while `transform` runs a function."""

    def check(module):
        seen = []

        def function(x):
            seen.extend(frame.frame.f_globals is vars(module) for frame in inspect.stack(context=0))
            return x

        transform(function)(jnp.ones(1))
        return any(seen)

    return check


def is_effect(cls):
    return issubclass(cls, jax.extend.core.Effect)


def is_optional(check):
    return lambda value: value is None or check(value)


def holds_compile_args(lowering):
    keys = "all_args_info committed global_out_avals host_callbacks in_shardings keepalive kept_var_idx mut"
    wanted = {*keys.split(), "ordered_effects", "out_shardings", "unordered_effects"}
    return wanted <= lowering.compile_args.keys() and list(lowering.const_args) == []


# By private module, and by the name in it. An empty name is the module itself.
IMPORTED = {
    "equinox._config": {"": has("EQX_ON_ERROR")},
    "equinox._jit": {"": lambda module: type(eqx.filter_jit(abs)).__module__ == module.__name__},
    "equinox._module._flatten": {
        "": lambda module: jax.tree.structure(eqx.nn.Identity()).node_data()[1][0] is module.MISSING
    },
    "jax._src.array": {"ArrayImpl": lambda cls: type(jnp.ones(1)) is cls},
    "jax._src.cloud_tpu_init": {"": lambda module: "LIBTPU_INIT_ARGS" in inspect.getsource(module)},
    "jax._src.compilation_cache": {"_cache": is_optional(has("get", "put")), "get_executable_and_time": callable},
    "jax._src.config": {
        "": lambda module: any(isinstance(member, module.config_ext.Config) for member in vars(module).values()),
        "State": lambda cls: isinstance(jax.debug_nans, cls) and has("get_local", "set_local", "swap_local")(cls),
        "_check_vma": is_setting(True),
        "compilation_cache_expect_pgle": is_setting(True),
        "config_ext": lambda module: jax.debug_infs.get_local() is module.unset,
        "disable_jit": is_setting(True),
        "enable_compilation_cache": is_setting(False),
        "enable_pgle": is_setting(True),
        "mesh_context_manager": has("value"),
        "pgle_profiling_runs": is_setting(1000),
        "share_binary_between_hosts": is_setting(True),
        "trace_context": lambda context: hash(context()) == hash(context()),
        "trace_context_names": lambda names: "axis_env_state" in names(),
    },
    "jax._src.core": {
        "InternalMutableArrayEffect": is_effect,
        "NamedAxisEffect": is_effect,
        "get_axis_env": lambda get: dict(get().axis_sizes) == {},
        "trace_ctx": lambda context: jax.jit(lambda x: x._trace is context.trace)(1),
        "trace_state_clean": lambda is_clean: is_clean() and not jax.jit(lambda: is_clean())(),
    },
    "jax._src.custom_partitioning": {
        "_ShardingCallbackInfo": lambda cls: (
            {"partition", "static_args", "in_tree"} <= {*cls.__init__.__code__.co_names}
        )
    },
    "jax._src.dispatch": {
        "": lambda module: "copy_semantics" in inspect.signature(module._batched_device_put_impl).parameters,
        "ArrayCopySemantics": has("REUSE_INPUT"),
    },
    "jax._src.distributed": {"global_state": has("client", "preemption_sync_manager")},
    "jax._src.hardware_utils": {"has_visible_nvidia_gpu": takes(0), "num_available_tpu_chips_and_device_id": takes(0)},
    "jax._src.interpreters.ad": {
        "": is_called_by(jax.jacfwd),
        "fancy_transposes": is_rule_table,
        "linearize": takes(2, "has_aux", "is_vjp"),
        "primitive_linearizations": is_rule_table,
    },
    "jax._src.interpreters.batching": {"": is_called_by(jax.vmap)},
    "jax._src.interpreters.mlir": {
        "_lowerings": lambda table: callable(table[jax.lax.neg_p].rule),
        "_platform_specific_lowerings": lambda tables: is_rule_table(tables["cpu"]),
    },
    "jax._src.interpreters.partial_eval": {
        "const_fold_rules": is_rule_table,
        "custom_staging_rules": is_rule_table,
        "forwarding_rules": is_rule_table,
    },
    "jax._src.interpreters.pxla": {
        "JitGlobalCppCacheKeys": takes(0),
        "cc_shard_arg": takes(3),
        "is_default_layout": takes(3),
    },
    "jax._src.lib": {
        "_jax.pjit": callable,
        "cuda_versions": is_optional(has("cuda_runtime_get_version", "cudnn_get_version", "cublas_get_version")),
        "mosaic_gpu_dialect": is_optional(has("register_dialect")),
        "pytree.PyTreeRegistry": has("flatten", "register_node"),
        "tpu": has("register_dialect"),
        "triton.dialect": is_optional(has("register_dialect")),
        "xla_client.pjrt_plugin_initialized": callable,
        "xla_client.pjrt_plugin_loaded": lambda is_loaded: is_loaded("no such plugin") is False,
    },
    "jax._src.literals": {"TypedNdArray": has("dtype", "shape", "weak_type")},
    "jax._src.mesh": {"": has("get_concrete_mesh"), "get_concrete_mesh": lambda get: is_optional(has("empty"))(get())},
    "jax._src.monitoring": {"": lambda module: jax.monitoring.record_event.__globals__ is vars(module)},
    "jax._src.numpy.array_methods": {"": has("register_jax_array_methods")},
    "jax._src.pjit": {"_cpp_pjit": takes(2)},
    "jax._src.tree_util": {
        "_registry": lambda registry: registry[list].from_iter(*reversed(registry[list].to_iter([1]))) == [1],
        "dispatch_registry": lambda registry: registry.flatten({0: [1]})[0] == [1],
    },
    "jax._src.xla_bridge": {"backends_are_initialized": lambda started: jax.devices() and started() is True},
    "jaxlib.gpu_solver": {"initialize_hybrid_kernels": takes(0)},
    "jaxlib.lapack": {"_lapack": has("initialize")},
    "orbax.checkpoint._src.futures.synchronization": {
        "OperationIdGenerator.get_current_operation_id": lambda get: int(get()) >= 0,
        "OperationIdGenerator.next_operation_id": takes(0),
    },
    "orbax.checkpoint._src.metadata.array_metadata_store": {"Store": takes(0, "primary_host")},
    "orbax.checkpoint._src.serialization.jax_array_handlers": {
        "": lambda module: inspect.iscoroutinefunction(module._async_serialize_replica_slices)
    },
    "orbax.checkpoint._src.serialization.ocdbt_utils": {"get_process_index_for_subdir": takes(0, "use_ocdbt")},
    "orbax.checkpoint._src.serialization.tensorstore_utils": {
        "ArrayReadSpec": takes(3, "use_ocdbt", "raise_array_data_missing_error"),
        "build_array_write_spec": takes(
            0, "info", "arg", "global_shape", "local_shape", "dtype", "use_ocdbt", "process_index"
        ),
    },
    "orbax.checkpoint._src.serialization.types": {
        "ZstdCompression": lambda cls: cls(level=1).zarr3_codec()["name"] == "zstd"
    },
}

# By the path to an object in `Samples`, and by its attribute.
ATTRIBUTES = {
    "array": {
        "_arrays": lambda shards: [shard.shape for shard in shards] == [(2,)],
        "_committed": lambda committed: committed is False,
        "_fully_replicated_shard": lambda get: get().shape == (2,),
        "_replace_with": callable,
    },
    "array.sharding": {"_device_assignment": lambda devices: list(devices) == jax.devices()[:1]},
    "key": {"_base_array": lambda bits: bits.dtype == np.uint32},
    "key.dtype": {"_impl": lambda impl: impl.key_shape == (2,)},
    "tracer": {"_error_repr": takes(0), "_origin_msg": takes(0), "_trace": has("process_primitive")},
    "jitted": {
        "_fun": lambda function: function is jnp.negative,
        "_jit_info": has(
            *"compiler_options_kvs donate_argnames donate_argnums fun_signature fun_sourceinfo static_argnames "
            "static_argnums _replace".split()
        ),
    },
    "lowered": {
        "_in_types": is_optional(is_a(tuple)),
        "_lowering": holds_compile_args,
        "_out_types": is_optional(is_a(tuple)),
    },
    "lowered._lowering": {
        "_compiler_options_kvs": lambda options: options == (),
        "_device_list": is_optional(lambda devices: list(devices) == jax.devices()[:1]),
        "_platforms": lambda platforms: isinstance(platforms[0], str),
    },
    "compiled": {
        "_call": callable,
        "_executable": has("create_cpp_call", "in_avals"),
        "_params": has("const_args", "is_high"),
    },
    "compiled._call": {"_cache_miss": lambda run: "out_pytree_def" in run(jnp.ones(2))[1]._fields},
    "compiled._executable": {
        "_in_shardings": lambda shardings: isinstance(shardings[0], jax.sharding.Sharding),
        "_unloaded_executable": lambda unloaded: (
            dataclasses.is_dataclass(unloaded) and has("device_list", "host_callbacks", "keepalive", "load")(unloaded)
        ),
        "_xla_in_layouts": lambda layouts: len(layouts) == 1,
    },
    "serializer": {"_JaxPjrtPickler": has("dump"), "_JaxPjrtUnpickler": takes(3)},
    "jax_config": {"_value_holders": lambda holders: holders["jax_debug_nans"] is jax.debug_nans},
    "dispatch": {"_batched_device_put_impl": callable},
    "variable": {
        "_check_can_update": takes(0),
        "_new": lambda new: type(new(None, {})) is nnx.Param,
        "_raw_value": lambda value: value == 1.0,
        "_var_metadata": lambda metadata: {"eager_sharding", "hijax", "ref"} <= metadata.keys(),
    },
    "variablelib": {"_get_hijax_state": takes(1), "_new_hijax_from_variable": takes(1)},
    "module": {
        "_check_valid_context": takes(1),
        "_pytree__has_int_keys": lambda flag: flag is False,
        "_pytree__is_pytree": lambda flag: flag is True,
        "_pytree__nodes": lambda flags: flags["_pytree__state"] is True,
        "_pytree__state": lambda state: type(state) is nnx.pytreelib.PytreeState,
    },
    "module._pytree__nodes": {"_mapping": is_a(dict)},
    "module._pytree__state": {"_initializing": is_a(bool), "_is_setup": is_a(bool)},
    "state": {"_mapping": lambda entries: entries == {"a": 1}},
    "flax_config": {"_values": lambda values: "flax_filter_frames" in values},
    "linen_module": {"_global_interceptor_stack": lambda stack: tuple(stack) == ()},
    "manager": {
        "_add_checkpoint_info": takes(2),
        "_checkpoint_deleter": has("delete_steps"),
        "_checkpoints": has("delete_if", "__iter__"),
        "_finalize": takes(2),
        "_finalize_checkpoint": takes(1),
        "_finalize_thread": lambda thread: thread.get() is None,
        "_get_old_steps_to_remove": lambda get: get() == [],
        "_get_read_step_directory": takes(2),
        "_get_write_step_directory": takes(2),
        "_load_checkpoint_infos": takes(0, "skip_metadata_read"),
        "_options": has("atomicity_options", "temporary_path_class"),
        "_preservation_policy": has("should_preserve"),
        "_step_name_format": has("find_all"),
    },
    "handler": {"_handler_impl": is_a(ocp.BasePyTreeCheckpointHandler)},
    "handler._handler_impl": {
        "_array_metadata_store": is_optional(has("set_primary_host")),
        "_type_handler_registry": has("get"),
    },
    "numpy_handler": {"_background_serialize": takes(3), "_open_and_write": takes(3)},
    "array_handlers": {"_async_serialize_replica_slices": inspect.iscoroutinefunction},
    "path": {"_backend": has("exists", "listdir")},
}


class Samples:
    """One object of each kind whose private attributes perfkit uses."""

    def __init__(self, manager):
        self.array = jnp.ones(2)
        self.key = jax.random.key(0)
        jax.eval_shape(lambda x: setattr(self, "tracer", x), 1.0)
        self.jitted = jax.jit(jnp.negative)
        self.lowered = self.jitted.lower(self.array)
        self.compiled = self.lowered.compile()
        self.compiled(self.array)
        self.serializer = serialize_executable
        self.jax_config = jax.config
        self.dispatch = pkgutil.resolve_name("jax._src.dispatch")
        self.variable = nnx.Param(1.0)
        self.variablelib = nnx.variablelib
        self.module = nnx.Dropout(0.5)
        self.state = nnx.State({"a": 1})
        self.flax_config = pkgutil.resolve_name("flax.configurations:config")
        self.linen_module = linen.module
        self.manager = manager
        self.handler = ocp.PyTreeCheckpointHandler()
        self.numpy_handler = ocp.type_handlers.NumpyHandler()
        self.array_handlers = pkgutil.resolve_name("orbax.checkpoint._src.serialization.jax_array_handlers")
        self.path = epath.Path(".")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with ocp.CheckpointManager(tmp_path_factory.mktemp("steps")) as manager:
        yield Samples(manager)


def rows(table):
    for owner, checks in table.items():
        for name, check in checks.items():
            yield f"{owner}.{name}".rstrip("."), check


@pytest.mark.parametrize("path", dict(rows(IMPORTED)))
def test_a_private_import_is_as_perfkit_assumes(path):
    check = dict(rows(IMPORTED))[path]
    assert check(pkgutil.resolve_name(path)), f"{path} has changed; see its uses in perfkit/_compat"


@pytest.mark.parametrize("path", dict(rows(ATTRIBUTES)))
def test_a_private_attribute_is_as_perfkit_assumes(path, samples):
    check = dict(rows(ATTRIBUTES))[path]
    assert check(functools.reduce(getattr, path.split("."), samples)), (
        f"{path} has changed; see its uses in perfkit/_compat"
    )


def test_the_program_that_checks_flags_finds_its_names_in_jaxlib():
    exec(backends._PARSE_FLAGS, {})


def test_the_public_mlir_bindings_read_a_kernels_bytes():
    assert program_text._bytes_of('"ML\\EFR"') == b"ML\xefR"
    assert program_text._kernel_digest(b"no bytecode") == hashlib.sha256(b"no bytecode").hexdigest()


def test_the_public_tables_of_rules_are_the_ones_that_jax_reads():
    private = {}
    for name in "ad", "batching", "partial_eval":
        private.update(
            {id(value): value for value in vars(pkgutil.resolve_name(f"jax._src.interpreters.{name}")).values()}
        )
    assert all(id(table) in private for table in insides.rule_tables())


def private_paths(tree):
    """What a file imports from private modules, or names in a string. For a module, the names that it takes from it."""
    found = set()
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(node.value)
        elif isinstance(node, ast.Attribute) and node.attr == "_src":
            found.add(ast.unparse(node))
    attribute_of = {node.value: node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and PRIVATE_PATH.fullmatch(imported.get(node.id, "")):
            found.add(f"{imported[node.id]}.{attribute_of.get(node, '')}".rstrip("."))
    return {path for path in found if PRIVATE_PATH.fullmatch(path)}


def private_attributes(tree):
    """The underscore names that a file reads or sets on objects, spells in a string, or gives to methods."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.islower():
            found.add(node.value)
        elif isinstance(node, ast.ClassDef):
            found.update(
                member.name for member in node.body if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            )
    found -= {path.rpartition(".")[2] for path in private_paths(tree)}
    return set(filter(PRIVATE_ATTRIBUTE.fullmatch, found)) - PYTHONS - OTHER_NAMES


@pytest.fixture(scope="module")
def sources():
    root = Path(perfkit.__file__).parent
    return {path.relative_to(root): ast.parse(path.read_text()) for path in root.rglob("*.py")}


def test_the_tables_list_exactly_the_private_names_in_compat(sources):
    paths = set()
    attributes = set()
    for file, tree in sources.items():
        if file.parts[0] == "_compat":
            paths |= private_paths(tree)
            if file.name not in OTHER_FILES:
                attributes |= private_attributes(tree)
    advice = "use a public name, or keep the table in this file in step with perfkit/_compat"
    assert paths == dict(rows(IMPORTED)).keys(), advice
    assert attributes == {path.rpartition(".")[2] for path, _ in rows(ATTRIBUTES)}, advice


def test_no_private_name_is_used_outside_compat(sources):
    found = set()
    read = set()
    own = set(PYTHONS)
    for file, tree in sources.items():
        if file.parts[0] == "_compat":
            continue
        found.update((str(file), path) for path in private_paths(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                read.add((str(file), node.attr))
            elif isinstance(node, ast.Attribute):
                own.add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
    found.update((file, name) for file, name in read if PRIVATE_ATTRIBUTE.fullmatch(name) and name not in own)
    assert not found, "move these into perfkit/_compat"
