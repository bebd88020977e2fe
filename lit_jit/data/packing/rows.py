"""tokens -> rows: which examples go together. Pure packing, with no torch.

Sorted, examples list the leaves of their prefix tree in order, and a row of them costs each one's length less what it
has in common with the one before.
"""

import bisect
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Members = list[int]  # example indices
_ID_BYTES = 4
_PAIRS_TRIED = 32


class Bundle(NamedTuple):
    """Examples that stay together."""

    length: int  # in tokens
    members: list[int]


@dataclass
class Rows:
    members: list[Members]
    lengths: list[int]  # tokens in each


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    if not count:
        return 0
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return first if differs[first] else count


def single_rows(lengths: np.ndarray, examples: np.ndarray) -> Rows:
    return Rows([[index] for index in examples.tolist()], lengths[examples].tolist())


def packed_rows(lengths: np.ndarray, examples: np.ndarray, row_length: int, seed: int) -> Rows:
    singles = [Bundle(int(lengths[index]), [index]) for index in examples.tolist()]
    rows = best_fit(singles, row_length, trunk=0, rng=random.Random(seed))
    return Rows([row.members for row in rows], [row.length for row in rows])


class PrefixTree:
    """Some examples in sorted order, and what each shares with its predecessor."""

    def __init__(self, order: np.ndarray, lengths: np.ndarray, common: np.ndarray) -> None:
        self.order = order
        self.lengths = lengths
        self.common = common
        self._tokens_before = np.concatenate([[0], np.cumsum(lengths - common)])

    @staticmethod
    def of(ids: pa.ChunkedArray, lengths: np.ndarray, examples: np.ndarray) -> "PrefixTree":
        order = pc.sort_indices(ids).to_numpy().astype(np.int64)
        order = np.repeat(order, np.bincount(examples, minlength=len(order))[order])
        common = np.zeros(len(order), np.int64)
        sequences = _Sequences(ids)
        for place, (before, example) in enumerate(pairwise(sequences.each_of(order)), 1):
            common[place] = common_prefix(before, example)
        return PrefixTree(order, lengths[order].astype(np.int64), common)

    @property
    def tokens(self) -> int:
        """With every common prefix counted once."""
        return int(self._tokens_before[-1])

    @property
    def trunk(self) -> int:
        """What all examples share."""
        return int(self.common[1:].min()) if len(self.order) > 1 else 0

    def subtree(self, places: np.ndarray) -> "PrefixTree":
        common = np.concatenate([[0], _range_minima(self.common, places[:-1] + 1, places[1:] + 1)])
        return PrefixTree(self.order[places], self.lengths[places], common)

    def bundles(self, row_length: int, rng: random.Random) -> list[Bundle]:
        """Full rows, whose members are places in this tree."""
        return self._pack(0, len(self.order), row_length, rng) if len(self.order) else []

    def branches(self, trunk: int, row_length: int, rng: random.Random) -> list[Bundle]:
        """Not yet packed around the trunk."""
        return self._branches(0, len(self.order), trunk, row_length, rng)

    def rows(self, bundles: list[Bundle]) -> Rows:
        if not bundles:
            return Rows([], [])
        places = np.fromiter((place for bundle in bundles for place in sorted(bundle.members)), np.int64)
        starts = np.cumsum([0] + [len(bundle.members) for bundle in bundles])
        follows = np.ones(len(places), bool)
        follows[starts[:-1]] = False
        # What two sorted examples share is the least that any neighbours between them share.
        new_tokens = self.lengths[places]
        new_tokens[follows] -= _range_minima(self.common, places[:-1][follows[1:]] + 1, places[follows] + 1)
        examples = self.order[places]
        members = [examples[start:end].tolist() for start, end in pairwise(starts.tolist())]
        return Rows(members, np.add.reduceat(new_tokens, starts[:-1]).tolist())

    def _pack(self, start: int, end: int, row_length: int, rng: random.Random) -> list[Bundle]:
        """A subtree that is too large for a row is cut into its branches, which are packed around their trunk."""
        whole = int(self.common[start] + self._tokens_before[end] - self._tokens_before[start])
        if whole <= row_length:
            return [Bundle(whole, list(range(start, end)))]
        trunk = int(self.common[start + 1 : end].min())
        return best_fit(self._branches(start, end, trunk, row_length, rng), row_length, trunk, rng)

    def _branches(self, start: int, end: int, trunk: int, row_length: int, rng: random.Random) -> list[Bundle]:
        # Branches that share less than this are not worth keeping together at the cost of fuller rows.
        worthwhile = max(8, row_length // 64)
        cuts = np.flatnonzero(self.common[start + 1 : end] < trunk + worthwhile) + start + 1
        branches = []
        for branch_start, branch_end in pairwise([start, *cuts.tolist(), end]):
            branches += self._pack(branch_start, branch_end, row_length, rng)
        return branches


def _range_minima(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The least value in each range. Two windows whose width is a power of two cover a range, whatever its length."""
    minima = np.zeros(len(starts), values.dtype)
    levels = np.frexp(ends - starts)[1] - 1
    windows = values
    for level in range(levels.max(initial=-1) + 1):
        width = 1 << level
        chosen = np.flatnonzero(levels == level)
        minima[chosen] = np.minimum(windows[starts[chosen]], windows[ends[chosen] - width])
        windows = np.minimum(windows[:-width], windows[width:])
    return minima


class _Sequences:
    """Each example's ids as a view of the mapped file. Gathering them in sorted order would copy every token."""

    def __init__(self, ids: pa.ChunkedArray) -> None:
        self._tokens = []
        edges = []
        for chunk in ids.chunks:
            _, offsets, data = chunk.buffers()
            edges.append(np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1] // _ID_BYTES)
            self._tokens.append(np.frombuffer(data, np.int32, count=edges[-1][-1]))
        self._chunks = np.repeat(np.arange(len(edges)), [len(part) - 1 for part in edges])
        self._starts = np.concatenate([part[:-1] for part in edges])
        self._ends = np.concatenate([part[1:] for part in edges])

    def each_of(self, examples: np.ndarray) -> Iterator[np.ndarray]:
        for chunk, start, end in zip(self._chunks[examples], self._starts[examples], self._ends[examples], strict=True):
            yield self._tokens[chunk][start:end]


def best_fit(bundles: list[Bundle], row_length: int, trunk: int, rng: random.Random) -> list[Bundle]:
    """Bin packing that fills rows well and still keeps them mixed in length.

    Fills one row at a time from `bundles`, which all start with the same `trunk` tokens.

    Each row takes the largest bundle left, then random ones, and closes with the best pair or single that fits.
    Random picks keep rows mixed in length, which sorting them all would not.
    """
    rng.shuffle(bundles)
    stock = _Stock(bundles, trunk)
    rows = []
    while stock.sizes:
        room = row_length - trunk
        members = []
        size: int | None = stock.sizes[-1]
        while size is not None:
            members += stock.take(size)
            room -= size
            size = stock.next_size(room)
        rows.append(Bundle(row_length - room, members))
    return rows


class _Stock:
    """The bundles that are left, by their size beyond the trunk."""

    def __init__(self, bundles: list[Bundle], trunk: int) -> None:
        self._by_size: dict[int, list[list[int]]] = {}
        for bundle in bundles:
            self._by_size.setdefault(bundle.length - trunk, []).append(bundle.members)
        self._random_sizes = [bundle.length - trunk for bundle in bundles]
        self.sizes = sorted(self._by_size)

    def take(self, size: int) -> list[int]:
        members = self._by_size[size].pop()
        if not self._by_size[size]:
            self.sizes.pop(bisect.bisect_left(self.sizes, size))
        return members

    def next_size(self, room: int) -> int | None:
        draws = self._random_sizes
        while draws and not self._by_size[draws[-1]]:
            draws.pop()
        if draws and 3 * draws[-1] <= room:  # so that a closing pair still has room
            return draws.pop()
        return self._closing_size(room)

    def _closing_size(self, room: int) -> int | None:
        """The size that, with the best one after it, leaves the least room."""
        fitting = bisect.bisect_right(self.sizes, room)
        if not fitting:
            return None
        best = None
        least_left = room + 1
        stride = max(fitting // _PAIRS_TRIED, 1)
        for size in self.sizes[fitting - 1 :: -stride]:
            partner = self._largest_within(room - size)
            if partner == size and len(self._by_size[size]) == 1:
                partner = 0
            left = room - size - partner
            if left < least_left:
                best = size
                least_left = left
            if not least_left:
                break
        return best

    def _largest_within(self, room: int) -> int:
        fitting = bisect.bisect_right(self.sizes, room)
        return self.sizes[fitting - 1] if fitting else 0
