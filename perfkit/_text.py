"""Sizes, durations, switches and errors as text for people, parsers for such text, and two hashes of text."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

# Commas are accepted only from two on, as in 1,000,000, since a single one could be a decimal mark.
_NUMBER = r"(\d{1,3}(?:,\d{3}){2,}|\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?"
_UNIT = r"(?:([kmgtp]|kilo|mega|giga|tera|mebi|kibi|gibi|tebi)(i?))?(?:b|bytes?)?"
_SIZE = re.compile(rf"\s*{_NUMBER}\s*{_UNIT}\s*", re.I | re.A)
_PREFIXES = "kmgtp"
SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


def printable(text: str) -> str:
    """`text` with its control characters written as escapes, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def listed(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    """The first `limit` of `items`, and how many more there are."""
    shown = [printable(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append(f"and {len(items) - limit} more")
    return separator.join(shown)


def hash_text(text: str) -> str:
    """A 128-bit hash of `text`, in hexadecimal, that is the same in every process."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def size(count: float | None) -> str:
    """A number of bytes in decimal units, such as "1.5 GB"."""
    if count is None:
        return "unknown"
    exponent = int(math.log10(max(abs(count), 1)))
    power = min(exponent // 3, len(_PREFIXES))
    if power == 0:
        return f"{count:.0f} bytes"
    return f"{count / 1000**power:.4g} {_PREFIXES[power - 1].upper()}B"


def flops(count: float) -> str:
    """A number of floating-point operations, such as "1.5 GFLOP"."""
    power = min(int(math.log10(max(count, 1))) // 3, len(_PREFIXES))
    prefix = _PREFIXES[power - 1].upper() if power else ""
    return f"{count / 1000**power:.4g} {prefix}FLOP"


def parse_size(text: str) -> float:
    """The bytes that a text such as "12GiB" or "1.5g" stands for, or NaN if it is not a size.

    Only units with an `i` are powers of 1024, so an ambiguous `g` errs on the small side.
    """
    if len(text) >= 64:
        return math.nan
    match = _SIZE.fullmatch(text)
    if match is None:
        return math.nan
    digits, exponent, prefix, binary = match.groups("")
    count = float(re.sub("[_,]", "", digits) + exponent)
    if prefix:
        power = _PREFIXES.index(prefix[0].lower()) + 1
        base = 1024 if binary or prefix.lower().endswith("bi") else 1000
        count *= base**power
    elif not count.is_integer():
        return math.nan
    return round(count, 3)


def parse_switch(text: str) -> bool | None:
    """The value of a text such as "on" or "0", or None if it is not in `SWITCHES`."""
    return SWITCHES.get(text.strip().lower())


def duration(seconds: float) -> str:
    """A time in a unit that suits it, such as "12.3 ms"."""
    if seconds >= 999:
        return f"{seconds:,.0f} s"
    # From 0.9995 on, three digits of the next smaller unit would round to 1e+03.
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"


def first_line(error: BaseException) -> str:
    """The `summary` of the error's root cause, which is the end of its chain of `raise ... from`."""
    while error.__cause__ is not None:
        error = error.__cause__
    return summary(error)


def summary(error: BaseException) -> str:
    """The error's type and the first line of its message, cut at 300 characters."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def digest_of(*parts: Any) -> str:
    """The SHA-256 of `parts` as JSON with sorted keys, in hexadecimal."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
