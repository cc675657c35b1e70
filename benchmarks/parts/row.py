"""What a part reports through. It imports no JAX, so that a part can leave the device to PyTorch or pytest."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


class Skip(Exception):
    """The part does not apply here, for the reason given. A check that has already failed still fails the row."""


class Row:
    """A part's figures and checks. Each is written at once, so that a crash loses none.

    Attributes:
        device: The figures of the part `device`.
        scratch: A folder that all parts of the run share.
    """

    def __init__(self, file: Path, report: dict[str, Any]) -> None:
        self._file = file
        self._content = new_row("pending")
        self._rows = report["rows"]
        self.device = report["device"]
        self.scratch = file.parent

    @property
    def is_cpu(self) -> bool:
        return self.device["backend"] == "cpu"

    def sized(self, *, cpu: Any, accelerator: Any) -> Any:
        return cpu if self.is_cpu else accelerator

    def figure_of(self, part: str, name: str) -> Any:
        """An earlier part's figure, even if that part failed later on."""
        if name not in self._rows[part]["figures"]:
            raise RuntimeError(f"this needs {name} from {part}, which did not get that far")
        return self._rows[part]["figures"][name]

    def report(self, **figures: Any) -> None:
        """Names end in their unit: `_bytes`, `_ms` or `_seconds`. A list of `_ms` is shown as its median."""
        self._content["figures"].update(figures)
        write_json(self._file, self._content)

    def check(self, name: str, value: Any, *, passed: bool, expected: str) -> None:
        """A failed check fails the row, but the part goes on, so that its other figures are not lost."""
        self._content["checks"].append({"name": name, "value": value, "expected": expected, "passed": bool(passed)})
        write_json(self._file, self._content)

    def check_at_most(self, name: str, value: float, limit: float) -> None:
        self.check(name, float(value), passed=value <= limit, expected=f"at most {limit:.4g}")

    def check_at_least(self, name: str, value: float, limit: float) -> None:
        self.check(name, float(value), passed=value >= limit, expected=f"at least {limit:.4g}")

    def check_equal(self, name: str, value: Any, expected: Any) -> None:
        self.check(name, value, passed=value == expected, expected=str(expected))

    def finish(self, *, error: str = "", skipped: str = "") -> None:
        checks = self._content["checks"]
        faults = [f"{c['name']} is {c['value']}, expected {c['expected']}" for c in checks if not c["passed"]]
        if error:
            faults.append(error)
        if faults:
            self._content.update(status="failed", reason="; ".join(faults))
        elif skipped:
            self._content.update(status="skipped", reason=skipped)
        elif checks:
            self._content.update(status="passed")
        else:
            self._content.update(status="failed", reason="it checked nothing")
        write_json(self._file, self._content)


def new_row(status: str, reason: str = "") -> dict[str, Any]:
    return {"status": status, "reason": reason, "seconds": 0.0, "figures": {}, "checks": [], "output": ""}


def write_json(file: Path, content: Any) -> None:
    """Whole or not at all. NaN and infinity, which JSON lacks, become strings."""
    strict = json.loads(json.dumps(content), parse_constant=str)
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(json.dumps(strict, indent=2) + "\n")
    partial.replace(file)
