"""tokens -> rows: which examples go together. Pure packing, with no torch.

Sorted, examples list the leaves of their prefix tree in order, and a row of them costs each one's length less what it
has in common with the one before.
"""

import bisect
import random
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Row = list[int]  # example indices


@dataclass
class Rows:
    members: list[Row]
    lengths: list[int]  # tokens in each


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    first = int(differs.argmax()) if count else 0
    return first if count and differs[first] else count


def single_rows(lengths: np.ndarray, examples: np.ndarray) -> Rows:
    return Rows([[index] for index in examples.tolist()], lengths[examples].tolist())


def packed_rows(lengths: np.ndarray, examples: np.ndarray, capacity: int, seed: int) -> Rows:
    bins = _best_fit([(int(lengths[i]), [i]) for i in examples.tolist()], capacity, 0, random.Random(seed))
    return Rows([row for _, row in bins], [length for length, _ in bins])


class PrefixTree:
    """The sorted order of some examples, and what each shares with its predecessor."""

    def __init__(self, ids: pa.ChunkedArray, lengths: np.ndarray, examples: np.ndarray) -> None:
        order = pc.sort_indices(ids).to_numpy().astype(np.int64)
        self.order = order[np.isin(order, examples)]
        self.lengths = lengths[self.order].astype(np.int64)
        self.common = np.zeros(len(self.order), np.int64)
        # Views of the mapped file: gathering in sorted order would copy every token.
        views = [
            tokens[start // 4 : end // 4]
            for chunk in ids.chunks
            for offsets, tokens in [_buffers(chunk)]
            for start, end in zip(offsets, offsets[1:], strict=False)
        ]
        for at, (a, b) in enumerate(zip(self.order[:-1].tolist(), self.order[1:].tolist(), strict=True), 1):
            self.common[at] = common_prefix(views[a], views[b])
        self._added = np.concatenate([[0], np.cumsum(self.lengths - self.common)])

    @property
    def tokens(self) -> int:
        """With every common prefix counted once."""
        return int(self._added[-1])

    def rows(self, capacity: int, seed: int) -> Rows:
        # Branches that share less than this are not worth keeping together at the cost of fuller rows.
        worthwhile = max(8, capacity // 64)
        rng = random.Random(seed)

        def pack(start: int, end: int) -> list[tuple[int, Row]]:
            whole = int(self.common[start] + self._added[end] - self._added[start])
            if whole <= capacity:
                return [(whole, list(range(start, end)))]
            inner = self.common[start + 1 : end]
            trunk = int(inner.min())
            cuts = [start, *(np.flatnonzero(inner < trunk + worthwhile) + start + 1).tolist(), end]
            parts = [item for a, b in zip(cuts, cuts[1:], strict=False) for item in pack(a, b)]
            return _best_fit(parts, capacity, trunk, rng)

        bins = [sorted(row) for _, row in pack(0, len(self.order))] if len(self.order) else []
        return Rows([self.order[row].tolist() for row in bins], [self._length(row) for row in bins])

    def _length(self, row: Row) -> int:
        # What two sorted examples share is the least that any neighbours between them share.
        shared = np.minimum.reduceat(self.common[: row[-1] + 1], np.array(row[:-1]) + 1).sum() if len(row) > 1 else 0
        return int(self.lengths[row].sum() - shared)


def _buffers(chunk: pa.Array) -> tuple[list[int], np.ndarray]:
    _, offsets, data = chunk.buffers()
    edges = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1].tolist()
    return edges, np.frombuffer(data, np.int32, count=edges[-1] // 4)


def _best_fit(items: list[tuple[int, Row]], capacity: int, trunk: int, rng: random.Random) -> list[tuple[int, Row]]:
    """Fill one bin at a time from `items`, which all start with the same `trunk` tokens.

    Each bin takes the largest item left, then random ones, and closes with the best pair or single that fits. Random
    picks keep rows mixed in length, which sorting them all would not.
    """
    rng.shuffle(items)
    by_size: dict[int, list[Row]] = {}
    for length, row in items:
        by_size.setdefault(length - trunk, []).append(row)
    sizes = sorted(by_size)
    draws = [length - trunk for length, _ in items]
    bins = []

    def largest(room: int) -> int | None:
        at = bisect.bisect_right(sizes, room)
        return sizes[at - 1] if at else None

    def closing(room: int) -> int | None:
        """The item that, with the best one after it, leaves the least room."""
        best, least = largest(room), room + 1
        at = bisect.bisect_right(sizes, room)
        for size in sizes[at - 1 :: -max(at // 32, 1)] if at else ():
            other = largest(room - size) or 0
            left = room - size - (other if other != size or len(by_size[size]) > 1 else 0)
            if left < least:
                best, least = size, left
            if not least:
                break
        return best

    while sizes:
        room, members = capacity - trunk, []
        size: int | None = sizes[-1]
        while size is not None:
            members += by_size[size].pop()
            room -= size
            if not by_size[size]:
                sizes.pop(bisect.bisect_left(sizes, size))
            while draws and not by_size[draws[-1]]:
                draws.pop()
            size = draws.pop() if draws and 3 * draws[-1] <= room else closing(room)
        bins.append((capacity - room, members))
    return bins
