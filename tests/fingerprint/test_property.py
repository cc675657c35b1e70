"""Random programs: a stored executable is reused when nothing changed, and never when something did."""

import pytest

from processes import run


@pytest.mark.parametrize("part", range(8))
@pytest.mark.slow
def test_one_change_between_runs_never_gives_a_stale_result(tmp_path, thorough, part):
    if part and not thorough:
        pytest.skip("needs --thorough")
    count = 250 if thorough else 48
    cold, warm, changed = (
        run("generated.py", 1000 * part, count, tmp_path, variant, PYTHONHASHSEED=n)["cases"]
        for n, variant in enumerate(["base", "base", "changed"])
    )
    assert [case["value"] for case in warm] == [case["value"] for case in cold]
    assert [case["seed"] for case in changed if not case["is_right"]] == []
    assert [(case["seed"], case["reason"]) for case in warm if case["traced"] != case["is_opaque"]] == []
    differing = sum(before["value"] != after["value"] for before, after in zip(cold, changed, strict=True))
    assert differing > count / 2
    print(f"{count} programs, {sum(not case['traced'] for case in warm)} first-tier hits, {differing} changed results")
