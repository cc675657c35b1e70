"""Members of libraries that perfkit replaces, mostly for the length of a trace. A fingerprint sees the originals."""

import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from perfkit.fingerprint._access import MISSING

_lock = threading.Lock()
_users: Counter[tuple[type | ModuleType, str]] = Counter()
_replaced: dict[int, Any] = {}  # By a stand-in's id: what its class had under that name, or MISSING if inherited.


def original_of(member: Any) -> Any:
    return _replaced.get(id(member), member)


def added_to(cls: type) -> set[str]:
    """The names that the class has only because of a stand-in."""
    return {name for owner, name in list(_users) if owner is cls and original_of(vars(cls).get(name)) is MISSING}


@contextlib.contextmanager
def standing_in(owner: type | ModuleType, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Every thread sees the stand-in, so it must act as the original wherever it is not wanted."""
    plain: Any = type if isinstance(owner, type) else ModuleType  # A metaclass may forbid assignment.
    with _lock:
        if not _users[owner, name]:
            member = inspect.getattr_static(owner, name)
            stand_in = wrap(member)
            if callable(stand_in):
                functools.update_wrapper(stand_in, member, updated=())
            _replaced[id(stand_in)] = vars(owner).get(name, MISSING)
            plain.__setattr__(owner, name, stand_in)
        _users[owner, name] += 1
    try:
        yield
    finally:
        with _lock:
            _users[owner, name] -= 1
            if not _users[owner, name]:
                del _users[owner, name]
                own = _replaced.pop(id(vars(owner)[name]))
                if own is MISSING:
                    plain.__delattr__(owner, name)
                else:
                    plain.__setattr__(owner, name, own)
