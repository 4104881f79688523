"""Near duplicates, in time that grows with the number of rows and not with its square.

Texts are compared as sets of five-byte pieces, by one-permutation MinHash (Li, Owen and Zhang, 2012). That hashes
each piece once and vectorises over rows; a library's MinHash costs more a row than tokenizing the row does.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SIMILAR = 0.8
"""The share of their pieces that near duplicates have in common."""

Signatures = NDArray[np.uint32]
Pairs = NDArray[np.int64]

_BINS, _BAND, _PIECE = 64, 4, 5
_EMPTY = np.uint32(2**32 - 1)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_IGNORED = b" .,!?;:'\""
_BYTES_AT_ONCE = 2**21


def signatures(texts: Sequence[str]) -> Signatures:
    """One row for each text, which has been normalized already."""
    table = np.full((len(texts), _BINS), _EMPTY)
    encoded = [text.encode().translate(None, _IGNORED).ljust(_PIECE) for text in texts]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    ends, joined = lengths.cumsum(), np.frombuffer(b"".join(encoded), np.uint8)
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
    for start in range(0, int(ends[-1]) - _PIECE + 1 if len(ends) else 0, _BYTES_AT_ONCE):
        data, owner = (array[start : start + _BYTES_AT_ONCE + _PIECE - 1] for array in (joined, owners))
        size = len(data) - _PIECE + 1
        hashes = np.zeros(size, np.uint64)
        for offset in range(_PIECE):
            hashes <<= np.uint64(8)
            hashes |= data[offset : offset + size]
        within = owner[:size] == owner[_PIECE - 1 :]
        hashes = _mixed(hashes[within])
        slots = owner[:size][within] * _BINS + (hashes >> np.uint64(58)).astype(np.int32)
        np.minimum.at(table.reshape(-1), slots, (hashes >> np.uint64(26)).astype(np.uint32))
    return table


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * _MIX
    return (values ^ (values >> np.uint64(32))) * _MIX


def near_pairs(table: Signatures, split: int | None = None) -> Pairs:
    """Pairs (earlier, later) of similar rows: enough to link each row to one that it is near, not every pair.

    With `split`, only pairs of a row before that index and a row from it on.
    """
    found = [np.empty((0, 2), np.int64)]
    for first in range(0, _BINS if len(table) else 0, _BAND):
        band = table[:, first : first + _BAND]
        keys = np.zeros(len(table), np.uint64)
        for column in band.T:
            keys = _mixed(keys + column)
        order = np.argsort(keys, kind="stable")
        order = order[(band != _EMPTY).any(axis=1)[order]]
        # Each row is compared with one other of its bucket, so a large bucket costs no more than many small ones.
        places = np.arange(len(order))
        before = places - 1 if split is None else np.maximum.accumulate(np.where(order < split, places, -1))
        wanted = (before >= 0) & (before != places) & (keys[order] == keys[order[before]])
        pairs = np.stack([order[before[wanted]], order[wanted]], axis=1)
        found += [part[_similar(table, part)] for part in np.array_split(pairs, len(pairs) // 2**14 + 1)]
    codes = np.unique(np.concatenate(found) @ np.array([len(table), 1]))
    return np.stack(np.divmod(codes, max(len(table), 1)), axis=1)


def _similar(table: Signatures, pairs: Pairs) -> NDArray[np.bool_]:
    first, second = table[pairs[:, 0]], table[pairs[:, 1]]
    used = (first != _EMPTY) | (second != _EMPTY)
    return np.asarray(((first == second) & used).sum(axis=1) >= SIMILAR * used.sum(axis=1))
