"""Sizes as people write them."""

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgtp])(i?))?(?:b|bytes?)?\s*", re.I | re.A)
_PREFIXES = "kmgtp"


def parse(budget: Any) -> int:
    """Bytes. Only units with an `i` are powers of 1024, so a doubtful one such as `g` errs on the small side."""
    size = math.nan
    if isinstance(budget, str):
        if len(budget) < 64 and (match := _SIZE.fullmatch(budget)):
            digits, exponent, prefix, binary = match.groups("")
            power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
            size = float(digits.replace("_", "") + exponent) * (1024 if binary else 1000) ** power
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
