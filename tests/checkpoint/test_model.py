"""Random sequences of saves, signals, kills, NaNs, rewinds and flipped bits, against a plain model of the rules.

A kill is a copy of the directory, taken at some moment of a save, from which a new checkpointer carries on.
"""

import contextlib
import itertools
import math
import random
import shutil
import signal
import warnings
from typing import NamedTuple
from unittest import mock

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import perfkit
from perfkit._compat.orbax_manager import Manager
from perfkit.checkpoint import _integrity, _items

SHARES = 8
MOMENTS = {
    "before the seal": (_integrity, "seal"),
    "before the commit": (_items.BundleHandler, "finalize"),
    "before the deletions": (Manager, "discard"),
}


class Saved(NamedTuple):
    seed: int
    loss: float | None
    has_nan: bool
    is_damaged: bool = False


def weights(seed, has_nan=False):
    values = np.random.default_rng(seed).normal(size=600).astype(np.float32)
    values[seed % 600] *= math.nan if has_nan else 1
    return {"w": jnp.asarray(values)}


class Rules(NamedTuple):
    count: int | None
    ranked_by: str | None
    mode: str
    interval: int
    has_markers: bool

    def open(self, directory):
        modes = ocp.options.AtomicityMode
        options = ocp.CheckpointManagerOptions(
            best_fn=(lambda metrics: metrics["loss"]) if self.ranked_by == "best_fn" else None,
            best_mode=self.mode,
            keep_checkpoints_without_metrics=False,
            atomicity_options=ocp.options.AtomicityOptions(mode=modes.COMMIT_FILE if self.has_markers else modes.AUTO),
        )
        return perfkit.Checkpointer(
            directory,
            max_to_keep=self.count,
            keep_best=("loss", self.mode) if self.ranked_by == "keep_best" else None,
            save_interval_steps=self.interval,
            handle_signals=True,
            options=options,
        )

    def ranking(self, steps):
        """The best first, without those that have no number."""
        ranked = [step for step, saved in steps.items() if saved.loss is not None and not math.isnan(saved.loss)]
        return sorted(ranked, key=lambda step: steps[step].loss, reverse=self.mode == "max")

    def must_keep(self, steps):
        if self.count is None:
            return set(steps)
        kept = {max(steps), max((step for step in steps if not steps[step].has_nan), default=max(steps))}
        if self.ranked_by == "best_fn":
            return kept.union(self.ranking(steps)[: self.count])
        return kept.union(sorted(steps)[-self.count :], self.ranking(steps)[: self.ranked_by is not None])


