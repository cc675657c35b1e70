"""perfkit's exceptions and warnings.

Each exception derives from `PerfkitError` and from a built-in one, and each warning from `PerfkitWarning`. A plainly
wrong argument is an ordinary `TypeError` or `ValueError`.
"""

import pickle


class PerfkitError(Exception):
    """The base of perfkit's own errors. Catch it to handle them all.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> try:
        ...     perfkit.compile(jnp.sin, memory_budget="1KB")(jnp.ones(1000))
        ... except perfkit.PerfkitError as error:
        ...     print(type(error).__name__)
        MemoryBudgetError
    """


class CacheError(PerfkitError, RuntimeError):
    """An executable could not be stored or reused.

    Functions that load an executable raise it. A compiled step gives a `CacheWarning` instead, unless `strict=True`.

    Example:
        >>> import jax, jax.numpy as jnp, os, perfkit
        >>> from unittest import mock
        >>> compiled = jax.jit(jnp.negative).lower(1.0).compile()
        >>> with mock.patch.dict(os.environ, PERFKIT_SIGNING_KEY="the key of somebody else"):
        ...     perfkit.cache.save_compiled_fn("theirs", compiled)
        >>> perfkit.cache.load_compiled_fn("theirs")
        Traceback (most recent call last):
        perfkit.errors.CacheError: ...trust=True...
    """


class CorruptArtifactError(CacheError, pickle.UnpicklingError):
    """A file that should hold an executable or a native kernel is damaged, or holds something else.

    Example:
        >>> import pathlib, perfkit
        >>> _ = pathlib.Path("step-compiled.executable").write_text("something else")
        >>> perfkit.cache.load_compiled_fn(".", prefix="step")
        Traceback (most recent call last):
        perfkit.errors.CorruptArtifactError: ...step-compiled.executable is unusable: ...
    """


class StaleExecutableError(PerfkitError, RuntimeError):
    """An audit found that a stored executable is not the program that a trace gives, so its results may be wrong.

    The function is traced from then on, so it is safe to start the job again.

    Attributes:
        last_good_step: The latest checkpoint that the executable cannot have affected, or None if there is none.
        set_aside: If a save raised this error, the directory that the state went to instead. A `Checkpointer` opens it.

    Example:
        The cache cannot see whether two equal lists are the same object, so it takes these two steps for one.

        >>> import jax.numpy as jnp, perfkit
        >>> def make_step(first, second):
        ...     return perfkit.compile(lambda x: x + 1 if first is second else x + 10)
        >>> shared = [0]
        >>> _ = make_step(shared, shared)(jnp.zeros(()))
        >>> step = make_step([0], [0])
        >>> _ = step(jnp.zeros(()))
        >>> step.audit()
        Traceback (most recent call last):
        perfkit.errors.StaleExecutableError: ... was stale...
    """

    last_good_step: int | None
    set_aside: str | None


class CheckpointError(PerfkitError, RuntimeError):
    """A checkpoint cannot be read or written.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> with perfkit.Checkpointer("run") as checkpointer:
        ...     checkpointer.save(2, {"weights": jnp.ones(3)})
        ...     checkpointer.save(1, {"weights": jnp.ones(3)})
        Traceback (most recent call last):
        perfkit.errors.CheckpointError: ...steps are never overwritten...
    """


class CheckpointMismatchError(CheckpointError, ValueError):
    """The state to restore has other paths, shapes or dtypes than the checkpoint. The message lists them.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> with perfkit.Checkpointer("run") as checkpointer:
        ...     checkpointer.save(1, {"weights": jnp.ones(3)})
        ...     checkpointer.restore({"weights": jnp.ones(4)})
        Traceback (most recent call last):
        perfkit.errors.CheckpointMismatchError: The state does not match ...weights...
    """


class MemoryBudgetError(PerfkitError, RuntimeError):
    """No remat plan makes the step fit its `memory_budget`. Nothing has run, so the state is as it was.

    Attributes:
        budget: The bytes allowed on each device.
        smallest: The fewest bytes that any plan needed, or None if the compiler refused every plan.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> try:
        ...     perfkit.compile(jnp.sin, memory_budget="1KB")(jnp.ones(1000))
        ... except perfkit.MemoryBudgetError as error:
        ...     print(error.budget, error.smallest)
        1000 8000
    """

    budget: int
    smallest: int | None


