"""The devices of a machine that is somewhere else: a TPU slice by its name, or any machine by a saved description."""

import base64
import json
import math
import os
import re
import threading
from pathlib import Path
from typing import Any

import jax

from perfkit import _files, _report
from perfkit._compat import backends
from perfkit._text import first_line
from perfkit.cache import changes_between, describe_unattached, target_flags, target_hardware
from perfkit.errors import PerfkitWarning

FORMAT = 1
MAX_CHIPS = 2**14
MAX_BYTES = 2**24
_NAME = re.compile(r"(v\d\w{0,8}|tpu\w{1,8}):([1-9]\d{0,4}(?:x[1-9]\d{0,4}){1,2})", re.ASCII)
_FLAT = ("v2", "v3", "v5e", "v6e")  # The others have three dimensions.
_EXAMPLES = "such as 'v5e:2x2', 'v6e:4x4' or 'v5p:2x2x4', or the path of a file that save_topology wrote"
_PLUGINS = {"tpu": "jax[tpu]", "gpu": "jax[cuda13]"}

_lock = threading.Lock()
_known: dict[Any, list[Any]] = {}  # Meshes are equal only if their devices are the same objects.
_libtpu_flags: list[str] = []  # Those that it was started with, if we did that.


def devices_of(topology: Any) -> list[Any]:
    if not isinstance(topology, str | os.PathLike):
        raise TypeError(f"topology must be the name of a TPU slice, {_EXAMPLES}, not {topology!r}.")
    with _lock:
        if isinstance(topology, str) and (name := _NAME.fullmatch(topology)):
            if topology not in _known:
                _known[topology] = _slice(name[1], tuple(map(int, name[2].split("x"))), topology)
            return _known[topology]
        if not os.path.isfile(path := os.path.expanduser(topology)):
            raise ValueError(f"topology={os.fspath(topology)!r} is unknown. Name a TPU slice, {_EXAMPLES}.")
        return _from_file(Path(path))


def _slice(generation: str, shape: tuple[int, ...], name: str) -> list[Any]:
    if math.prod(shape) > MAX_CHIPS:
        raise ValueError(f"topology={name!r} has {math.prod(shape):,} chips, and at most {MAX_CHIPS:,} are allowed.")
    facts = _start_libtpu()
    # As Cloud TPU sets them up: up to eight flat chips share one host, and the two cores of a v4 chip are one device.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if generation in ("v5e", "v6e") and len(shape) == 2 and math.prod(shape) <= 8:
        options["chips_per_host_bounds"] = (*shape, 1)
    try:
        if len(shape) != (wanted := 2 if generation in _FLAT else 3):
            backends.tpu_devices(f"{generation}:{'2x2x1'[: 2 * wanted - 1]}")  # An unknown generation comes first.
            raise ValueError(f"topology={name!r} is unknown: a slice of {generation} has {wanted} dimensions.")
        devices = backends.tpu_devices(name, **options)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"topology={name!r} is unknown to libtpu ({cause}). Name a slice, {_EXAMPLES}.") from None
    describe_unattached(devices[0], facts)
    return devices


def _start_libtpu() -> dict[str, str]:
    """What its flags add to the target."""
    if backends.libtpu_file() is None:
        raise ImportError('Compiling for a TPU needs libtpu, which runs on x86 Linux. Run: pip install "jax[tpu]"')
    backends.prefer_attached_tpus()
    given = os.environ.get("LIBTPU_INIT_ARGS", "")
    if not backends.has_started_libtpu():
        _libtpu_flags.append(backends.flags_on_a_tpu(given))
        backends.start_libtpu(_libtpu_flags[0])
    elif not _libtpu_flags and backends.flags_on_a_tpu(given) != given:
        _report.warn(
            PerfkitWarning(
                "JAX has started libtpu without the flags of a real slice, which will therefore compile again. "
                "Set JAX_PLATFORMS=cpu, or make this mesh before the first array."
            )
        )
    return target_flags("LIBTPU_INIT_ARGS", _libtpu_flags[0] if _libtpu_flags else given)


def _check_jax() -> None:
    if not backends.can_serialize():
        raise RuntimeError(f"JAX {jax.__version__} cannot save or read a topology. Upgrade to JAX 0.12.1 or later.")


def save(path: str | os.PathLike[str], devices: list[Any]) -> None:
    if (platform := devices[0].platform) not in _PLUGINS:
        raise RuntimeError(f"save_topology describes GPUs and TPUs, but JAX runs on the {platform.upper()} here.")
    _check_jax()
    hardware = target_hardware([platform], backends.unattached_among(devices))
    data = base64.b64encode(backends.serialize(devices)).decode()
    described = {"format": FORMAT, "platform": platform, "target": hardware, "topology": data}
    _files.write(Path(path).expanduser(), json.dumps(described, indent=1).encode())


def _from_file(path: Path) -> list[Any]:
    try:
        described = json.loads(text := _files.read(path, MAX_BYTES))
        if described["format"] != FORMAT:
            raise ValueError(f"it has format {described['format']}, and this perfkit reads {FORMAT}")
        platform, data = described["platform"], base64.b64decode(described["topology"], validate=True)
        plugin, target = _PLUGINS[platform], {str(name): str(value) for name, value in described["target"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a file that save_topology wrote ({first_line(error)}).") from None
    if text in _known:
        return _known[text]
    _check_jax()
    facts = _start_libtpu() if platform == "tpu" else {"gpu runtime": target.get("gpu runtime", "")}
    try:
        devices = backends.deserialize(data)
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f"JAX cannot compile for {path} here ({first_line(error)}). "
            f'The file is damaged, or its plugin is missing: pip install "{plugin}"'
        ) from None
    facts.update({name: value for name, value in target.items() if name.endswith((" topology", "processes"))})
    describe_unattached(devices[0], facts)
    if changes := changes_between(target, target_hardware([platform], devices[0])):
        _report.warn(PerfkitWarning(f"The machine of {path} will have to compile again, as here {'; '.join(changes)}."))
    return _known.setdefault(text, devices)
