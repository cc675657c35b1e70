"""Which steps to keep, and which is the best.

Orbax's preservation policy chooses first. Whatever it says, three more steps stay: the latest, the last one without
NaN weights, and the best. A metric that is NaN or missing ranks last.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from perfkit._compat.orbax import ocp

KeepBest = tuple[str, Literal["min", "max"]]
_policies = ocp.checkpoint_managers


class StepFacts(NamedTuple):
    """What retention needs to know of a step."""

    metrics: Any = None
    nan_arrays: frozenset[str] | None = frozenset()  # None for a step that is damaged.
    keep_best: KeepBest | None = None  # That of the checkpointer which saved it.


class Ranking(NamedTuple):
    """An order of the steps by their metrics."""

    score: Callable[[Any], Any]  # From a step's metrics to the value that ranks it.
    mode: str  # "min" or "max".

    @classmethod
    def by_name(cls, keep_best: KeepBest) -> "Ranking":
        """Rank by the metric that `keep_best` names."""
        name, mode = keep_best
        return cls(lambda metrics: metrics[name], mode)

    def score_of(self, metrics: Any) -> Any:
        """The score, or None if the metric is missing or NaN. None ranks last."""
        if metrics is None:
            return None
        try:
            score = self.score(metrics)
            has_nan = any(math.isnan(part) for part in jax.tree.leaves(score))
        except (LookupError, TypeError):  # It was saved under another ranking. `review` checks each new step.
            return None
        if has_nan:
            return None
        return score

    def sort_key(self, metrics: Any) -> tuple[bool, Any]:
        """A key for Orbax, which sorts the best to the end, and so in reverse for `"min"`.

        The first item puts a step without a score behind all others.
        """
        score = self.score_of(metrics)
        is_reversed = self.mode == "min"
        if score is None:
            return is_reversed, 0
        return not is_reversed, score

    def best(self, facts: Mapping[int, StepFacts]) -> int | None:
        """The best step that has a score. Of equals it is the earliest."""
        scores = {step: self.score_of(facts[step].metrics) for step in sorted(facts)}
        ranked = [step for step, score in scores.items() if score is not None]
        choose = min if self.mode == "min" else max
        return choose(ranked, key=scores.__getitem__, default=None)


def check_keep_best(keep_best: Any) -> KeepBest | None:
    """Check the user's `keep_best`, and return it as a tuple."""
    if keep_best is None:
        return None
    if not (isinstance(keep_best, tuple | list) and len(keep_best) == 2 and isinstance(keep_best[0], str)):
        raise TypeError(f"keep_best must be a metric's name and a mode, such as ('loss', 'min'), not {keep_best!r}.")
    if keep_best[1] not in ("min", "max"):
        raise ValueError(f"keep_best's mode must be 'min' or 'max', not {keep_best[1]!r}.")
    return keep_best[0], keep_best[1]


class Retention:
    """A checkpointer's rules for deleting old steps."""

    def __init__(self, options: Any, policy: Any, keep_best: KeepBest | None) -> None:
        """`policy` is the one that Orbax derives from `options`."""
        self.keep_best = keep_best
        self.keeps_all = options.max_to_keep is None and options.preservation_policy is None
        self._policy = _with_nans_last(policy)
        self.ranking: Ranking | None = None
        if keep_best is not None:
            self.ranking = Ranking.by_name(keep_best)
        elif options.best_fn is not None:
            self.ranking = Ranking(options.best_fn, options.best_mode)

    def review(self, metrics: Any) -> str | None:
        """Check a new step's metrics. Gives a warning if they cannot be ranked, and raises for a wrong type."""
        if self.ranking is None or metrics is None:
            return None
        if self.keep_best is not None and not isinstance(metrics, dict):
            raise TypeError(f"keep_best needs metrics by name, as in {{{self.keep_best[0]!r}: 0.5}}, not {metrics!r}.")
        try:
            score = self.ranking.score(metrics)
        except LookupError as error:
            return f"A step's metrics lack {error}, so it ranks last. They are {list(metrics)}."
        if not all(isinstance(part, numbers.Real) for part in jax.tree.leaves(score)):
            raise TypeError(f"The metric that ranks the steps must be a number, not {score!r}.")
        if self.keep_best is not None and isinstance(score, list | tuple | dict):
            raise TypeError(f"The metric {self.keep_best[0]!r} must be one number, not {score!r}.")
        return None

    def surplus(self, infos: Sequence[Any], facts: Mapping[int, StepFacts]) -> set[int]:
        """Choose the steps to delete, of those in Orbax's `infos`. One whose facts are unknown stays."""
        if self.keeps_all or not infos:
            return set()
        known = {info.step: facts[info.step] for info in infos if info.step in facts}
        described = [dataclasses.replace(info, metrics=known.get(info.step, StepFacts()).metrics) for info in infos]
        verdicts = self._policy.should_preserve(described, context=_policies.PreservationContext())
        kept: set[int | None] = {info.step for info, is_kept in zip(infos, verdicts, strict=True) if is_kept}
        kept.add(max(info.step for info in infos))
        kept.add(_last_without_nans(known))
        if self.ranking is not None:
            kept.add(self.ranking.best(known))
        return set(known) - kept


def _last_without_nans(facts: Mapping[int, StepFacts]) -> int | None:
    """The last step without NaNs.

    A state may hold a NaN on purpose, as a placeholder. Then this is the step that shares the fewest arrays with NaNs
    with the latest one.
    """
    nans = {step: each.nan_arrays for step, each in facts.items() if each.nan_arrays is not None}
    if not nans:
        return None
    latest = nans[max(nans)]
    return min(nans, key=lambda step: (len(nans[step] & latest), len(nans[step]), -step))


def _with_nans_last(policy: Any) -> Any:
    """Make a policy rank NaN metrics last. A NaN among its keys would leave a sort in any order."""
    if isinstance(policy, _policies.AnyPreservationPolicy):
        return dataclasses.replace(policy, policies=[_with_nans_last(part) for part in policy.policies])
    if isinstance(policy, _policies.BestN):
        ranking = Ranking(policy.get_metric_fn, "min" if policy.reverse else "max")
        return dataclasses.replace(policy, get_metric_fn=ranking.sort_key)
    return policy
