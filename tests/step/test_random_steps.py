"""Random steps, of any containers, scalars, remat and microbatches, give what their framework's jit gives."""

import pytest

from examples import assert_same
from random_steps import Case

PARTS = 20


@pytest.mark.filterwarnings("ignore::perfkit.RematWarning")
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS))])
def test_a_random_step_gives_the_results_of_its_frameworks_jit(part, thorough):
    for seed in range(100 * part, 100 * part + (100 if thorough else 2)):
        case = Case.draw(seed)
        try:
            assert_same(case.train(case.by_perfkit()), case.train(case.by_its_framework()), rtol=1e-3)
        except Exception as error:
            error.add_note(str(case))
            raise


@pytest.mark.filterwarnings("ignore::perfkit.RematWarning")
def test_remat_within_a_tiny_loop_of_microbatches_compiles():
    case = Case(seed=0, framework="equinox", container=3, loss=5, scalars=(), remat="dots", microbatches=4)
    assert_same(case.train(case.by_perfkit()), case.train(case.by_its_framework()), rtol=1e-3)
