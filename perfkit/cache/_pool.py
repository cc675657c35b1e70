"""Storing once what several executables share. Each has its own copy of every array that its function captured.

Blobs are cut where their content says, so that equal stretches give equal chunks at any offset.
"""

import hashlib
import itertools
from collections.abc import Mapping

import numpy as np

MIN_SAVING_BYTES = 2**20
MAX_TABLE_BYTES = 2**25
_MIN_CHUNK_BYTES = 2**11
_WORD = 8
_BLOCK_WORDS = 2**15  # Its temporaries stay in the processor's cache.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_THRESHOLD = np.uint64(2**64 - 2**50)  # One position in 16,384 passes, and a run of zeros does not.
_TABLE = np.dtype("<i8")

_Chunk = tuple[bytes, int, int]  # Its digest, start and end.
_chunks: dict[str, list[_Chunk]] = {}  # Of the blobs of the last call, by their digests. Every save asks again.


def share(blobs: Mapping[str, bytes]) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
    """The distinct chunks, and for each blob a table of its stretches in them. None if that would save little."""
    global _chunks
    total = sum(map(len, blobs.values()))
    if total <= MIN_SAVING_BYTES:
        return None
    chunks = _chunks = {name: _chunks.get(name) or _cut(data) for name, data in blobs.items()}
    offsets: dict[bytes, int] = {}
    distinct = []
    size = 0
    tables = {}
    for name, data in blobs.items():
        stretches: list[list[int]] = []
        for digest, start, end in chunks[name]:
            if digest not in offsets:
                offsets[digest] = size
                distinct.append(memoryview(data)[start:end])
                size += end - start
            if not stretches or stretches[-1][1] != offsets[digest]:
                stretches.append([offsets[digest]] * 2)
            stretches[-1][1] += end - start
        tables[name] = np.array(stretches, _TABLE).reshape(-1).view(np.uint8)
    if total - size < MIN_SAVING_BYTES:
        return None
    return np.frombuffer(b"".join(distinct), np.uint8), tables


def _cut(data: bytes) -> list[_Chunk]:
    found = [np.array([len(data)])]
    for shift in range(min(_WORD, len(data))):
        words = np.frombuffer(data, "<u8", (len(data) - shift) // _WORD, shift)
        for first in range(0, len(words), _BLOCK_WORDS):
            passing = np.flatnonzero(words[first : first + _BLOCK_WORDS] * _MIXER >= _THRESHOLD)
            found.append((passing + first) * _WORD + shift)
    candidates = np.sort(np.concatenate(found))
    cuts = [0]
    while cuts[-1] < len(data):
        earliest = min(cuts[-1] + _MIN_CHUNK_BYTES, len(data))
        cuts.append(int(candidates[np.searchsorted(candidates, earliest)]))
    view = memoryview(data)
    return [(hashlib.sha256(view[start:end]).digest(), start, end) for start, end in itertools.pairwise(cuts)]


def join(pool: np.ndarray, tables: Mapping[str, np.ndarray], limit: int) -> dict[str, np.ndarray]:
    """The blobs. Raises `ValueError` if they would have more than `limit` bytes together."""
    stretches = {name: np.frombuffer(table.tobytes(), _TABLE).reshape(-1, 2) for name, table in tables.items()}
    if any(not 0 <= start < end <= len(pool) for table in stretches.values() for start, end in table.tolist()):
        raise ValueError("its pieces lie outside its pool")
    if (total := sum(int(np.diff(table).sum()) for table in stretches.values())) > limit:
        raise ValueError(f"its pieces add up to {total:,} bytes, and at most {limit:,} are allowed")
    return {name: np.concatenate([pool[start:end] for start, end in table]) for name, table in stretches.items()}
