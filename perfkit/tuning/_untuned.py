"""The config of a call that has no record: a vendor's kernel if that compiles here, and otherwise the default."""

import jax

from perfkit import _report
from perfkit._compat import safe_compile, tracing
from perfkit._text import summary
from perfkit.errors import TuningWarning
from perfkit.tuning import _inputs, _programs, _scopes
from perfkit.tuning._grid import Candidate
from perfkit.tuning._scopes import in_scope
from perfkit.tuning._sites import Site
from perfkit.tuning._workers import Task

_failures: dict[tuple[str, str], str | None] = {}  # By the key of a call of one row, and a label.


def choose(site: Site) -> Candidate:
    default = site.field.default
    preferred = site.field.preferred
    if preferred is None:
        return default
    failure = _failure_to_compile(_for_one_row(site), preferred)
    if failure is None:
        return preferred
    message = f"{site.operation.name} uses {default.label}, because {preferred.label} does not compile: {failure}"
    _report.warn_once(TuningWarning(message))
    return default


def _for_one_row(site: Site) -> Site:
    """A whole batch may not fit one device, and a kernel's limits concern the other axes."""
    args, _ = site.arguments()
    rows = args[site.operation.batched[0]].shape[0]
    return _inputs.for_one_device(site, {rows: rows})


def _failure_to_compile(site: Site, candidate: Candidate) -> str | None:
    key = site.key, candidate.label
    if key not in _failures:
        try:
            Task(lambda: _compile(site, candidate), is_compiling=lambda: True).result()
            _failures[key] = None
        except Exception as error:  # noqa: BLE001 - JAX, XLA and the vendor's library can raise anything
            _failures[key] = summary(error)
    return _failures[key]


def _compile(site: Site, candidate: Candidate) -> None:
    """With its gradient, since a jitted caller may be differentiated later without being traced again."""
    device = site.location
    if site.is_attached and device.process_index != jax.process_index():
        device = jax.local_devices(backend=device.client)[0]
    sharding = jax.sharding.make_single_device_sharding(device)
    leaves = [site.leaves[position] for position in site.positions]
    inputs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) for leaf in leaves]
    with (
        tracing.with_settings(site.settings),
        tracing.for_devices([device]),
        tracing.fresh_trace_caches(),
        in_scope(_scopes.Scope(is_trial=True)),
    ):
        program = _programs.trial(site, candidate.config, backward=True, axes={})
        safe_compile.compile_safely(program.lower(*inputs))
