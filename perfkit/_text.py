"""Values as people read and write them."""

import hashlib
import json
import math
import re
from typing import Any

_NUMBER = r"(\d{1,3}(?:,\d{3}){2,}|\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?"  # One comma could be a decimal mark.
_UNIT = r"(?:([kmgtp]|kilo|mega|giga|tera|mebi|kibi|gibi|tebi)(i?))?(?:b|bytes?)?"
_SIZE = re.compile(rf"\s*{_NUMBER}\s*{_UNIT}\s*", re.I | re.A)
_PREFIXES = "kmgtp"
SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    power = min(int(math.log10(max(abs(count), 1))) // 3, len(_PREFIXES))
    return f"{count / 1000**power:.4g} {_PREFIXES[power - 1].upper()}B" if power else f"{count:.0f} bytes"


def parse_size(text: str) -> float:
    """Bytes, or NaN. Only units with an `i` are powers of 1024, so a doubtful `g` errs on the small side."""
    if len(text) >= 64 or not (match := _SIZE.fullmatch(text)):
        return math.nan
    digits, exponent, prefix, binary = match.groups("")
    power = _PREFIXES.index(prefix[0].lower()) + 1 if prefix else 0
    base = 1024 if binary or prefix.lower().endswith("bi") else 1000
    count = float(re.sub("[_,]", "", digits) + exponent) * base**power
    return round(count, 3) if prefix or count.is_integer() else math.nan


def parse_switch(text: str) -> bool | None:
    return SWITCHES.get(text.strip().lower())


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def first_line(error: BaseException) -> str:
    """Of the error that started it."""
    while error.__cause__ is not None:
        error = error.__cause__
    return summary(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
