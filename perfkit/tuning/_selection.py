"""Which config a call gets: an overlay's, a pinned one, a recorded winner, a new one, or the default.

The config of a call that has no record: a vendor's kernel if that compiles here, and otherwise the default.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from perfkit import _report, _text
from perfkit._compat import cluster, safe_compile, tracing
from perfkit._text import summary
from perfkit.cache import add_record, find_record, forces_recompile, has_builds
from perfkit.errors import TuningWarning
from perfkit.tuning import _programs, _sites, _trials
from perfkit.tuning._candidates import Candidate, Field, candidate_of
from perfkit.tuning._outcomes import CHECK_VERSION, Outcome, Trial
from perfkit.tuning._programs import trial_program
from perfkit.tuning._sites import Decision, Scope, Site, current_scope, in_scope, overlay_config, record_site
from perfkit.tuning._timing import RaceRules
from perfkit.tuning._trials import SEARCH_LOCK
from perfkit.tuning._workers import Task

_SHARE_OF_TIME = 0.3  # Of what a step's search has left, for one of its calls.

_measured: set[str] = set()  # By this process. PERFKIT_RECOMPILE distrusts the rest.
_given_up: dict[str, Candidate] = {}
_agreed: set[str] = set()


def decide(site: Site, values: Sequence[Any] | None) -> Candidate:
    scope = current_scope()
    if _sites.is_recording() and not (scope and scope.is_trial):
        record_site(site)
    chosen = overlaid(site) or _scripted(site, scope) or _choose(site, values, scope)
    if scope is not None:
        scope.labels.setdefault(site.key, []).append(chosen.label)
        earlier = scope.decisions.get(site.key)
        scope.decisions[site.key] = Decision(earlier.site if earlier and earlier.site.backward else site, chosen)
    return chosen


def overlaid(site: Site) -> Candidate | None:
    config = overlay_config(site.key)
    return None if config is None else candidate_of({**site.field.default.config, **config})


def _scripted(site: Site, scope: Scope | None) -> Candidate | None:
    if scope is None or site.key not in scope.script:
        return None
    labels = scope.script[site.key]
    done = len(scope.labels.get(site.key, ()))
    return _named(site, labels[min(done, len(labels) - 1)])


def _choose(site: Site, values: Sequence[Any] | None, scope: Scope | None) -> Candidate:
    is_kernel = site.operation.reference is not None
    earlier = scope and scope.decisions.get(site.key)
    if earlier and (earlier.site.backward or not site.backward):  # Equal calls in one trace get one config.
        return earlier.candidate
    pinned = scope and _named(site, scope.pins.get(site.key))
    if scope is not None and scope.deadline is not None:
        limit, seconds = scope.deadline.seconds, _SHARE_OF_TIME * scope.deadline.left()
        winner = tune(site, values, limit=limit, seconds=seconds, like=_programs.for_one_device(site, scope.shards))
        tried = pinned and outcome_of(site).trials.get(pinned.label)
        has_failed = tried and tried.error and tried.is_final(math.inf, math.inf)
        return pinned if pinned and not has_failed else winner
    if not is_kernel and not jax.config.jax_disable_jit and (scope is None or scope.tunes_on_first_use):
        return pinned or tune(site, values)
    return pinned or _recorded(site)


def _recorded(site: Site) -> Candidate:
    outcome = Outcome.from_json(_current_record(site), site.field.default.label)
    is_checked = outcome.has_gradients or not site.backward
    return (is_checked and site.field.find(outcome.winner)) or _untuned_choice(site)


def _current_record(site: Site) -> dict[str, Any]:
    """Empty if its winner calls other native kernels than were checked."""
    record = find_record(site.key) or {}
    if "kernels" in record and record["kernels"] != _kernels(site, record.get("winner")):
        return {}
    return record


def _kernels(site: Site, label: str | None) -> list[str]:
    candidate = site.field.find(label)
    return [] if candidate is None else _trials.native_kernels(site, candidate)


def _named(site: Site, label: str | None) -> Candidate | None:
    others = [site.field.default, *map(candidate_of, filter(None, [site.operation.reference]))]
    return site.field.find(label) or next((other for other in others if other.label == label), None)


def outcome_of(site: Site) -> Outcome:
    return Outcome.from_json(find_record(site.key), site.field.default.label)


def decision_basis(key: str, *, is_pinned: bool) -> str | None:
    """What a decision rests on. While that stays the same, tracing again would decide the same."""
    if (config := overlay_config(key)) is not None:
        return f"overlay {candidate_of(config).label}"
    record = find_record(key) or {}  # Finding it also has later checkpoints carry it.
    if is_pinned:
        return None
    # An executable that was built with the winner of an earlier check has no such note, so it is passed over.
    note = " unchecked" if record and record.get("check") != CHECK_VERSION else ""
    return f"{record.get('winner')} {record.get('has_gradients')}{note}"


def tune(
    site: Site,
    values: Sequence[Any] | None,
    *,
    limit: float = math.inf,
    seconds: float = math.inf,
    like: Site | None = None,
    rules: RaceRules | None = None,
) -> Candidate:
    """The winner, after timing whatever has not been timed, or with `rules` everything.

    `seconds` is this search's part of `limit`. Trials take the shapes of `like`.
    """
    field, timeout = site.field, site.operation.options.timeout or math.inf
    if not field.entrants or (site.operation.reference is not None and len(field.entrants) == 1):
        return field.default
    if (scope := current_scope()) is not None and scope.is_trial:  # Its own search holds the lock.
        return _recorded(site)
    if not site.is_attached:
        return _recorded(site)
    limit, seconds = min(limit, timeout), min(seconds, timeout)
    topic = _text.digest_of(site.key, site.backward, [entrant.label for entrant in field.entrants], str(limit))
    if rules is None and topic in _given_up:
        return _given_up[topic]
    store = cluster.store() if jax.process_count() > 1 else None
    if rules is not None:
        topic += f"/again/{sum(name.startswith(topic) for name in _agreed)}"
    with SEARCH_LOCK:
        if store is not None and topic not in _agreed and (posted := cluster.peek(store, f"perfkit/tuning/{topic}")):
            known = outcome = Outcome.from_json(json.loads(posted))
            _keep(site, outcome)
        else:
            known = outcome = _usable(site) if rules is None else Outcome(None, {})
            try:
                outcome = _complete(
                    like or site, field, known, values if like in (None, site) else None, limit, seconds, rules
                )
            except _trials.Unsearchable as error:
                return _give_up(topic, field.default, f"{site.operation.name} is not tuned, as {error}.")
        if outcome.winner is None:
            return _without_winner(site, topic, outcome)
        if store is not None and topic not in _agreed:  # The first rank to finish decides, so that none waits.
            posted = cluster.claim(store, f"perfkit/tuning/{topic}", json.dumps(outcome.to_json()))
            outcome = Outcome.from_json(json.loads(posted))
            _agreed.add(topic)
        if outcome != known:
            _keep(site, outcome)
            _explain_default(site, outcome)
    return field.find(outcome.winner) or field.default


def _explain_default(site: Site, outcome: Outcome) -> None:
    default = site.field.default.label
    cause = outcome.unproven_cause()
    if cause and outcome.winner == default:
        cure = "" if site.operation.reference else "\nTypical example_args may help, and check=False waives the check."
        _report.warn(TuningWarning(f"{site.operation.name} keeps its default ({default}): {cause}.{cure}"))


def _usable(site: Site) -> Outcome:
    record = _current_record(site)
    is_distrusted = forces_recompile() and site.key not in _measured
    if is_distrusted or (site.backward and not record.get("backward")):
        return Outcome(None, {})
    return Outcome.from_json(record, site.field.default.label)


def _complete(
    site: Site,
    field: Field,
    known: Outcome,
    values: Sequence[Any] | None,
    limit: float,
    seconds: float,
    rules: RaceRules | None,
) -> Outcome:
    """Newcomers race the incumbent, which also stands in for the default, since it has matched that."""
    incumbent = field.find(known.winner) or next(filter(None, map(field.find, known.ranking())), None)
    limits = limit, site.operation.engine.max_compilation_time_seconds
    new = [c for c in field.entrants if c.label not in known.trials or not known.trials[c.label].is_final(*limits)]
    if not new and known.winner in (field.default.label, incumbent and incumbent.label) and known.winner is not None:
        return known
    if incumbent is not None and not new:
        return known._replace(winner=incumbent.label, has_gradients=incumbent.label == field.default.label)
    outcome = _trials.search(
        site, Field(incumbent, [incumbent, *new]) if incumbent else field, values, seconds, rules=rules
    )
    is_sound = incumbent is None or (known.has_gradients and known.winner == incumbent.label)  # Of the reference.
    has_matched = outcome.has_gradients or outcome.winner == (incumbent or field.default).label
    has_gradients = (is_sound and has_matched) or outcome.winner == field.default.label
    return Outcome(outcome.winner, {**known.trials, **outcome.within(limit).trials}, has_gradients)


def _without_winner(site: Site, topic: str, outcome: Outcome) -> Candidate:
    name, reference = site.operation.name, site.operation.reference
    if any(trial.limit is not None for trial in outcome.trials.values()):
        return _give_up(topic, site.field.default, f"{name} is not tuned, as time ran out before any trial ended.")
    if reference is None:
        raise outcome.failure(name)
    return _give_up(topic, candidate_of(reference), f"{outcome.failure(name)}\nIts reference is used instead.")


def _give_up(topic: str, chosen: Candidate, message: str) -> Candidate:
    _report.warn(TuningWarning(message))
    _given_up[topic] = chosen
    return chosen


def _keep(site: Site, outcome: Outcome) -> None:
    earlier = find_record(site.key) or {}
    # A winner that was only ever timed forward races again under a gradient.
    backward = site.backward or (earlier.get("backward") is True and earlier.get("winner") == outcome.winner)
    named = {"function": site.operation.id, "call": site.call_key, "device": site.device, "backward": backward}
    if has_builds() and site.operation.reference is None and (kernels := _kernels(site, outcome.winner)):
        named["kernels"] = kernels
    add_record(site.key, {**named, **outcome.to_json()})
    _measured.add(site.key)


def record_winner(site: Site, label: str, faults: Mapping[str, Trial]) -> None:
    """Make the choice of a whole step the call's winner too, and strike out what gave that step other results."""
    outcome = outcome_of(site)
    if outcome.winner is not None and (label != outcome.winner or faults):
        was_backward = (find_record(site.key) or {}).get("backward") is True
        has_gradients = site.backward or was_backward or label == site.field.default.label
        trials = {label: Trial(seconds=0.0), **outcome.trials, **faults}  # A default outside the grid has no time.
        _keep(dataclasses.replace(site, backward=was_backward), Outcome(label, trials, has_gradients))


