"""Sizes as people write them."""

import math
import numbers
import re
from typing import Any

_NUMBER = r"(\d{1,3}(?:,\d{3}){2,}|\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?"  # One comma could be a decimal mark.
_UNIT = r"(?:([kmgtp]|kilo|mega|giga|tera|mebi|kibi|gibi|tebi)(i?))?(?:b|bytes?)?"
_SIZE = re.compile(rf"\s*{_NUMBER}\s*{_UNIT}\s*", re.I | re.A)
_PREFIXES = "kmgtp"


def parse(budget: Any) -> int:
    """Bytes. Only units with an `i` are powers of 1024, so a doubtful one such as `g` errs on the small side."""
    size = math.nan
    if isinstance(budget, str):
        if len(budget) < 64 and (match := _SIZE.fullmatch(budget)):
            digits, exponent, prefix, binary = match.groups("")
            power = _PREFIXES.index(prefix[0].lower()) + 1 if prefix else 0
            base = 1024 if binary or prefix.lower().endswith("bi") else 1000
            size = float(re.sub("[_,]", "", digits) + exponent) * base**power
            size = round(size, 3) if prefix or size.is_integer() else math.nan
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
    else:
        raise TypeError(f"memory_budget must be a number of bytes or text such as '12GiB', not {budget!r}.")
    if not 1 <= size < math.inf:
        raise ValueError(
            f"memory_budget={budget!r} is not a size. Give the bytes for each device: 12e9, '12 GB' or '12GiB'."
        )
    return int(size)


def text(size: float) -> str:
    if size == math.inf:
        return "more than the device has"
    power = min(int(math.log10(max(size, 1))) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.4g} {_PREFIXES[power - 1].upper()}B" if power else f"{size:.0f} bytes"
