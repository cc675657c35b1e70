"""Records: small JSON results of searches, in memory, on disk and in checkpoints.

They are data, so they are not signed and need no trust. Whoever reads one checks that it makes sense.

The functions whose guards an audit has proved wrong. They are traced in every process until their code changes.

A request whose audit settled nothing is traced at the next start only. Both are kept as records,
so the disk cache and every later checkpoint carry it.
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
MAX_RECORDS = 4096
MAX_RECORD_BYTES = 2**20
MAX_BYTES = 16 * 2**20
FILE_NAME = re.compile(r"[0-9a-f]{64}\.json")
_LOCK_SECONDS = 30

Record = dict[str, Any]  # Its "trials", if it has any, are merged entry by entry. The rest is the latest writer's.

_lock = threading.Lock()
_known: dict[str, Record] = {}  # Made, used or restored by this process, the latest last.


def find_record(key: str, *, on_disk: bool = True) -> Record | None:
    record = _known.get(key)
    if record is None and on_disk and is_cache_enabled():
        with _disk_faults():
            record = _read(_path(key))
        if record is not None:
            _remember(key, record)
    return record


def add_record(key: str, record: Record, *, on_disk: bool = True) -> None:
    record = _merged(_known.get(key), record)
    if on_disk and is_cache_enabled():
        with _disk_faults():
            path = _path(key)
            _files.make_private_directory(path.parent)
            with filelock.FileLock(path.parent / "lock", timeout=_LOCK_SECONDS, mode=0o600):
                record = _merged(_read(path), record)
                _files.write(path, json.dumps({"format": FORMAT, **record}, indent=1).encode())
    _remember(key, record)


def known() -> dict[str, Record]:
    return dict(_known)


def clear() -> None:
    _known.clear()


def record_files() -> list[Path]:
    return [path for path in (cache_directory() / DIRECTORY).glob("*.json") if FILE_NAME.fullmatch(path.name)]


def delete_record_files() -> None:
    with _disk_faults():
        for path in record_files():
            path.unlink(missing_ok=True)


def _remember(key: str, record: Record) -> None:
    with _lock:
        _known.pop(key, None)
        _known[key] = record
        while len(_known) > MAX_RECORDS:
            del _known[next(iter(_known))]


def _merged(old: Record | None, new: Record) -> Record:
    trials = old.get("trials") if old else None
    return {**new, "trials": {**trials, **new["trials"]}} if isinstance(trials, dict) and "trials" in new else new


def _path(key: str) -> Path:
    return cache_directory() / DIRECTORY / f"{key}.json"


def _read(path: Path) -> Record | None:
    try:
        record = _parse(_files.read(path, MAX_RECORD_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        _report.fallback(f"The record {path} is ignored: {error}.", cause=("record", path.parent))
        return None
    return record


def _parse(data: bytes) -> Record:
    _manifest.check_nesting(data)
    record = json.loads(data)
    if not isinstance(record, dict) or type(version := record.pop("format", None)) is not int:
        raise ValueError("it is not laid out as a record")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, and this perfkit reads up to {FORMAT}")
    return record


@contextlib.contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:  # The search for the executable warns of an unusable cache.
        _report.log.info("Records are not kept on disk: %s", error)


def export(records: dict[str, Record], starts: dict[str, Any]) -> bytes | None:
    """The latest records that fit the limit, and the starts, which take a small part of it."""
    kept, room = {}, MAX_BYTES - 64 - len(json.dumps(starts))
    for key, record in reversed(records.items()):
        if (room := room - len(json.dumps({key: record}))) < 0:
            break
        kept[key] = record
    tables = {"format": FORMAT, "records": dict(reversed(kept.items())), **({"starts": starts} if starts else {})}
    return json.dumps(tables).encode() if kept or starts else None


def unpack(data: bytes) -> tuple[dict[str, Record], Any]:
    """What `export` was given. Raises `ValueError`."""
    tables = _parse(data)
    records = tables.get("records")
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise ValueError("they are not a table")
    return records, tables.get("starts")


def adopt(records: dict[str, Record]) -> None:
    """A checkpoint's records replace others, so that a resumed run goes on as it was."""
    for key, record in records.items():
        _remember(key, record)


_FIELD = "distrusted"
_UNCONFIRMED = "unconfirmed"


class Suspect(NamedTuple):
    key: str  # Of the record for its name, which several functions can share.
    code: str  # A digest of its source, and of the functions that it names.


def suspect_key(function: str) -> str:
    return _text.digest_of(_FIELD, function)


def distrust(suspect: Suspect) -> None:
    codes = _codes(suspect.key)
    if suspect.code not in codes:
        add_record(suspect.key, {_FIELD: [*codes, suspect.code]})


def is_distrusted(function: str, code: Callable[[], str]) -> bool:
    """`code` takes time, and is called only if the name is on the list."""
    codes = _codes(suspect_key(function))
    return bool(codes) and code() in codes


def is_unconfirmed(request: Request) -> bool:
    return (find_record(_key_of_request(request)) or {}).get(_UNCONFIRMED) is True


def set_unconfirmed(request: Request, value: bool) -> None:
    if is_unconfirmed(request) != value:
        add_record(_key_of_request(request), {_UNCONFIRMED: value})


def _key_of_request(request: Request) -> str:
    return _text.digest_of(_UNCONFIRMED, request.key)


def _codes(key: str) -> list[str]:
    codes = (find_record(key) or {}).get(_FIELD)
    return codes if isinstance(codes, list) else []