def shortlist(site: Site) -> tuple[list[str], str | None]:
    """The labels that deserve a trial within the whole step, and the one that needs least memory."""
    outcome = outcome_of(site)
    ranking = [label for label in outcome.ranking() if site.field.find(label)]
    if not ranking:
        return [], None
    seconds = {label: outcome.trials[label].seconds for label in ranking}
    near = [label for label in (*ranking[2:3], site.field.default.label) if label in seconds]
    close = [label for label in near if seconds[label] < 1.5 * seconds[ranking[0]]]
    leanest = min(ranking, key=lambda label: outcome.trials[label].memory_bytes or math.inf)
    return list(dict.fromkeys([*ranking[:2], *close])), leanest


_compile_failures: dict[tuple[str, str], str | None] = {}  # By the key of a call of one row, and a label.


def _untuned_choice(site: Site) -> Candidate:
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
    return _programs.for_one_device(site, {rows: rows})


def _failure_to_compile(site: Site, candidate: Candidate) -> str | None:
    key = site.key, candidate.label
    if key not in _compile_failures:
        try:
            Task(lambda: _compile_with_gradient(site, candidate), is_compiling=lambda: True).result()
            _compile_failures[key] = None
        except Exception as error:  # noqa: BLE001 - JAX, XLA and the vendor's library can raise anything
            _compile_failures[key] = summary(error)
    return _compile_failures[key]


def _compile_with_gradient(site: Site, candidate: Candidate) -> None:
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
        in_scope(_sites.Scope(is_trial=True)),
    ):
        program = trial_program(site, candidate.config, backward=True, axes={})
        safe_compile.compile_safely(program.lower(*inputs))
