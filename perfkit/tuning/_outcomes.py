"""What a search found: as values, as JSON, and as a table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfkit.errors import TuningError
from perfkit.progress import Progress
from perfkit.tuning._workers import OutOfTime, SlowCompile

_MAX_ERROR_LENGTH = 300
_MAX_ROWS = 20
_UNPROVEN = "the check could not have failed, as "
CHECK_VERSION = (
    2  # Marks what has passed today's check. The first check, which left no mark, let wrong candidates through.
)


class Trial(NamedTuple):
    seconds: float = math.inf
    std: float = 0.0
    memory_bytes: int | None = None
    error: str = ""
    limit: float | None = None  # Set if the search ran out of time: the seconds that it had.
    compile_limit: float | None = None  # Likewise for its compile.

    @staticmethod
    def of_error(error: BaseException) -> "Trial":
        if isinstance(error, OutOfTime):
            return Trial(error=str(error), limit=0.0)
        if isinstance(error, SlowCompile):
            return Trial(error=str(error), compile_limit=error.limit)
        return Trial(error=f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_ERROR_LENGTH])

    @staticmethod
    def unproven(cause: str) -> "Trial":
        return Trial(error=_UNPROVEN + cause)

    def is_final(self, limit: float, compile_limit: float = 0.0) -> bool:
        """Whether a search with these limits has no cause to try again."""
        return all(had is None or now <= had for now, had in ((limit, self.limit), (compile_limit, self.compile_limit)))


class Outcome(NamedTuple):
    winner: str | None
    trials: Mapping[str, Trial]
    has_gradients: bool = False  # Whether the winner's have matched the reference's.

    def within(self, limit: float) -> "Outcome":
        cut = {name: trial._replace(limit=limit) for name, trial in self.trials.items() if trial.limit is not None}
        return self._replace(trials={**self.trials, **cut})

    def ranking(self) -> list[str]:
        """Those that work, fastest first."""
        return sorted((name for name, trial in self.trials.items() if not trial.error), key=lambda n: self.trials[n][0])

    def to_json(self) -> dict[str, Any]:
        def fields(trial: Trial) -> dict[str, Any]:
            return {name: value for name, value in trial._asdict().items() if value != Trial._field_defaults[name]}

        trials = {name: {**fields(trial), "check": CHECK_VERSION} for name, trial in self.trials.items()}
        return {"winner": self.winner, "check": CHECK_VERSION, "has_gradients": self.has_gradients, "trials": trials}

    @staticmethod
    def from_json(record: Any, default: str | None = None) -> "Outcome":
        """Anyone can edit a record, so whatever makes no sense counts as never tried.

        So does a candidate that passed only an earlier check, unless it is the program of `default`, the reference's
        label. Equal programs are timed once, so they have the very same figures.
        """
        record = record if isinstance(record, dict) else {}
        stored = record["trials"] if isinstance(record.get("trials"), dict) else {}
        trials = {name: trial for name, fields in stored.items() if (trial := _trial(fields))}
        reference = trials.get(default or "")
        trials = {
            name: trial
            for name, trial in trials.items()
            if trial.error or trial == reference or stored[name].get("check") == CHECK_VERSION
        }
        winner = record.get("winner")
        works = isinstance(winner, str) and not trials.get(winner, _UNTRIED).error
        return Outcome(winner if works else None, trials, works and record.get("has_gradients") is True)

    def show(self, progress: Progress) -> None:
        ranking, rows = self.ranking(), []
        for name in [*ranking, *(name for name in self.trials if name not in ranking)][:_MAX_ROWS]:
            trial = self.trials[name]
            time = "" if trial.error else f"{_milliseconds(trial.seconds, 4)} ± {_milliseconds(trial.std, 2)}"
            rows.append([name or "as it is", time, trial.error or "chosen" * (name == self.winner)])
        if len(self.trials) > _MAX_ROWS:
            rows.append([f"and {len(self.trials) - _MAX_ROWS} more", "", ""])
        progress.table(["candidate", "ms", ""], rows)

    def unproven_cause(self) -> str:
        """Why a candidate that matched was refused. Empty if none was."""
        return next((trial.error for trial in self.trials.values() if trial.error.startswith(_UNPROVEN)), "")

    def failure(self, name: str) -> TuningError:
        causes = "".join(f"\n  {label or 'as it is'}: {trial.error}" for label, trial in self.trials.items())
        return TuningError(f"Every candidate for {name} failed:{causes}")


_UNTRIED = Trial(error="untried")
_TYPES = {"memory_bytes": (int,), "error": (str,)} | dict.fromkeys(
    ("seconds", "std", "limit", "compile_limit"), (int, float)
)


def _trial(fields: Any) -> Trial | None:
    if not isinstance(fields, dict):
        return None
    known = {name: fields[name] for name in _TYPES if name in fields}
    if not all(type(value) in _TYPES[name] for name, value in known.items()):
        return None
    trial = Trial(**known)
    return trial if trial.error or 0 <= trial.seconds < math.inf else None


def _milliseconds(seconds: float, digits: int) -> str:
    return f"{1e3 * seconds:.0f}" if 1e3 * seconds >= 10 ** (digits - 1) else f"{1e3 * seconds:.{digits}g}"
