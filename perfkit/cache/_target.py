"""The target: where an executable runs, as two tables of names for people and exact descriptions.

`target_hardware` has what must match before an executable may even be loaded: versions, devices, instruction sets and
XLA's flags. `target_settings` has those of JAX's options that can shape a program.
"""

import enum
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from perfkit._compat import backends
from perfkit._text import hash_text

# Settings that shape no program. Any other, such as one that a later JAX adds, is part of the target.
_IRRELEVANT_SETTINGS = re.compile(
    r"""jax_(compilation_cache|persistent_cache|enable_compilation_cache|raise_persistent|share_binary
    |log_|logging_|debug_log|distributed_|explain_|dump_ir|include_debug_info|pprint_|compiler_detailed
    |captured_constants|traceback_|tracer_error|include_full_tracebacks|hlo_source_file|source_url|send_traceback
    |transfer_guard|array_garbage|thread_guard|no_tracing|check_tracer_leaks|check_proxy|mtls_|cross_host_
    |platforms$|platform_name|num_cpu_devices|\w+_visible_devices|cpu_get_|enable_preemption|enable_recoverability
    |enable_pgle|pgle_aggregation)""",
    re.VERBOSE,
)
# Instruction sets, as opposed to the flags that vary with the kernel, the hypervisor and the microcode.
_X86_INSTRUCTIONS = re.compile(
    r"3dnow|abm|adx|aes|amx|apx|avx|bmi|clflushopt|clwb|cmov|cx\d|f16c|fma|gfni|lahf|mmx|mov|pclmul|pni|popcnt"
    r"|sha|ss+e|tbm|vaes|vpclmul|xop"
)
_TPU_PLUGIN = re.compile("libtpu")
_OTHER_PLUGIN = re.compile(r"jax[-_].*[-_](plugin|pjrt)")
_FRAMEWORK_NOTES = re.compile(r"ml_framework_\w+:[^;]*;?")  # JAX adds these on a machine with TPUs.
_FLAG = re.compile(r"""([^\s=]+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_DUMP_FLAG = re.compile(r"--xla_(\w+_)?(dump_|enable_dumping)")
_PROFILES_FLAG = "--xla_gpu_pgle_profile_file_or_directory_path"
_FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")

_flags_at_start: dict[str, str] = {}  # By variable, for those that were changed after XLA had read them.
_unattached_facts: dict[Any, dict[str, str]] = {}  # By client.


# Hardware


def target_hardware(platforms: Iterable[str] = (), unattached: Any = None) -> dict[str, str]:
    """What must match before an executable may even be loaded. `platforms` adds to the default one.

    Given a device that is not attached, it is what the machine that has this device will find.
    """
    if unattached is None:
        devices = {name: jax.devices(name) for name in sorted({jax.default_backend(), *platforms})}
        process_count = jax.process_count()
        facts = {}
    else:
        devices = {unattached.platform: unattached.client.devices()}
        process_count = len({device.process_index for device in devices[unattached.platform]})
        facts = _unattached_facts.get(unattached.client, {})

    hardware = {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
    for name in devices:
        hardware.update(_describe_platform(name, devices[name]))
    hardware["processes"] = str(process_count)
    for variable in _FLAG_VARIABLES:
        if not any(name.startswith(variable) for name in facts):
            text = _flags_at_start.get(variable, os.environ.get(variable, ""))
            hardware.update(target_flags(variable, text))
    if "cpu" not in devices:
        hardware.pop("XLA_FLAGS --xla_force_host_platform_device_count", None)
    hardware.update(facts)
    return hardware


def hardware_for(platform_name: str) -> dict[str, str]:
    """`target_hardware` for a stored executable's platform, which this machine may lack."""
    try:
        return target_hardware([platform_name])
    except RuntimeError:  # JAX has no such backend, so the result matches no executable for it.
        return target_hardware()


def describe_unattached(device: Any, facts: dict[str, str]) -> None:
    """Supply the parts of the target that a device that is not attached does not know itself."""
    _unattached_facts[device.client] = facts


@functools.cache
def cpu_features() -> str:
    """The system, the architecture and the processor's instruction sets.

    XLA loads code for instructions that the processor lacks, and calls every processor "cpu".
    """
    features = _features_in_cpuinfo()
    if features is None:
        extensions = np.show_config(mode="dicts")["SIMD Extensions"]
        features = [platform.processor(), *extensions.get("baseline", ()), *extensions.get("found", ())]
    return " ".join([platform.system(), platform.machine(), *sorted(features)])


def _features_in_cpuinfo() -> list[str] | None:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return None
    line = re.search(r"^(flags|Features)\s*:(.*)$", cpuinfo.read_text(), re.MULTILINE)
    if line is None:
        return None
    heading, names = line.groups()
    if heading == "Features":  # Arm.
        return names.split()
    return [name for name in names.split() if _X86_INSTRUCTIONS.match(name)]


def _describe_platform(name: str, devices: list[Any]) -> dict[str, str]:
    kinds = Counter(device.device_kind for device in devices)
    description = {
        f"{name} devices": ", ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items())),
        # Only a client that has devices starts its version with the name of the plugins' interface.
        f"{name} runtime": devices[0].client.platform_version.removeprefix("PJRT C API\n"),
    }
    if name == "cpu":
        description["CPU features"] = cpu_features()
        return description
    description["plugins"] = _plugins(name)
    description[f"{name} topology"] = str([_position(device) for device in devices])
    description[f"{name} capability"] = str(getattr(devices[0], "compute_capability", None))
    if name == "gpu":
        description.update(backends.cuda_library_versions())
    return description


def _position(device: Any) -> list[Any]:
    """Where a device is in its topology, with 0 for what it does not say."""
    return [getattr(device, name, None) or 0 for name in ("coords", "core_on_chip", "slice_index")]


@functools.cache
def _plugins(platform_name: str) -> str:
    plugin = _TPU_PLUGIN if platform_name == "tpu" else _OTHER_PLUGIN
    installed = {f"{package.name} {package.version}" for package in importlib.metadata.distributions()}
    return ", ".join(sorted(package for package in installed if plugin.match(package)))


# XLA's flags


def target_flags(variable: str, text: str) -> dict[str, str]:
    """The flags in a variable's `text` that can shape an executable. One that names a file counts by its contents."""
    stripped = text.strip()
    if stripped and not stripped.startswith("-") and os.path.isfile(stripped):
        text = Path(stripped).read_text(errors="replace")  # XLA then reads its flags from there.
    flags = {}
    for name, value in _FLAG.findall(text):
        if not _DUMP_FLAG.match(name):
            flags[f"{variable} {name}"] = _describe_flag(name, value.strip("\"'"))
    return flags


def keep_target_flags(variable: str) -> None:
    """Keep a variable's present flags in the target. Call it before a change that comes too late for XLA."""
    _flags_at_start.setdefault(variable, os.environ.get(variable, ""))


def _describe_flag(name: str, value: str) -> str:
    if not value:
        return "true"
    if name == _PROFILES_FLAG and os.path.isdir(value):
        profiles = sorted(Path(value).glob("*.pb*"))
        return hash_text(str([(file.name, _describe_file(str(file))) for file in profiles]))
    contents = _describe_file(value)
    if contents is None:
        return value
    return contents


def _describe_file(path: str) -> str | None:
    """None if it is no file. The name is left out, since a job's files need not be in one place on every machine."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return f"a file with the SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"
    except OSError as error:
        return f"{path} ({error.strerror})"


# JAX's options


def target_settings() -> dict[str, str]:
    """The options of JAX that can shape a program, as this thread sees them."""
    settings = {}
    for name, value in jax.config.values.items():
        if not _IRRELEVANT_SETTINGS.match(name):
            settings[name] = _describe_setting(value)
    client_options = settings.get("jax_pjrt_client_create_options")
    if client_options is not None:
        settings["jax_pjrt_client_create_options"] = _FRAMEWORK_NOTES.sub("", client_options) or "None"
    return settings


def _describe_setting(value: Any) -> str:
    if isinstance(value, jax.Device):
        return f"{value.platform}:{value.id}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe_setting, value)))
    if isinstance(value, enum.Enum):
        return value.name
    return str(value)
