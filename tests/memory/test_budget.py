import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import perfkit
from counting import counted
from examples import assert_same
from perfkit.memory import _policies
from perfkit.memory._policies import DOTS, FULL, NONE
from perfkit.planning import _ladder
from perfkit.planning._ladder import Estimate
from towers import Block, Tower, equinox_step, equinox_tower, inputs, step, with_optimizer

X = inputs(0, 2048)


class Stage(Tower):
    def __init__(self):
        super().__init__(4)


def figure(**options):
    return perfkit.compile(step, **options).precompile(*with_optimizer(Tower(6)), X).memory_bytes


@pytest.mark.slow
def test_a_budget_is_met_by_a_mix_which_is_not_searched_for_again(tmp_path, monkeypatch, capsys):
    budget = (2 * figure() + figure(remat="full")) // 3
    compiled, state = perfkit.compile(step, memory_budget=budget), with_optimizer(Tower(6))
    with counted() as counts:
        loss = compiled(*state, X)
    plan = compiled.status().remat
    assert compiled.status().memory_bytes <= budget and counts["compiles"] <= 6
    assert plan["Block 0"] != "none" and plan["Block 5"] == "none" and state[1].step[...] == 1
    assert "x none takes" in capsys.readouterr().err
    assert_same(loss, nnx.jit(step)(*with_optimizer(Tower(6)), X))
    with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, state)

    for key, expected in ("the tests' key", (0, 0)), ("a stranger's", (1, 1)):
        monkeypatch.setenv("PERFKIT_CACHE_DIR", str(tmp_path / key))
        monkeypatch.setenv("PERFKIT_SIGNING_KEY", key)
        perfkit.cache.clear_cache()
        with perfkit.Checkpointer(tmp_path / "run") as checkpointer:
            if expected[0]:
                with pytest.warns(perfkit.CacheWarning, match="another key"):
                    state = checkpointer.restore(state)
            else:
                state = checkpointer.restore(state)
        with counted() as counts:
            status = perfkit.compile(step, memory_budget=budget).precompile(*state, X)
        assert ((counts["traces"], counts["compiles"]), status.remat) == (expected, plan)


@pytest.mark.slow
def test_stages_that_are_too_large_give_way_to_their_blocks():
    def prepared(**options):
        stages = nnx.Sequential(Stage(), Stage())
        return perfkit.compile(step, **options).precompile(*with_optimizer(stages), X)

    coarse, fine = (prepared(remat_on=cls).memory_bytes for cls in (Stage, Block))
    status = prepared(memory_budget=(budget := (coarse + 3 * fine) // 4))
    assert status.memory_bytes <= budget < coarse and status.remat["Block 0"] != "none"


@pytest.mark.slow
def test_an_ample_budget_takes_one_compile():
    state = with_optimizer(Tower())
    with counted() as counts:
        status = perfkit.compile(step, memory_budget="1 GiB").precompile(*state, X)
    assert (counts["traces"], counts["compiles"], set(status.remat.values())) == (1, 1, {"none"})


@pytest.mark.slow
def test_equinox_under_a_budget_with_one_policy():
    arguments = *equinox_tower(5), X, jax.random.key(0)
    budget = 0.85 * perfkit.compile(equinox_step).precompile(*arguments).memory_bytes
    lowered = perfkit.compile(equinox_step, memory_budget=budget, remat="full").lower(*arguments)
    status = perfkit.compile(equinox_step, memory_budget=budget, remat="full").precompile(*arguments)
    assert status.memory_bytes <= budget and set(status.remat.values()) == {"full", "none"}
    assert "optimization_barrier" in lowered.as_text()


@pytest.mark.parametrize(
    ("make", "budget", "message"),
    [
        (Tower, 100_000, "microbatches"),
        (Tower, 64, "arguments alone"),
        (lambda: Block(nnx.Rngs(0)), 100_000, "no repeated"),
    ],
)
@pytest.mark.slow
def test_an_impossible_budget_changes_nothing(make, budget, message):
    model, optimizer = with_optimizer(make())
    before = jax.tree.map(jnp.copy, nnx.state(model))
    with pytest.raises(perfkit.MemoryBudgetError, match=message) as caught:
        perfkit.compile(step, memory_budget=budget)(model, optimizer, X)
    assert f"{caught.value.smallest:,} bytes" in str(caught.value) and caught.value.smallest > budget
    assert_same(nnx.state(model), before)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ("12GiB", 12 * 2**30),
        ("12 GB", 12e9),
        ("1.5g", 1.5e9),
        ("12e9", 12e9),
        (12e9, 12e9),
        (" 512mi ", 2**29),
        ("64 B", 64),
        ("12,000,000", 12e6),
        ("2 gigabytes", 2e9),
        ("2 gibibytes", 2**31),
        ("2.01k", 2010),
    ],
)
def test_budgets_read_as_people_type_them(budget, expected):
    assert _policies.parse_budget(budget) == expected


@pytest.mark.parametrize(
    "budget", ["", "lots", "12 GiBs", "-1GB", "1,5g", "1.5", "80%", "0", 0.8, -1, True, float("nan"), float("inf"), [1]]
)
def test_nonsense_is_refused_at_once(budget):
    with pytest.raises((ValueError, TypeError), match="memory_budget"):
        perfkit.compile(step, memory_budget=budget)


@pytest.mark.parametrize("depth", [4, 40, 400])
def test_the_search_takes_few_probes_at_any_depth(depth):
    blocks = [f"Block {n}" for n in range(depth)]
    kept = {NONE: 100, DOTS: 40, FULL: 5}
    estimates = {
        p: dict.fromkeys(blocks, Estimate(kept[p], 100, 95, cost, 1)) for p, cost in ((DOTS, 1.0), (FULL, 9.0))
    }
    rungs, probed = _ladder.ladder(blocks, estimates), []

    def measure(plan):
        probed.append(300 + 0.7 * sum(kept[policy] for policy in plan.values()))
        return probed[-1]

    most, least, budget = measure(rungs[0].by_block), measure(rungs[-1].by_block), 300 + 42 * depth
    _ladder.search(rungs, most, least, budget, measure)
    assert len(probed) <= 6 and max(size for size in probed if size <= budget) >= min(0.98 * budget, budget - 42)