class Job:
    def __init__(self, root, seed):
        self.random = random.Random(seed)
        choose = self.random.choice
        self.rules = Rules(
            count=choose([None, 1, 1, 2, 3]),
            ranked_by=choose([None, "keep_best", "best_fn"]),
            mode=choose(["min", "max"]),
            interval=choose([1, 1, 2]),
            has_markers=self.random.random() < 0.3,
        )
        self.directories = (root / str(number) for number in itertools.count())
        self.directory = next(self.directories)
        self.steps = {}
        self.checkpointer = None
        self.restart()

    def restart(self):
        if self.checkpointer is not None:
            self.checkpointer.close()
        self.checkpointer = self.rules.open(self.directory)
        intact = [step for step, saved in self.steps.items() if not saved.is_damaged]
        if self.steps and not intact:
            with pytest.raises(perfkit.CheckpointError, match="No step is intact"):
                self.checkpointer.restore_or_init(lambda: weights(0))
            self.checkpointer.rewind(0)
            self.steps = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", perfkit.PerfkitWarning)
            state, self.step = self.checkpointer.restore_or_init(lambda: weights(0))
        assert self.step == max(intact, default=0)
        self.passed_over = {step for step in self.steps if step > self.step}
        assert sum("damaged" in str(warning.message) for warning in caught) == len(self.passed_over)
        self.check_state(state, self.steps.get(self.step, Saved(0, None, False)))

    def check_state(self, state, saved):
        np.testing.assert_array_equal(state["w"], weights(saved.seed, saved.has_nan)["w"])

    def begin_writing(self):
        self.steps = {step: saved for step, saved in self.steps.items() if step not in self.passed_over}
        self.passed_over = set()

    def save(self, *, is_signalled=False, force=False):
        self.step += 1
        loss = self.random.choice([None, math.nan, self.random.random(), self.random.random()])
        saved = Saved(self.random.randrange(1, 10**6), loss, self.random.random() < 0.3)
        is_due = is_signalled or force or not self.steps or self.step % self.rules.interval == 0
        state, metrics = weights(saved.seed, saved.has_nan), None if loss is None else {"loss": loss}
        assert self.checkpointer.save(self.step, state, metrics=metrics, force=force) == is_due
        assert self.checkpointer.preempted == is_signalled
        self.checkpointer.wait()
        if not is_due:
            return None
        self.begin_writing()
        self.steps[self.step] = saved
        before = dict(self.steps)
        kept, wanted = set(self.checkpointer.all_steps()), self.rules.must_keep(self.steps)
        # Orbax fills up its best with steps that have no number, and keeps all while there are few.
        spare = (self.rules.count or 0) * (self.rules.ranked_by == "best_fn")
        assert wanted <= kept <= set(self.steps) and len(kept - wanted) <= spare
        self.steps = {step: self.steps[step] for step in kept}
        return before

    def preempt(self):
        signal.raise_signal(signal.SIGTERM)
        self.save(is_signalled=True)
        self.restart()

    def kill(self):
        moment = self.random.choice(list(MOMENTS)[: 2 if self.rules.count is None else 3])
        owner, name = MOMENTS[moment]
        original, image = getattr(owner, name), next(self.directories)

        def copy_first(*args):
            shutil.copytree(self.directory, image)
            return original(*args)

        with mock.patch.object(owner, name, copy_first):
            self.steps = self.save(force=True)
        if moment != "before the deletions":
            del self.steps[self.step]
        self.directory = image
        self.restart()

    def rewind(self):
        target = self.random.choice([0, *(step for step, saved in self.steps.items() if not saved.is_damaged)])
        later = {step: saved for step, saved in self.steps.items() if step > target and step not in self.passed_over}
        if later and target:
            self.checkpointer.restore(weights(0), target)
            with pytest.raises(perfkit.CheckpointError, match="rewind"):
                self.checkpointer.save(target + 1, weights(0), force=True)
        aside = self.directory / "set-aside"
        earlier_places = set(aside.glob("rewound-*"))
        self.checkpointer.rewind(target)
        places = set(aside.glob("rewound-*")) - earlier_places
        assert {int(path.name) for place in places for path in place.iterdir()} == set(later)
        self.begin_writing()
        self.steps = {step: saved for step, saved in self.steps.items() if step <= target}
        self.step = target

    def flip(self):
        intact = [step for step, saved in self.steps.items() if not saved.is_damaged]
        if not intact:
            return
        step = self.random.choice([max(intact), *intact])
        files = (self.directory / str(step) / "state" / "ocdbt.process_0" / "d").iterdir()
        file = max(files, key=lambda path: path.stat().st_size)
        data = bytearray(file.read_bytes())
        data[self.random.randrange(200, 1800)] ^= 1 << self.random.randrange(8)
        file.write_bytes(data)
        self.steps[step] = self.steps[step]._replace(is_damaged=True)
        self.restart()

    def check(self):
        assert self.checkpointer.all_steps() == sorted(self.steps)
        if self.rules.ranked_by:
            usable = {step: saved for step, saved in self.steps.items() if step not in self.passed_over}
            assert self.checkpointer.best_step() == next(iter(self.rules.ranking(usable)), None)

    def check_every_step(self):
        with self.rules.open(self.directory) as reader:
            for step, saved in self.steps.items():
                damage = pytest.raises(perfkit.CheckpointError, match="damaged")
                with damage if saved.is_damaged else contextlib.nullcontext():
                    self.check_state(reader.restore(weights(0), step), saved)
                assert repr((reader.metrics(step) or {}).get("loss")) == repr(saved.loss)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.slow
def test_the_rules_hold_after_every_event(tmp_path, share, thorough):
    for seed in range(share, 1000 if thorough else 2 * SHARES, SHARES):
        job = Job(tmp_path / str(seed), seed)
        events = [job.save, job.preempt, job.kill, job.rewind, job.flip, job.restart]
        try:
            for event in job.random.choices(events, weights=[8, 1, 2, 1, 1.5, 1], k=10):
                event()
                job.check()
            job.check_every_step()
        except BaseException as error:
            error.add_note(f"seed {seed}, {job.rules}, {job.steps}")
            raise
        finally:
            job.checkpointer.close()
        shutil.rmtree(tmp_path / str(seed))
