"""Which steps to keep, and which is the best."""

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
    score: Callable[[Any], Any]  # Of a step's metrics.
    mode: str

    @classmethod
    def by_name(cls, keep_best: KeepBest) -> "Ranking":
        name, mode = keep_best
        return cls(lambda metrics: metrics[name], mode)

    def score_of(self, metrics: Any) -> Any:
        """None, which ranks last, if the metric is missing or NaN."""
        try:
            score = None if metrics is None else self.score(metrics)
            return None if any(math.isnan(part) for part in jax.tree.leaves(score)) else score
        except (LookupError, TypeError):  # It was saved under another ranking. `review` checks each new step.
            return None

    def sort_key(self, metrics: Any) -> tuple[bool, Any]:
        """For Orbax, which sorts the best to the end, and so in reverse for `"min"`."""
        score = self.score_of(metrics)
        is_high = (score is None) == (self.mode == "min")
        return is_high, 0 if score is None else score

    def best(self, facts: Mapping[int, StepFacts]) -> int | None:
        """Of equals, the earliest."""
        scores = {step: self.score_of(facts[step].metrics) for step in sorted(facts)}
        ranked = [step for step, score in scores.items() if score is not None]
        choose = min if self.mode == "min" else max
        return choose(ranked, key=scores.__getitem__, default=None)


def check_keep_best(keep_best: Any) -> KeepBest | None:
    if keep_best is None:
        return None
    if not (isinstance(keep_best, tuple | list) and len(keep_best) == 2 and isinstance(keep_best[0], str)):
        raise TypeError(f"keep_best must be a metric's name and a mode, such as ('loss', 'min'), not {keep_best!r}.")
    if keep_best[1] not in ("min", "max"):
        raise ValueError(f"keep_best's mode must be 'min' or 'max', not {keep_best[1]!r}.")
    return keep_best[0], keep_best[1]


class Retention:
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
        """Before a save: a warning if the metrics are given but cannot be ranked. Raises for a mistyped one."""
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
        """The steps to delete, of those that Orbax's `infos` describe. One whose facts are unknown stays."""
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
    """A state may hold a NaN on purpose, as a placeholder. Then the one that best avoids those of the latest step."""
    nans = {step: each.nan_arrays for step, each in facts.items() if each.nan_arrays is not None}
    if not nans:
        return None
    latest = nans[max(nans)]
    return min(nans, key=lambda step: (len(nans[step] & latest), len(nans[step]), -step))


def _with_nans_last(policy: Any) -> Any:
    """A NaN among its keys leaves a sort in any order."""
    if isinstance(policy, _policies.AnyPreservationPolicy):
        return dataclasses.replace(policy, policies=[_with_nans_last(part) for part in policy.policies])
    if isinstance(policy, _policies.BestN):
        ranking = Ranking(policy.get_metric_fn, "min" if policy.reverse else "max")
        return dataclasses.replace(policy, get_metric_fn=ranking.sort_key)
    return policy
