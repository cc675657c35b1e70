"""What a search found: as values, as JSON, and as a table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfkit.errors import TuningError
from perfkit.progress import Progress
from perfkit.tuning._workers import OutOfTime

_MAX_ERROR_LENGTH = 300
_MAX_ROWS = 20


class Trial(NamedTuple):
    seconds: float = math.inf
    std: float = 0.0
    memory_bytes: int | None = None
    error: str = ""
    limit: float | None = None  # Set if the search ran out of time: the seconds that it had.

    @staticmethod
    def of_error(error: BaseException) -> "Trial":
        if isinstance(error, OutOfTime):
            return Trial(error=str(error), limit=0.0)
        return Trial(error=f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_ERROR_LENGTH])

    def is_final(self, limit: float) -> bool:
        """Whether a search of `limit` seconds has no cause to try again."""
        return self.limit is None or limit <= self.limit


class Outcome(NamedTuple):
    winner: str | None
    trials: Mapping[str, Trial]

    def within(self, limit: float) -> "Outcome":
        cut = {name: trial._replace(limit=limit) for name, trial in self.trials.items() if trial.limit is not None}
        return Outcome(self.winner, {**self.trials, **cut})

    def ranking(self) -> list[str]:
        """Those that work, fastest first."""
        return sorted((name for name, trial in self.trials.items() if not trial.error), key=lambda n: self.trials[n][0])

    def to_json(self) -> dict[str, Any]:
        def fields(trial: Trial) -> dict[str, Any]:
            return {name: value for name, value in trial._asdict().items() if value != Trial._field_defaults[name]}

        return {"winner": self.winner, "trials": {name: fields(trial) for name, trial in self.trials.items()}}

    @staticmethod
    def from_json(record: Any) -> "Outcome":
        """Anyone can edit a record, so whatever makes no sense counts as never tried."""
        record = record if isinstance(record, dict) else {}
        stored = record["trials"] if isinstance(record.get("trials"), dict) else {}
        trials = {name: trial for name, fields in stored.items() if (trial := _trial(fields))}
        winner = record.get("winner")
        return Outcome(winner if isinstance(winner, str) and not trials.get(winner, _UNTRIED).error else None, trials)

    def show(self, progress: Progress) -> None:
        ranking, rows = self.ranking(), []
        for name in [*ranking, *(name for name in self.trials if name not in ranking)][:_MAX_ROWS]:
            trial = self.trials[name]
            time = "" if trial.error else f"{1e3 * trial.seconds:.4g} ± {1e3 * trial.std:.2g}"
            rows.append([name or "as it is", time, trial.error or "chosen" * (name == self.winner)])
        if len(self.trials) > _MAX_ROWS:
            rows.append([f"and {len(self.trials) - _MAX_ROWS} more", "", ""])
        progress.table(["candidate", "ms", ""], rows)

    def failure(self, name: str) -> TuningError:
        causes = "".join(f"\n  {label or 'as it is'}: {trial.error}" for label, trial in self.trials.items())
        return TuningError(f"Every candidate for {name} failed:{causes}")


_UNTRIED = Trial(error="untried")
_TYPES = {"seconds": (int, float), "std": (int, float), "memory_bytes": (int,), "error": (str,), "limit": (int, float)}


def _trial(fields: Any) -> Trial | None:
    if not isinstance(fields, dict):
        return None
    known = {name: fields[name] for name in _TYPES if name in fields}
    if not all(type(value) in _TYPES[name] for name, value in known.items()):
        return None
    trial = Trial(**known)
    return trial if trial.error or 0 <= trial.seconds < math.inf else None
