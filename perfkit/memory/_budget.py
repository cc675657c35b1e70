"""The option `memory_budget`."""

import math
import numbers
from typing import Any

from perfkit import _text


def parse_budget(budget: Any) -> int:
    if isinstance(budget, str):
        size = _text.parse_size(budget)
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
    else:
        raise TypeError(f"memory_budget must be a number of bytes or text such as '12GiB', not {budget!r}.")
    if not 1 <= size < math.inf:
        raise ValueError(
            f"memory_budget={budget!r} is not a size. Give the bytes for each device: 12e9, '12 GB' or '12GiB'."
        )
    return int(size)


def budget_text(size: float) -> str:
    return "more than the device has" if size == math.inf else _text.size(size)
