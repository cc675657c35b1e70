import pytest

from processes import run


@pytest.mark.slow
def test_every_road_is_fingerprinted_or_sent_to_the_program_tier(tmp_path):
    cold, warm, changed = (
        run("roads.py", value, steps, tmp_path, PYTHONHASHSEED=steps)["cases"]
        for value, steps in [(2, 100), (2, 200), (5, 100)]
    )
    for cases, value in (cold, 2), (warm, 2), (changed, 5):
        assert {name: case["value"] for name, case in cases.items() if case["value"] != pytest.approx(value)} == {}
    assert {name: case["reason"] for name, case in warm.items() if case["traced"] and case["for"] is None} == {}
    assert {name: case["reason"] for name, case in warm.items() if (case["for"] or "") not in case["reason"]} == {}
    assert [name for name, case in warm.items() if case["compiles"]] == []
    assert "V changed" in changed["global"]["reason"]
    assert "the code of road_settings.scale changed" in changed["module function"]["reason"]
    assert "ARGS.rate changed" in changed["argparse"]["reason"]
