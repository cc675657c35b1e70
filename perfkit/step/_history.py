"""A function's executables so far, and the warning when there keep being more."""

from collections import Counter, deque

from perfkit.cache import _explain
from perfkit.cache._manifest import Request
from perfkit.errors import RecompileWarning
from perfkit.step._status import Status, StatusHolder

RECOMPILES_BEFORE_WARNING = 3
_SIGNATURES_COMPARED = 8
_MAX_STATUSES = 10_000


class History:
    def __init__(self, *, may_warn: bool) -> None:
        self._holders: deque[StatusHolder] = deque(maxlen=_MAX_STATUSES)
        self.requests: deque[Request] = deque(maxlen=_SIGNATURES_COMPARED)  # The latest first.
        self._causes: Counter[str] = Counter()
        self.may_warn = may_warn

    def statuses(self) -> list[Status]:
        return [holder.status for holder in list(self._holders)]

    def latest(self) -> Status | None:
        return self._holders[-1].status if self._holders else None

    def add(self, holder: StatusHolder, request: Request, *, is_expected: bool) -> RecompileWarning | None:
        """`is_expected` executables were asked for, by `precompile` or a tuning context, and are no surprise."""
        earlier, status = list(self.requests), holder.status
        self._holders.append(holder)
        self.requests.appendleft(request)
        if is_expected or not self.may_warn or not status.traced or not earlier:
            return None
        changed = min((_explain.changed_names(other.signature, request.signature) for other in earlier), key=len)
        cause = changed[0] if changed else "a static value"
        self._causes[cause] += 1
        if self._causes[cause] < RECOMPILES_BEFORE_WARNING:
            return None
        self.may_warn = False
        return RecompileWarning(
            f"{request.function} was traced {self._causes[cause]} more times because {cause} keeps changing. The last "
            f"time, {status.reason}. Keep shapes and dtypes fixed, pass changing values as arrays, and make functions "
            "once, outside the loop. If the variants are intended, precompile() them."
        )
