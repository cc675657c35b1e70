"""The functions whose guards an audit has proved wrong. They are traced in every process until their code changes.

A request whose audit settled nothing is traced at the next start only. Both are kept as records,
so the disk cache and every later checkpoint carry it.
"""

from collections.abc import Callable
from typing import NamedTuple

from perfkit.cache import _manifest, _records
from perfkit.cache._manifest import Request

_FIELD = "distrusted"
_UNCONFIRMED = "unconfirmed"


class Suspect(NamedTuple):
    key: str  # Of the record for its name, which several functions can share.
    code: str  # A digest of its source, and of the functions that it names.


def key_of(function: str) -> str:
    return _manifest.digest_of(_FIELD, function)


def add(suspect: Suspect) -> None:
    codes = _codes(suspect.key)
    if suspect.code not in codes:
        _records.add(suspect.key, {_FIELD: [*codes, suspect.code]})


def includes(function: str, code: Callable[[], str]) -> bool:
    """`code` takes time, and is called only if the name is on the list."""
    codes = _codes(key_of(function))
    return bool(codes) and code() in codes


def is_unconfirmed(request: Request) -> bool:
    return (_records.find(_key_of_request(request)) or {}).get(_UNCONFIRMED) is True


def set_unconfirmed(request: Request, value: bool) -> None:
    if is_unconfirmed(request) != value:
        _records.add(_key_of_request(request), {_UNCONFIRMED: value})


def _key_of_request(request: Request) -> str:
    return _manifest.digest_of(_UNCONFIRMED, request.key)


def _codes(key: str) -> list[str]:
    codes = (_records.find(key) or {}).get(_FIELD)
    return codes if isinstance(codes, list) else []
