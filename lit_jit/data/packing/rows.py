"""tokens -> rows: which examples go together. Pure packing, with no torch.

Sorted, examples list the leaves of their prefix tree in order, and a row of them costs each one's length less what it
has in common with the one before.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_jit.data.packing.best_fit import Bundle, best_fit

Row = list[int]  # example indices
_ID_BYTES = 4


@dataclass
class Rows:
    members: list[Row]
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
