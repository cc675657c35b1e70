"""Which config a tunable call gets, and the records that remember it.

Every call asks `decide`. In order, it gets an overlay's config, the one from an earlier trace of its step, a pinned
one, the winner of a search if it may start one, its record's winner, or else the default. A shipped kernel without a
record takes a vendor's kernel if that compiles here.

`tune` searches only what a record lacks, has the ranks of a job agree on the result, and stores it.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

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
_SHORTLIST_FACTOR = 1.5  # How much slower than the fastest the third and the default may be.

_measured: set[str] = set()  # The keys of the records that this process wrote. PERFKIT_RECOMPILE distrusts the rest.
_given_up: dict[str, Candidate] = {}  # What each search that failed settled for, by its topic.
_agreed: set[str] = set()  # The topics on which this rank has taken the job's result.

_compile_failures: dict[tuple[str, str], str | None] = {}  # By the key of a call of one row, and a label.


class _RecordHeader(TypedDict):
    """What a call's record holds beside the fields of its `Outcome`."""

    function: str  # `Operation.id`.
    call: str  # `Site.call_key`.
    device: str  # Its kind.
    backward: bool  # Whether the winner was timed under a gradient.
    kernels: NotRequired[list[str]]  # The native kernels that the winner called when it was checked.


def decide(site: Site, values: Sequence[Any] | None) -> Candidate:
    """Choose the candidate for one call, and note it in the current scope. `values` are the call's arrays."""
    scope = current_scope()
    if _sites.is_recording() and not (scope is not None and scope.is_trial):
        record_site(site)
    chosen = overlaid(site)
    if chosen is None:
        chosen = _scripted(site, scope)
    if chosen is None:
        chosen = _choose(site, values, scope)
    if scope is not None:
        scope.labels.setdefault(site.key, []).append(chosen.label)
        earlier = scope.decisions.get(site.key)
        if earlier is not None and earlier.site.backward:  # Of equal calls, a differentiated one is kept.
            scope.decisions[site.key] = Decision(earlier.site, chosen)
        else:
            scope.decisions[site.key] = Decision(site, chosen)
    return chosen


def overlaid(site: Site) -> Candidate | None:
    """The candidate that an overlay imposes on this call, or None."""
    config = overlay_config(site.key)
    if config is None:
        return None
    return candidate_of({**site.field.default.config, **config})


def _scripted(site: Site, scope: Scope | None) -> Candidate | None:
    """What this call got in the earlier trace that the scope repeats, or None."""
    if scope is None or site.key not in scope.script:
        return None
    labels = scope.script[site.key]
    done = len(scope.labels.get(site.key, ()))
    return _named(site, labels[min(done, len(labels) - 1)])


def _choose(site: Site, values: Sequence[Any] | None, scope: Scope | None) -> Candidate:
    if scope is not None:
        earlier = scope.decisions.get(site.key)
        if earlier is not None and (earlier.site.backward or not site.backward):
            return earlier.candidate  # Equal calls in one trace get one config.
        pinned = _named(site, scope.pins.get(site.key))
        if scope.deadline is not None:
            limit = scope.deadline.seconds
            seconds = _SHARE_OF_TIME * scope.deadline.left()
            like = _programs.for_one_device(site, scope.shards)
            winner = tune(site, values, limit=limit, seconds=seconds, like=like)
            if pinned is None or _has_failed(site, pinned):
                return winner
        if pinned is not None:
            return pinned
    tunes_on_first_use = scope is None or scope.tunes_on_first_use
    if tunes_on_first_use and not site.operation.is_kernel and not jax.config.jax_disable_jit:
        return tune(site, values)
    return _recorded(site)


def _has_failed(site: Site, candidate: Candidate) -> bool:
    """Whether its record has a failure that more time would not mend."""
    trial = outcome_of(site).trials.get(candidate.label)
    return trial is not None and bool(trial.error) and trial.is_final(math.inf, math.inf)


def _recorded(site: Site) -> Candidate:
    """The record's winner if it has been checked for this use, or else what an untuned call gets."""
    outcome = Outcome.from_json(_current_record(site), site.field.default.label)
    if outcome.has_gradients or not site.backward:
        winner = site.field.find(outcome.winner)
        if winner is not None:
            return winner
    return _untuned_choice(site)


def _current_record(site: Site) -> dict[str, Any]:
    """The call's record. Empty if it has none, or if its winner calls other native kernels than were checked."""
    record = find_record(site.key) or {}
    if "kernels" in record and record["kernels"] != _native_kernels(site, record.get("winner")):
        return {}
    return record


