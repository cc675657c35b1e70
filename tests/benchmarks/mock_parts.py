"""Parts that go wrong in each way. They import no JAX, so each starts at once."""

import os
import subprocess
import sys
import time

from parts.row import Skip


def device(row):
    row.report(name="Mock 100", backend="cuda", jax="0")
    row.check_equal("one", 1, 1)


def passes(row):
    row.report(step_ms=[1.0, 2.0, 9.0], cache=os.environ["PERFKIT_CACHE_DIR"])
    row.check_at_most("small_error", 0.5, 1)


def aborts(row):
    passes(row)
    print("last words")
    os.abort()


def exits(row):
    passes(row)
    os._exit(0)


def raises(row):
    row.figure_of("aborts", "absent")


def hangs(row):
    row.report(child=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)


def checks_nothing(row):
    row.report(step_ms=1.0)


def is_wrong_and_skips(row):
    row.check_at_most("nan_error", float("nan"), 1)
    raise Skip("no device")


def skips(row):
    raise Skip("no device")


def reads_the_output(row):
    with open(os.environ["REPORT"]) as file:
        row.report(report=file.read())
    passes(row)
