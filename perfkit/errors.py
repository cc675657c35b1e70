"""perfkit's exceptions and warnings."""

import pickle


class PerfkitError(Exception):
    """The base of perfkit's own errors."""


class CacheError(PerfkitError, RuntimeError):
    """An executable could not be stored or reused. Raised in place of `CacheWarning` under `strict=True`."""


class CorruptArtifactError(CacheError, pickle.UnpicklingError):
    """A file that should hold an executable is damaged, or holds something else."""


class StaleExecutableError(PerfkitError, RuntimeError):
    """An audit found that a stored executable is not the program that a trace gives. Its results may be wrong.

    Attributes:
        last_good_step: The latest checkpoint that it cannot have touched, or None if there is none.
        set_aside: If a save raised this, the directory that the state went to instead. A `Checkpointer` opens it.
    """

    last_good_step: int | None
    set_aside: str | None


class CheckpointError(PerfkitError, RuntimeError):
    """A checkpoint cannot be read or written."""


class CheckpointMismatchError(CheckpointError, ValueError):
    """The state to restore has other paths, shapes or dtypes than the checkpoint."""


class MemoryBudgetError(PerfkitError, RuntimeError):
    """No plan fits the memory budget. Nothing has run, so the state is as it was.

    Attributes:
        budget: The bytes allowed on each device.
        smallest: The smallest figure reached, or None if the compiler refused every plan.
    """

    budget: int
    smallest: int | None


class BuildError(PerfkitError, RuntimeError):
    """A native kernel cannot be built or loaded. It has the compiler's diagnostics, or names what to install."""


class RankError(PerfkitError, RuntimeError):
    """The processes of a job disagree, or one of them has failed or left. It names the ranks."""


class TuningError(PerfkitError, RuntimeError):
    """No candidate works, or none can be timed as asked. It lists each cause."""


class PerfkitWarning(UserWarning):
    """The base of perfkit's warnings."""


class CacheWarning(PerfkitWarning):
    """An executable could not be stored or reused. Results are unaffected; it costs a compile."""


class RematWarning(PerfkitWarning):
    """Rematerialization was asked for, but finds no block or saves no memory. Results are unaffected."""


class TuningWarning(PerfkitWarning):
    """A search could not be carried out, so an untuned setting is used."""


class RecompileWarning(PerfkitWarning):
    """A function keeps recompiling because an argument keeps changing."""
