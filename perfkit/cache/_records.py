"""Records: the small JSON results of searches, kept in memory, on disk and in checkpoints. This imports no JAX.

They are data, so they are not signed and need no trust. Whoever reads one checks that it makes sense.

Two outcomes of audits are kept as records too, so that the disk cache and every later checkpoint carry them:

- A function is *distrusted* once an audit has proved its guards wrong. It is traced in every process until its code
  changes.
- A request is *unconfirmed* if its audit settled nothing. It is traced at the next start only.
"""

import contextlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from perfkit import _files, _report, _text
from perfkit.cache import _manifest
from perfkit.cache._manifest import Request
from perfkit.cache._settings import cache_directory, is_cache_enabled

FORMAT = 1
DIRECTORY = "records"
MAX_RECORDS = 4096  # In memory.
MAX_RECORD_BYTES = 2**20  # In one file.
MAX_BYTES = 16 * 2**20  # In a checkpoint.
_ENVELOPE_BYTES = 64  # Room for the JSON around a checkpoint's records and starts.
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.json")
_LOCK_SECONDS = 30
_DISTRUSTED = "distrusted"
_UNCONFIRMED = "unconfirmed"

Record = dict[str, Any]  # Its "trials", if it has any, are merged entry by entry. The rest is the latest writer's.

_lock = threading.Lock()
_known: dict[str, Record] = {}  # Made, used or restored by this process, the latest last.


# In memory and on disk


def find_record(key: str, *, on_disk: bool = True) -> Record | None:
    """The record for `key`, from memory or, with `on_disk`, from the disk cache."""
    record = _known.get(key)
    if record is None and on_disk and is_cache_enabled():
        with _logging_disk_faults():
            record = _read(_path(key))
        if record is not None:
            _remember(key, record)
    return record


def add_record(key: str, record: Record, *, on_disk: bool = True) -> None:
    """Keep `record` in memory and, with `on_disk`, in the disk cache. An earlier record's trials are merged in."""
    record = _merged(_known.get(key), record)
    if on_disk and is_cache_enabled():
        with _logging_disk_faults():
            path = _path(key)
            _files.make_private_directory(path.parent)
            with filelock.FileLock(path.parent / "lock", timeout=_LOCK_SECONDS, mode=0o600):
                record = _merged(_read(path), record)
                _files.write(path, json.dumps({"format": FORMAT, **record}, indent=1).encode())
    _remember(key, record)


def known() -> dict[str, Record]:
    """The records in memory, the latest last."""
    return dict(_known)


def clear() -> None:
    """Forget the records in memory."""
    _known.clear()


def record_files() -> list[Path]:
    """The files of the disk cache's records."""
    paths = (cache_directory() / DIRECTORY).glob("*.json")
    return [path for path in paths if _FILE_NAME.fullmatch(path.name)]


def delete_record_files() -> None:
    """Delete the disk cache's records. A failure is only logged."""
    with _logging_disk_faults():
        for path in record_files():
            path.unlink(missing_ok=True)


def _remember(key: str, record: Record) -> None:
    with _lock:
        _known.pop(key, None)
        _known[key] = record
        while len(_known) > MAX_RECORDS:
            oldest = next(iter(_known))
            del _known[oldest]


def _merged(old: Record | None, new: Record) -> Record:
    if old is None or not isinstance(old.get("trials"), dict) or "trials" not in new:
        return new
    return {**new, "trials": {**old["trials"], **new["trials"]}}


def _path(key: str) -> Path:
    return cache_directory() / DIRECTORY / f"{key}.json"


def _read(path: Path) -> Record | None:
    try:
        return _parse(_files.read(path, MAX_RECORD_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        _report.fallback(f"The record {path} is ignored: {error}.", cause=("record", path.parent))
        return None


def _parse(data: bytes) -> Record:
    _manifest.check_nesting(data)
    record = json.loads(data)
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        raise ValueError("it is not laid out as a record")
    version = record.pop("format")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, and this perfkit reads up to {FORMAT}")
    return record


@contextlib.contextmanager
def _logging_disk_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:  # The search for the executable warns of an unusable cache.
        _report.log.info("Records are not kept on disk: %s", error)


# In checkpoints


def export(records: dict[str, Record], starts: dict[str, Any]) -> bytes:
    """JSON with the latest records that fit the limit, and the starts, which are small. Empty if there are neither."""
    latest_first = {}
    room = MAX_BYTES - _ENVELOPE_BYTES - len(json.dumps(starts))
    for key, record in reversed(records.items()):
        room -= len(json.dumps({key: record}))
        if room < 0:
            break
        latest_first[key] = record
    if not latest_first and not starts:
        return b""
    tables = {"format": FORMAT, "records": dict(reversed(latest_first.items()))}
    if starts:
        tables["starts"] = starts
    return json.dumps(tables).encode()


def unpack(data: bytes) -> tuple[dict[str, Record], Any]:
    """The records and the starts that `export` wrote. Raises `ValueError`."""
    tables = _parse(data)
    records = tables.get("records")
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise ValueError("they are not a table")
    return records, tables.get("starts")


def adopt(records: dict[str, Record]) -> None:
    """Take a checkpoint's records in the place of this process's, so that a resumed run goes on as it was."""
    for key, record in records.items():
        _remember(key, record)


# The outcomes of audits


class Suspect(NamedTuple):
    """A function under audit, as `distrust` would record it."""

    key: str  # Of the record for its name, which several functions can share.
    code: str  # A digest of its source, and of the functions that it names.


def suspect_key(function: str) -> str:
    """The key of the record that lists the distrusted functions of this name."""
    return _text.digest_of(_DISTRUSTED, function)


def distrust(suspect: Suspect) -> None:
    """Record that a function's guards were wrong."""
    codes = _distrusted_codes(suspect.key)
    if suspect.code not in codes:
        add_record(suspect.key, {_DISTRUSTED: [*codes, suspect.code]})


def is_distrusted(function: str, code: Callable[[], str]) -> bool:
    """Whether a function's guards were found wrong. `code` takes time, so it is called only if the name is listed."""
    codes = _distrusted_codes(suspect_key(function))
    if not codes:
        return False
    return code() in codes


def is_unconfirmed(request: Request) -> bool:
    """Whether the last audit of this request settled nothing."""
    record = find_record(_unconfirmed_key(request))
    return record is not None and record.get(_UNCONFIRMED) is True


def set_unconfirmed(request: Request, value: bool) -> None:
    """Record whether the last audit of this request settled nothing."""
    if is_unconfirmed(request) != value:
        add_record(_unconfirmed_key(request), {_UNCONFIRMED: value})


def _unconfirmed_key(request: Request) -> str:
    return _text.digest_of(_UNCONFIRMED, request.key)


def _distrusted_codes(key: str) -> list[str]:
    record = find_record(key)
    if record is None or not isinstance(record.get(_DISTRUSTED), list):
        return []
    return record[_DISTRUSTED]