def _native_kernels(site: Site, label: str | None) -> list[str]:
    candidate = site.field.find(label)
    if candidate is None:
        return []
    return _trials.native_kernels(site, candidate)


def _named(site: Site, label: str | None) -> Candidate | None:
    """The entrant, the default or the kernel's reference with this label, or None."""
    candidates = [*site.field.entrants, site.field.default]
    if site.operation.reference:
        candidates.append(candidate_of(site.operation.reference))
    return next((candidate for candidate in candidates if candidate.label == label), None)


def outcome_of(site: Site) -> Outcome:
    """The outcome in the call's record, which is empty if it has none."""
    return Outcome.from_json(find_record(site.key), site.field.default.label)


def decision_basis(key: str, *, is_pinned: bool) -> str | None:
    """A text for what the decision of the call with this record key rests on.

    While it stays the same, tracing again would decide the same.
    """
    config = overlay_config(key)
    if config is not None:
        return f"overlay {candidate_of(config).label}"
    record = find_record(key) or {}  # Finding it also has later checkpoints carry it.
    if is_pinned:
        return None
    basis = f"{record.get('winner')} {record.get('has_gradients')}"
    if record and record.get("check") != CHECK_VERSION:
        # An executable that was built with the winner of an earlier check has no such note, so it is passed over.
        basis += " unchecked"
    return basis


def tune(
    site: Site,
    values: Sequence[Any] | None,
    *,
    limit: float = math.inf,
    seconds: float = math.inf,
    like: Site | None = None,
    rules: RaceRules | None = None,
) -> Candidate:
    """Time whatever the call's record lacks, or with `rules` everything, and return the winner.

    `seconds` is this search's part of `limit`. Trials take the shapes of `like`. Raises `TuningError`.
    """
    field = site.field
    if not field.entrants or (site.operation.is_kernel and len(field.entrants) == 1):
        return field.default
    scope = current_scope()
    if scope is not None and scope.is_trial:  # The search that it is part of holds the lock.
        return _recorded(site)
    if not site.is_attached:
        return _recorded(site)
    timeout = site.operation.options.timeout
    if timeout is not None:
        limit = min(limit, timeout)
        seconds = min(seconds, timeout)
    if like is None:
        like = site
    if like is not site:  # The values have other shapes than the trials.
        values = None

    # The topic names this search alike on every rank.
    topic = _text.digest_of(site.key, site.backward, [entrant.label for entrant in field.entrants], str(limit))
    if rules is not None:
        topic += f"/again/{sum(name.startswith(topic) for name in _agreed)}"
    elif topic in _given_up:
        return _given_up[topic]
    store = cluster.store() if jax.process_count() > 1 else None
    with SEARCH_LOCK:
        posted = None
        if store is not None and topic not in _agreed:
            posted = cluster.peek(store, f"perfkit/tuning/{topic}")
        if posted:  # Another rank has finished this search.
            known = outcome = Outcome.from_json(json.loads(posted))
            _store_record(site, outcome)
        else:
            known = _known_outcome(site) if rules is None else Outcome(None, {})
            try:
                outcome = _complete(like, field, known, values, limit, seconds, rules)
            except _trials.Unsearchable as error:
                return _give_up(topic, field.default, f"{site.operation.name} is not tuned, as {error}.")
        if outcome.winner is None:
            return _without_winner(site, topic, outcome)
        if store is not None and topic not in _agreed:  # The first rank to finish decides, so that none waits.
            posted = cluster.claim(store, f"perfkit/tuning/{topic}", json.dumps(outcome.to_json()))
            outcome = Outcome.from_json(json.loads(posted))
            _agreed.add(topic)
        if outcome != known:
            _store_record(site, outcome)
            _explain_default(site, outcome)
    return field.find(outcome.winner) or field.default


def _explain_default(site: Site, outcome: Outcome) -> None:
    """Warn if the default won because the check could not have failed."""
    default = site.field.default.label
    cause = outcome.unproven_cause()
    if cause and outcome.winner == default:
        message = f"{site.operation.name} keeps its default ({default}): {cause}."
        if not site.operation.reference:
            message += "\nTypical example_args may help, and check=False waives the check."
        _report.warn(TuningWarning(message))


