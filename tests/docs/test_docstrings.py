"""Every public name has an example, and every example runs."""

import doctest
import inspect

import pytest

import perfkit

MODULES = [
    perfkit,
    *(getattr(perfkit, name) for name in ("benchmarking", "cache", "kernels", "native", "tuning", "xla")),
]
NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def examples_of(name):
    return [test for test in doctest.DocTestFinder().find(NAMES[name], name, globs={}) if test.examples]


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_an_example(name):
    assert ">>> " in NAMES[name].__doc__


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_its_examples_print_what_they_say(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in examples_of(name):
        runner.run(test, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)
