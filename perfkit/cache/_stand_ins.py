"""Methods that perfkit replaces for the length of a trace. A fingerprint sees the originals."""

import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from perfkit.cache._access import MISSING

_lock = threading.Lock()
_users: Counter[tuple[type, str]] = Counter()
_replaced: dict[int, Any] = {}  # By a stand-in's id: what its class had under that name, or MISSING if inherited.


def original(member: Any) -> Any:
    return _replaced.get(id(member), member)


def added_to(cls: type) -> set[str]:
    """The names that the class has only because of a stand-in."""
    return {name for owner, name in list(_users) if owner is cls and original(vars(cls).get(name)) is MISSING}


@contextlib.contextmanager
def standing_in(cls: type, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """Every thread sees the stand-in, so it must act as the original wherever it is not wanted."""
    with _lock:
        if not _users[cls, name]:
            method = inspect.getattr_static(cls, name)
            stand_in = functools.update_wrapper(wrap(method), method, updated=())
            _replaced[id(stand_in)] = vars(cls).get(name, MISSING)
            type.__setattr__(cls, name, stand_in)
        _users[cls, name] += 1
    try:
        yield
    finally:
        with _lock:
            _users[cls, name] -= 1
            if not _users[cls, name]:
                del _users[cls, name]
                own = _replaced.pop(id(vars(cls)[name]))
                type.__delattr__(cls, name) if own is MISSING else type.__setattr__(cls, name, own)
