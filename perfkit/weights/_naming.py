"""The rules of `names=`, which say how a tensor's name in a file corresponds to its path in a state.

`paths_for` applies them to a file's names, and `names_for` to a state's paths. Either way the first rule that matches
counts, and what no rule matches keeps its own name.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perfkit._text import listed, printable
from perfkit.errors import CheckpointMismatchError
from perfkit.weights._stacking import LAYER_NUMBER, Slicer, stacks_in
from perfkit.weights._tensors import Path, Tensor, join, split, suggest

NameRules = Sequence[tuple[str, str] | tuple[str, str, str | Callable[[np.ndarray], Any]]]

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LAYER = "{i}"
_EXPECTED = 'names must be a list of (name in the file, path in the state), and "transpose" or a function may follow'


class Pattern:
    """A name or a path, in which `{x}` stands for one part or a piece of one, and `{i}` for a layer's number."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.placeholders = list(dict.fromkeys(_PLACEHOLDER.findall(text)))
        pieces = _PLACEHOLDER.split(join(split(text)))  # Plain text and placeholders take turns.
        expression = re.escape(pieces[0])
        seen = set()
        for placeholder, plain in zip(pieces[1::2], pieces[2::2], strict=True):
            group = f"_{self.placeholders.index(placeholder)}"
            part = LAYER_NUMBER.pattern if placeholder == "i" else "[^/]+"
            expression += f"(?P={group})" if group in seen else f"(?P<{group}>{part})"
            expression += re.escape(plain)
            seen.add(group)
        self._expression = re.compile(expression)

    def match(self, path: Path) -> dict[str, str] | None:
        """The value of each placeholder, if `path` has this form."""
        found = self._expression.fullmatch(join(path))
        if found is None:
            return None
        return dict(zip(self.placeholders, found.groups(), strict=True))

    def fill(self, values: Mapping[str, str]) -> str:
        return _PLACEHOLDER.sub(lambda found: values[found[1]], self.text)


class NameRule(NamedTuple):
    """One entry of `names=`."""

    name: Pattern
    path: Pattern
    change: str | Callable[[np.ndarray], Any] | None

    def __str__(self) -> str:
        return f"({self.name.text!r}, {self.path.text!r})"

    def applied_to(self, tensor: Tensor) -> Tensor:
        """The tensor, transposed or passed through the rule's function."""
        change = self.change
        if callable(change):
            return Tensor(tensor.names, None, None, lambda: _call(change, tensor))
        if change is None or tensor.shape is None or len(tensor.shape) < 2:
            return tensor
        *leading, rows, columns = tensor.shape
        return tensor._replace(shape=(*leading, columns, rows), read=lambda: tensor.read().swapaxes(-1, -2))


class Named(NamedTuple):
    """A tensor, and the rule that gave it its path or name, if any."""

    tensor: Tensor
    rule: NameRule | None


def _call(function: Callable[[np.ndarray], Any], tensor: Tensor) -> np.ndarray:
    array = tensor.read()
    try:
        return np.asarray(function(array))
    except Exception as error:
        error.add_note(f"The function in names= was given {printable(tensor.label)}, of the shape {array.shape}.")
        raise


def parse_rules(names: Any, *, is_saving: bool) -> list[NameRule]:
    """Check `names=`, for the direction that it is used in."""
    if names is None:
        return []
    if not isinstance(names, list | tuple):
        raise TypeError(f"{_EXPECTED}. It is a {type(names).__name__}.")
    return [_parse_rule(entry, is_saving) for entry in names]


def _parse_rule(entry: Any, is_saving: bool) -> NameRule:
    has_form = isinstance(entry, list | tuple) and len(entry) in (2, 3)
    if not has_form or not all(isinstance(text, str) for text in entry[:2]):
        raise TypeError(f"{_EXPECTED}. It holds {entry!r}.")
    change = entry[2] if len(entry) == 3 else None
    if not (change is None or callable(change) or (isinstance(change, str) and change == "transpose")):
        raise ValueError(f"{_EXPECTED}. It holds {entry!r}.")
    rule = NameRule(Pattern(entry[0]), Pattern(entry[1]), change)
    if is_saving and callable(change):
        raise ValueError(f"The rule {rule} has a function, which serves only to load. Change the array yourself.")
    known, filled = (rule.path, rule.name) if is_saving else (rule.name, rule.path)
    for placeholder in filled.placeholders:
        if placeholder not in known.placeholders:
            raise ValueError(f"The rule {rule} has {{{placeholder}}} in {filled.text!r}, but not in {known.text!r}.")
    return rule


