"""Where an executable runs."""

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
_PLUGINS = {"tpu": re.compile("libtpu"), "other": re.compile(r"jax[-_].*[-_](plugin|pjrt)")}
_FRAMEWORK_NOTES = re.compile(r"ml_framework_\w+:[^;]*;?")  # JAX adds these on a machine with TPUs.
_FLAG = re.compile(r"""([^\s=]+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_DUMP_FLAG = re.compile(r"--xla_(\w+_)?(dump_|enable_dumping)")
_PROFILES_FLAG = "--xla_gpu_pgle_profile_file_or_directory_path"
_flags_at_start: dict[str, str] = {}
_unattached: dict[Any, dict[str, str]] = {}  # By client.


def keep_target_flags(variable: str) -> None:
    """Before a change to the variable that comes too late for this process's XLA."""
    _flags_at_start.setdefault(variable, os.environ.get(variable, ""))


def describe_unattached(device: Any, facts: dict[str, str]) -> None:
    """The parts of the target that a device that is not attached does not know itself."""
    _unattached[device.client] = facts


def target_hardware(platforms: Iterable[str] = (), unattached: Any = None) -> dict[str, str]:
    """What must match before an executable may even be loaded. `platforms` adds to the default one.

    Given a device that is not attached, it is what the machine that has this device will find.
    """
    found = {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
    names = [unattached.platform] if unattached else sorted({jax.default_backend(), *platforms})
    for name in names:
        devices = unattached.client.devices() if unattached else jax.devices(name)
        kinds = Counter(device.device_kind for device in devices)
        found[f"{name} devices"] = ", ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items()))
        # Only a client that has devices starts its version with the name of the plugins' interface.
        found[f"{name} runtime"] = devices[0].client.platform_version.removeprefix("PJRT C API\n")
        if name == "cpu":
            found["CPU features"] = cpu_features()
        else:
            places = [
                [getattr(d, key, None) or 0 for key in ("coords", "core_on_chip", "slice_index")] for d in devices
            ]
            found.update({"plugins": _plugins(name), f"{name} topology": str(places)})
            found[f"{name} capability"] = str(getattr(devices[0], "compute_capability", None))
        if name == "gpu":
            found.update(backends.cuda_library_versions())
    found["processes"] = str(len({device.process_index for device in devices}) if unattached else jax.process_count())
    facts = _unattached.get(unattached.client, {}) if unattached else {}
    for variable in "XLA_FLAGS", "LIBTPU_INIT_ARGS":
        if not any(name.startswith(variable) for name in facts):
            found.update(target_flags(variable, _flags_at_start.get(variable, os.environ.get(variable, ""))))
    if "cpu" not in names:
        found.pop("XLA_FLAGS --xla_force_host_platform_device_count", None)
    return {**found, **facts}


def target_flags(variable: str, text: str) -> dict[str, str]:
    """The flags that can shape an executable. A flag that names a file stands for that file's contents."""
    if text.strip() and not text.lstrip().startswith("-") and os.path.isfile(text.strip()):
        text = Path(text.strip()).read_text(errors="replace")  # XLA then reads its flags from there.
    found = {}
    for name, value in _FLAG.findall(text):
        value = value.strip("\"'")
        if _DUMP_FLAG.match(name):
            continue
        contents = _profiles(value) if name == _PROFILES_FLAG else _file_contents(value)
        found[f"{variable} {name}"] = contents or value or "true"
    return found


def _profiles(path: str) -> str | None:
    if not os.path.isdir(path):
        return _file_contents(path)
    files = sorted(Path(path).glob("*.pb*"))
    return hash_text(str([(file.name, _file_contents(str(file))) for file in files]))


def _file_contents(path: str) -> str | None:
    """The name is left out, since a job's files need not be in the same place on every machine."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return f"a file with the SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"
    except OSError as error:
        return f"{path} ({error.strerror})"


def hardware_for(platform_name: str) -> dict[str, str]:
    """For a stored executable's platform, which this machine may lack."""
    try:
        return target_hardware([platform_name])
    except RuntimeError:  # JAX has no such backend, so the result matches no executable for it.
        return target_hardware()


def target_settings() -> dict[str, str]:
    """JAX's options as this thread sees them."""
    found = {name: _text(value) for name, value in jax.config.values.items() if not _IRRELEVANT_SETTINGS.match(name)}
    if (options := found.get("jax_pjrt_client_create_options")) is not None:
        found["jax_pjrt_client_create_options"] = _FRAMEWORK_NOTES.sub("", options) or "None"
    return found


def _text(value: Any) -> str:
    if isinstance(value, jax.Device):
        return f"{value.platform}:{value.id}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text, value)))
    return value.name if isinstance(value, enum.Enum) else str(value)


@functools.cache
def cpu_features() -> str:
    """XLA loads code for instructions that the processor lacks, and calls every processor "cpu"."""
    cpuinfo = Path("/proc/cpuinfo")
    listed = re.search(r"^(flags|Features)\s*:(.*)$", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    if listed is None:
        extensions = np.show_config(mode="dicts")["SIMD Extensions"]
        features = [platform.processor(), *extensions.get("baseline", ()), *extensions.get("found", ())]
    else:
        features = [name for name in listed[2].split() if listed[1] == "Features" or _X86_INSTRUCTIONS.match(name)]
    return " ".join([platform.system(), platform.machine(), *sorted(features)])


@functools.cache
def _plugins(platform_name: str) -> str:
    installed = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    return ", ".join(sorted(filter(_PLUGINS.get(platform_name, _PLUGINS["other"]).match, installed)))