def _known_outcome(site: Site) -> Outcome:
    """The part of the call's record that a search need not repeat."""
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
    """`known`, completed by a search of the entrants that it lacks.

    They race only the incumbent, which is also their reference, since it has matched the default.
    """
    default = field.default
    incumbent = _incumbent(field, known)
    compile_limit = site.operation.engine.max_compilation_time_seconds
    new = []
    for entrant in field.entrants:
        trial = known.trials.get(entrant.label)
        if trial is None or not trial.is_final(limit, compile_limit):
            new.append(entrant)
    if not new:
        if known.winner == default.label or (incumbent is not None and known.winner == incumbent.label):
            return known
        if incumbent is not None:
            return known._replace(winner=incumbent.label, has_gradients=incumbent.label == default.label)

    reference_has_gradients = True
    if incumbent is not None:
        field = Field(incumbent, [incumbent, *new])
        reference_has_gradients = known.has_gradients and known.winner == incumbent.label
    outcome = _trials.search(site, field, values, seconds, rules=rules)
    matches_reference = outcome.has_gradients or outcome.winner == field.default.label
    has_gradients = (reference_has_gradients and matches_reference) or outcome.winner == default.label
    return Outcome(outcome.winner, {**known.trials, **outcome.within(limit).trials}, has_gradients)


def _incumbent(field: Field, known: Outcome) -> Candidate | None:
    """The known winner if it is still an entrant, or else the fastest that is."""
    incumbent = field.find(known.winner)
    if incumbent is not None:
        return incumbent
    for label in known.ranking():
        incumbent = field.find(label)
        if incumbent is not None:
            return incumbent
    return None


def _without_winner(site: Site, topic: str, outcome: Outcome) -> Candidate:
    """What a call gets after a search in which nothing worked. Raises `TuningError` if there is nothing."""
    name = site.operation.name
    reference = site.operation.reference
    if any(trial.limit is not None for trial in outcome.trials.values()):
        return _give_up(topic, site.field.default, f"{name} is not tuned, as time ran out before any trial ended.")
    if reference is None:
        raise outcome.failure(name)
    return _give_up(topic, candidate_of(reference), f"{outcome.failure(name)}\nIts reference is used instead.")


def _give_up(topic: str, chosen: Candidate, message: str) -> Candidate:
    """Warn, and settle for `chosen` for the rest of this process."""
    _report.warn(TuningWarning(message))
    _given_up[topic] = chosen
    return chosen


def _store_record(site: Site, outcome: Outcome) -> None:
    earlier = find_record(site.key) or {}
    # A winner that was only ever timed forward races again under a gradient.
    backward = site.backward or (earlier.get("backward") is True and earlier.get("winner") == outcome.winner)
    header = _RecordHeader(function=site.operation.id, call=site.call_key, device=site.device, backward=backward)
    if has_builds() and not site.operation.is_kernel:
        kernels = _native_kernels(site, outcome.winner)
        if kernels:
            header["kernels"] = kernels
    add_record(site.key, {**header, **outcome.to_json()})
    _measured.add(site.key)


def record_winner(site: Site, label: str, faults: Mapping[str, Trial]) -> None:
    """Make the choice of a whole step the call's winner too, and strike out what gave that step other results."""
    outcome = outcome_of(site)
    if outcome.winner is not None and (label != outcome.winner or faults):
        was_backward = (find_record(site.key) or {}).get("backward") is True
        has_gradients = site.backward or was_backward or label == site.field.default.label
        trials = {label: Trial(seconds=0.0), **outcome.trials, **faults}  # A default outside the grid has no time.
        _store_record(dataclasses.replace(site, backward=was_backward), Outcome(label, trials, has_gradients))


def shortlist(site: Site) -> tuple[list[str], str | None]:
    """The labels that deserve a trial within the whole step, and the one that needs least memory."""
    outcome = outcome_of(site)
    ranking = [label for label in outcome.ranking() if site.field.find(label)]
    if not ranking:
        return [], None
    seconds = {label: outcome.trials[label].seconds for label in ranking}
    near = [label for label in (*ranking[2:3], site.field.default.label) if label in seconds]
    close = [label for label in near if seconds[label] < _SHORTLIST_FACTOR * seconds[ranking[0]]]
    leanest = min(ranking, key=lambda label: outcome.trials[label].memory_bytes or math.inf)
    return list(dict.fromkeys([*ranking[:2], *close])), leanest


def _untuned_choice(site: Site) -> Candidate:
    """The candidate for a call without a record: a vendor's kernel if it compiles here, or else the default."""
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
    """The site for one row. A whole batch may not fit one device, and a kernel's limits concern the other axes."""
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
    """Compile a candidate and its gradient, since a jitted caller may be differentiated later without a new trace."""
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
