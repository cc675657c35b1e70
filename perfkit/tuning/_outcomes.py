"""What a search found: a `Trial` for each candidate, and the `Outcome` that names the winner.

An outcome is stored as JSON in a record, and shown as a table. Records can be edited, so reading one checks each field.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfkit.errors import TuningError
from perfkit.progress import Progress
from perfkit.tuning._workers import OutOfTime, SlowCompile

_MAX_ERROR_LENGTH = 300
_MAX_ROWS = 20
_UNPROVEN = "the check could not have failed, as "
# Marks what has passed today's check. The first check, which left no mark, let wrong candidates through.
CHECK_VERSION = 2
_STORED_TYPES: dict[str, tuple[type, ...]] = {
    "seconds": (int, float),
    "std": (int, float),
    "memory_bytes": (int,),
    "error": (str,),
    "limit": (int, float),
    "compile_limit": (int, float),
}


class Trial(NamedTuple):
    """One candidate's time for a call, or why it has none."""

    seconds: float = math.inf
    std: float = 0.0
    memory_bytes: int | None = None
    error: str = ""
    limit: float | None = None  # Set if the search ran out of time: the seconds that it had.
    compile_limit: float | None = None  # Likewise for its compile.

    @staticmethod
    def of_error(error: BaseException) -> "Trial":
        """The trial of a candidate that raised `error`."""
        if isinstance(error, OutOfTime):
            return Trial(error=str(error), limit=0.0)
        if isinstance(error, SlowCompile):
            return Trial(error=str(error), compile_limit=error.limit)
        return Trial(error=f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_ERROR_LENGTH])

    @staticmethod
    def unproven(cause: str) -> "Trial":
        """The trial of a candidate that matched the reference, in a check that could not have failed."""
        return Trial(error=_UNPROVEN + cause)

    def is_final(self, limit: float, compile_limit: float = 0.0) -> bool:
        """Whether a search with these limits has no cause to try again."""
        has_more_time = self.limit is not None and limit > self.limit
        has_more_compile_time = self.compile_limit is not None and compile_limit > self.compile_limit
        return not (has_more_time or has_more_compile_time)


class Outcome(NamedTuple):
    """The result of a search: the winner's label, and each candidate's trial by its label."""

    winner: str | None
    trials: Mapping[str, Trial]
    has_gradients: bool = False  # Whether the winner's have matched the reference's.

    def within(self, limit: float) -> "Outcome":
        """This outcome, with `limit` noted in each trial that ran out of time."""
        cut = {name: trial._replace(limit=limit) for name, trial in self.trials.items() if trial.limit is not None}
        return self._replace(trials={**self.trials, **cut})

    def ranking(self) -> list[str]:
        """The labels of the candidates that work, fastest first."""
        working = [name for name, trial in self.trials.items() if not trial.error]
        return sorted(working, key=lambda name: self.trials[name].seconds)

    def to_json(self) -> dict[str, Any]:
        """The fields of a record that hold this outcome."""
        trials = {name: _trial_to_json(trial) for name, trial in self.trials.items()}
        return {"winner": self.winner, "check": CHECK_VERSION, "has_gradients": self.has_gradients, "trials": trials}

    @staticmethod
    def from_json(record: Any, default: str | None = None) -> "Outcome":
        """Read a record. Anyone can edit one, so whatever makes no sense counts as never tried.

        So does a candidate that passed only an earlier check, unless it is the program of `default`, the reference's
        label. Equal programs are timed once, so they have the very same figures.
        """
        if not isinstance(record, dict) or not isinstance(record.get("trials"), dict):
            return Outcome(None, {})
        stored = record["trials"]
        reference = _trial_from_json(stored.get(default or ""))
        trials = {}
        for name, fields in stored.items():
            trial = _trial_from_json(fields)
            if trial is None:
                continue
            if trial.error or trial == reference or fields.get("check") == CHECK_VERSION:
                trials[name] = trial
        winner = record.get("winner")
        if not isinstance(winner, str) or winner not in trials or trials[winner].error:
            return Outcome(None, trials)
        return Outcome(winner, trials, has_gradients=record.get("has_gradients") is True)

    def show(self, progress: Progress) -> None:
        """Print the trials as a table, fastest first and failures last."""
        ranking = self.ranking()
        failed = [name for name in self.trials if name not in ranking]
        rows = []
        for name in [*ranking, *failed][:_MAX_ROWS]:
            trial = self.trials[name]
            label = name or "as it is"
            if trial.error:
                rows.append([label, "", trial.error])
            else:
                time = f"{_milliseconds(trial.seconds, 4)} ± {_milliseconds(trial.std, 2)}"
                rows.append([label, time, "chosen" if name == self.winner else ""])
        if len(self.trials) > _MAX_ROWS:
            rows.append([f"and {len(self.trials) - _MAX_ROWS} more", "", ""])
        progress.table(["candidate", "ms", ""], rows)

    def unproven_cause(self) -> str:
        """Why a candidate that matched was refused. Empty if none was."""
        return next((trial.error for trial in self.trials.values() if trial.error.startswith(_UNPROVEN)), "")

    def failure(self, name: str) -> TuningError:
        """The error for a search of the function `name` in which every candidate failed."""
        causes = "".join(f"\n  {label or 'as it is'}: {trial.error}" for label, trial in self.trials.items())
        return TuningError(f"Every candidate for {name} failed:{causes}")


def _trial_to_json(trial: Trial) -> dict[str, Any]:
    fields = {name: value for name, value in trial._asdict().items() if value != Trial._field_defaults[name]}
    return {**fields, "check": CHECK_VERSION}


def _trial_from_json(fields: Any) -> Trial | None:
    """None if the fields make no sense."""
    if not isinstance(fields, dict):
        return None
    known = {name: fields[name] for name in _STORED_TYPES if name in fields}
    if not all(type(value) in _STORED_TYPES[name] for name, value in known.items()):
        return None
    trial = Trial(**known)
    if trial.error or 0 <= trial.seconds < math.inf:
        return trial
    return None


def _milliseconds(seconds: float, digits: int) -> str:
    milliseconds = 1e3 * seconds
    if milliseconds >= 10 ** (digits - 1):
        return f"{milliseconds:.0f}"
    return f"{milliseconds:.{digits}g}"