def paths_for(tensors: Mapping[str, Tensor], rules: Sequence[NameRule], label: str) -> dict[Path, Named]:
    """Give each tensor of the source that `label` names its path in the state."""
    found: dict[Path, Named] = {}
    for name, tensor in tensors.items():
        for path, named in _paths_of(split(name), tensor, rules):
            if path in found:
                raise CheckpointMismatchError(
                    printable(
                        f"{label} has two names for the path {join(path)}: {found[path].tensor.label} and {name}. "
                        "Give each a path of its own in names=. To stack layers, keep their number in the path."
                    )
                )
            found[path] = named
    used = {named.rule for named in found.values()}
    for rule in rules:
        if rule not in used:
            raise _idle_rule_error(rule, rule.name, list(tensors), f"name in {label}")
    return found


def _paths_of(name: Path, tensor: Tensor, rules: Sequence[NameRule]) -> Iterator[tuple[Path, Named]]:
    first = next((rule for rule in rules if rule.name.match(name) is not None), None)
    if first is None:
        yield name, Named(tensor, None)
        return
    for rule in rules:
        values = rule.name.match(name) if rule.name.text == first.name.text else None
        if values is not None:  # A name that is listed twice goes to both paths, as a tied weight does.
            yield split(rule.path.fill(values)), Named(rule.applied_to(tensor), rule)


def names_for(tensors: Mapping[Path, Tensor], rules: Sequence[NameRule]) -> list[tuple[str, Tensor]]:
    """Name a state's tensors for a file. A shared one is under each of its paths in `tensors`, the first one first."""
    named = []
    taken: set[str] = set()  # The tensors that a rule has named, by their own names.
    free = dict(tensors)
    for rule in rules:
        matches = [*_direct_matches(rule, free), *_stacking_matches(rule, free), *_unstacking_matches(rule, free)]
        if not matches:
            raise _idle_rule_error(rule, rule.path, list(map(join, tensors)), "path in the state")
        for match in matches:
            named.append((rule.name.fill(match.values), rule.applied_to(match.tensor)))
            for path in match.paths:
                taken.add(tensors[path].label)
                free.pop(path, None)
    for tensor in free.values():
        if tensor.label not in taken:
            taken.add(tensor.label)
            named.append((tensor.label, tensor))
    return named


class _Match(NamedTuple):
    """A tensor that a rule names."""

    values: dict[str, str]  # Of the rule's placeholders.
    tensor: Tensor
    paths: list[Path]  # Of the state's arrays that it is made of.


def _direct_matches(rule: NameRule, tensors: Mapping[Path, Tensor]) -> Iterator[_Match]:
    for path, tensor in tensors.items():
        values = rule.path.match(path)
        if values is not None:
            yield _Match(values, tensor, [path])


def _stacking_matches(rule: NameRule, tensors: Mapping[Path, Tensor]) -> Iterator[_Match]:
    """Those of a rule for stacked layers, if it matches nothing in a state that lists them."""
    if any(_direct_matches(rule, tensors)):
        return
    for path, stacks in stacks_in(tensors).items():
        values = rule.path.match(path)
        if values is not None and len(stacks) == 1:
            members = [own for own, tensor in tensors.items() if tensor.label in stacks[0].names]
            yield _Match(values, stacks[0], members)


def _unstacking_matches(rule: NameRule, tensors: Mapping[Path, Tensor]) -> Iterator[_Match]:
    """Those of a rule with a layer's number in its path, in a state that stacks its layers."""
    parts = split(rule.path.text)
    if _LAYER not in parts:
        return
    without_number = Pattern(join(tuple(part for part in parts if part != _LAYER)))
    slicer = Slicer()
    for path, tensor in tensors.items():
        values = without_number.match(path)
        if values is None or not tensor.shape or rule.path.match(path) is not None:
            continue
        for index in range(tensor.shape[0]):
            layer = slicer.layer(tensor, index)
            assert layer is not None
            yield _Match({**values, "i": str(index)}, layer, [path])


def _idle_rule_error(rule: NameRule, side: Pattern, known: Sequence[str], what: str) -> CheckpointMismatchError:
    shadowed = [name for name in known if side.match(split(name)) is not None]
    if shadowed:
        cause = f"is never used, since earlier rules take what it matches: {listed(shadowed, 3)} would have two names"
    else:
        cause = f"matches no {what}{printable(suggest(side.text, known))}. There are: {listed(known, 10)}"
    return CheckpointMismatchError(f"The rule {rule} {cause}.")


def check_paths_exist(offered: Mapping[Path, Named], used: set[Path], paths: Sequence[str]) -> None:
    """Raise for a rule that gave only paths that are not `used`, since the state's `paths` have nothing there."""
    effective = {offered[path].rule for path in used}
    for named in offered.values():
        if named.rule is not None and named.rule not in effective:
            near = printable(suggest(named.rule.path.text, paths))
            raise CheckpointMismatchError(
                f"The rule {named.rule} matches no path in the state{near}. There are: {listed(paths, 10)}."
            )
