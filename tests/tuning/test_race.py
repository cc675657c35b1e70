"""The race against a simulated clock."""

import math
import random

import pytest

from perfkit.tuning import _timing


def race(costs, seed, incumbent=None, has_time=lambda _: True):
    """The machine drifts by tens of percent, jitters by 5%, and stalls one call in ten."""
    generator, calls, drift = random.Random(seed), dict.fromkeys(costs, 0), [0.0]

    def measure(rounds):
        samples = {name: [] for name in rounds[0]}
        for name in (name for order in rounds for name in order):
            calls[name] += 1
            drift[0] = 0.97 * drift[0] + generator.gauss(0, 0.03)
            stall = generator.uniform(1, 3) if generator.random() < 0.1 else 1
            samples[name].append(costs[name] * stall * math.exp(drift[0] + generator.gauss(0, 0.05)))
        return samples

    return _timing.race(list(costs), incumbent, measure, _timing.RaceRules(rounds=5), has_time), calls


@pytest.mark.slow
def test_the_winner_is_within_five_percent_of_the_best_on_a_noisy_machine():
    costs = {"default": 0.0108, "best": 0.01, "near": 0.0103, "a": 0.0107, "b": 0.0115, "c": 0.013, "d": 0.02}
    assert sum(race(costs, seed, "default")[0].winner in ("best", "near") for seed in range(200)) >= 190


@pytest.mark.slow
def test_noise_alone_rarely_unseats_the_incumbent():
    costs = dict.fromkeys("abcd", 0.01)
    assert sum(race(costs, seed, "a")[0].winner == "a" for seed in range(200)) >= 170


def test_clear_losers_drop_out_early_and_keep_their_timing():
    result, calls = race({"a": 0.01, "b": 0.0101, "slow": 0.1}, 0)
    assert calls["slow"] == 2 < calls["a"] and result.timings["slow"].mean > 0.05


def test_a_failure_never_wins_and_a_race_ends_with_its_time():
    result, calls = race({"a": math.inf, "b": 0.01, "c": 0.01}, 0, "a", has_time=lambda _: False)
    assert result.winner in ("b", "c") and set(result.timings) == {"b", "c"} and set(calls.values()) == {1}
