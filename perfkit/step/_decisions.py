"""The tuned settings that an executable was built with, as its manifest keeps them."""

from collections import Counter
from typing import Any

from perfkit.step._step import Step, Trace
from perfkit.tuning import _grid, _names, _selection


def hyperparams(step: Step, trace: Trace) -> dict[str, dict[str, Any]]:
    """By call name. Further calls of one function, with other signatures, are `name#2` and so on."""
    named = [(made.site.operation.name, made.candidate.config) for made in trace.decisions.values()]
    counts, found = Counter[str](), {}
    for name, config in [(_names.function_name(step.fn), trace.plan.hyperparams), *named]:
        if config:
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = dict(config)
    return found


def encode(step: Step, trace: Trace, own_record: str | None) -> dict[str, Any]:
    """A tuned step has a record of its own, which pins its calls whatever becomes of theirs."""
    is_pinned = own_record is not None
    entries = [(key, made.site.operation.name, is_pinned) for key, made in trace.decisions.items()]
    entries += [] if own_record is None else [(own_record, step.name, False)]
    return {
        "hyperparams": [[name, _grid.to_json(config)] for name, config in hyperparams(step, trace).items()],
        "decisions": [[key, name, pinned, _selection.basis(key, is_pinned=pinned)] for key, name, pinned in entries],
    }


def decode_hyperparams(calling: Any) -> dict[str, dict[str, Any]]:
    return {name: _grid.from_json(texts) for name, texts in calling["hyperparams"]}


def what_changed(calling: Any) -> str:
    """Empty if tracing now would choose the same settings."""
    entries = calling["decisions"]
    changed = [name for key, name, pinned, basis in entries if _selection.basis(key, is_pinned=pinned) != basis]
    return f"the tuned settings of {', '.join(dict.fromkeys(changed))} changed" if changed else ""