class BuildError(PerfkitError, RuntimeError):
    """A native kernel cannot be built or loaded. The message has the compiler's diagnostics, or what to install.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> def step(x):
        ...     return perfkit.native.compile("this is not C++", "kernel")(x, out=x)
        >>> step(jnp.ones(3))
        Traceback (most recent call last):
        perfkit.errors.BuildError: ...
    """


class RankError(PerfkitError, RuntimeError):
    """The processes of a `jax.distributed` job disagree, or one has failed or left. The message names the ranks.

    Example:
        This step depends on the rank. One process can run it, but in a job of several, each gets a `RankError`.

        >>> import jax, numpy as np, perfkit
        >>> mesh = perfkit.DistributedUtils.create_mesh((-1,), ("data",))
        >>> step = perfkit.compile(lambda x: x.sum() + jax.process_index(), mesh=mesh)
        >>> try:
        ...     print(step(perfkit.shard_batch(np.ones(8), mesh)))
        ... except perfkit.RankError as error:
        ...     print(error)  # The ranks lowered different programs for ...
        8.0
    """


class TuningError(PerfkitError, RuntimeError):
    """No candidate of a tuning search works, or none can be timed as asked. The message lists each cause.

    Example:
        >>> import jax.numpy as jnp, perfkit
        >>> @perfkit.autotune(hyperparams={"rows": [2, 3]})
        ... def fold(x, rows=2):
        ...     return x.reshape(rows, -1).sum()
        >>> fold(jnp.ones(7))
        Traceback (most recent call last):
        perfkit.errors.TuningError: Every candidate for ...
    """


class PerfkitWarning(UserWarning):
    """The base of perfkit's warnings. Filter on it to silence them all, or to turn them all into errors.

    Example:
        >>> import jax.numpy as jnp, perfkit, warnings
        >>> with warnings.catch_warnings(action="error", category=perfkit.PerfkitWarning):
        ...     perfkit.compile(jnp.cos, remat="full")(jnp.ones(3))
        Traceback (most recent call last):
        perfkit.errors.RematWarning: ...
    """


class CacheWarning(PerfkitWarning):
    """An executable could not be stored or reused. That costs a trace or a compile, and changes no result.

    Example:
        The cache cannot check what a step reads from the environment, so this one is traced in every process.

        >>> import jax.numpy as jnp, os, perfkit, warnings
        >>> @perfkit.compile
        ... def step(x):
        ...     return x * float(os.environ.get("SCALE", 1))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = step(jnp.ones(3))
        >>> print(caught[0].category.__name__, caught[0].message)
        CacheWarning ...step will be traced again at every start...
    """


class RematWarning(PerfkitWarning):
    """Rematerialization was asked for, but finds no block or saves no memory. Results are unaffected.

    Example:
        >>> import jax.numpy as jnp, perfkit, warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = perfkit.compile(jnp.sin, remat="full")(jnp.ones(3))
        >>> print(caught[0].category.__name__, caught[0].message)
        RematWarning ...no repeated block was found...
    """


class TuningWarning(PerfkitWarning):
    """A tuning search could not be carried out, so an untuned setting is used.

    Example:
        A function that closes over a traced value, here `factor`, cannot be timed by itself.

        >>> import jax, jax.numpy as jnp, perfkit, warnings
        >>> @jax.jit
        ... def scale(x, factor):
        ...     @perfkit.autotune(hyperparams={"rows": [1, 2]})
        ...     def by_rows(x, rows=1):
        ...         return jax.lax.map(lambda row: row * factor, x, batch_size=rows)
        ...     return by_rows(x)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = scale(jnp.ones((4, 3)), 2.0)
        >>> print(caught[0].category.__name__, caught[0].message)
        TuningWarning ...it closes over a traced value...
    """


class RecompileWarning(PerfkitWarning):
    """A function keeps recompiling, because the shape, dtype or static value of one argument keeps changing.

    Example:
        >>> import jax.numpy as jnp, perfkit, warnings
        >>> step = perfkit.compile(lambda batch: batch.sum())
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     for rows in 1, 2, 3, 4:
        ...         _ = step(jnp.ones(rows))
        >>> print(caught[0].category.__name__, caught[0].message)
        RecompileWarning ...keeps changing...
    """
