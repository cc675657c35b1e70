"""Counting traces and compiles without asking perfkit."""

import contextlib
import io

import jax

_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compiles.append(event) if event.endswith("backend_compile_duration") else None
)


def note_trace():
    """Prints, because a counter that a step changed would be part of its fingerprint."""
    print("[trace]")


@contextlib.contextmanager
def counted():
    counts, before = {}, len(_compiles)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        yield counts
        jax.effects_barrier()
    counts.update(traces=out.getvalue().count("[trace]"), compiles=len(_compiles) - before, output=out.getvalue())
