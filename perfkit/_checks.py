"""Checks of users' options that several packages share. Each error names the option and its value."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def check_choice(option: str, value: Any, choices: Sequence[Any]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`. Types must match too, so 1 does not pass for True."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        valid = " or ".join(repr(choice) for choice in choices)
        raise ValueError(f"{option}={value!r} is not valid. Use {valid}.")


def check_count(name: str, value: Any, least: int) -> None:
    """Raise `ValueError` unless `value` is an integer of at least `least`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer of at least {least}.")


def as_tuple(option: str, value: Any, convert: Callable[[Any], Any], kind: str) -> tuple[Any, ...]:
    """Turn an option that takes None, one item or several into a tuple of converted items.

    If `convert` raises `TypeError`, the error says that an item must be `kind`, such as "an int".
    """
    if value is None:
        return ()
    items = value
    if isinstance(value, str) or not isinstance(value, Iterable):
        items = [value]
    try:
        return tuple(map(convert, items))
    except TypeError:
        raise TypeError(f"{option}={value!r} must be {kind} or a sequence of them.") from None
