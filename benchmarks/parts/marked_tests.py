"""The tests that are marked for this kind of device. It imports no JAX, which tests/conftest.py must configure."""

import os
from collections import Counter

import pytest

from parts.row import ROOT, Row, Skip

MARKS = {"cuda": ["gpu"], "tpu": ["tpu"], "cpu": ["gpu", "tpu"]}


class Recorder:
    """A pytest plugin that makes a check of each test as it ends."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.counts = Counter[str]()
        self.skip_reasons: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.row.check_equal(f"collecting {report.nodeid}", report.outcome, "passed")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if "cudnn" in item.name and self.row.device["dtype"] != "bfloat16":
            pytest.skip("cuDNN's attention needs compute capability 8.0")

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is None and call.when != "call":
            return
        if call.excinfo is None:
            outcome = "passed"
        elif call.excinfo.typename in ("Skipped", "XFailed", "MissingCompilerError"):
            outcome = "skipped"
            self.skip_reasons.add(str(call.excinfo.value))
        else:
            outcome = "failed"
            print(call.excinfo.getrepr(style="short"))  # Now, in case a later test crashes.
        self.counts[outcome] += 1
        self.row.report(**self.counts, skipped_because=sorted(self.skip_reasons) or None)
        if outcome != "skipped":
            self.row.check_equal(item.nodeid, outcome, "passed")


def marked_files(marks: list[str]) -> list[str]:
    """Other files import packages that need not be installed. Those in tests/ahead are for hardware that is absent."""
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if file.parent.name != "ahead"]
    return [str(file) for file in files if any(f"mark.{mark}" in file.read_text() for mark in marks)]


def run(row: Row) -> None:
    backend = row.device["backend"]
    os.environ["PERFKIT_TEST_PLATFORM"] = row.sized(cpu="cpu", accelerator=f"{backend},cpu")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-m", " or ".join(MARKS[backend]), "-v", "--tb=line", "--capture=tee-sys", "-p", "no:cacheprovider"]
    # The tests make warnings errors, and JAX gives this one on a TPU machine with the default settings.
    arguments += ["-W", "ignore:Transparent hugepages", "--continue-on-collection-errors"]
    recorder = Recorder(row)
    code = pytest.main([*arguments, *marked_files(MARKS[backend])], plugins=[recorder])

    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {code!r}")
    if not recorder.counts["passed"]:
        raise Skip("every marked test was skipped")
