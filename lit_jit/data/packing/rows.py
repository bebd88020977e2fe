"""tokens -> rows: which examples go together. Pure packing, with no torch.

Sorted, examples list the leaves of their prefix tree in order, and a row of them costs each one's length less what it
has in common with the one before.
"""

import random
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
    """The sorted order of some examples, and what each shares with its predecessor."""

    def __init__(self, ids: pa.ChunkedArray, lengths: np.ndarray, examples: np.ndarray) -> None:
        order = pc.sort_indices(ids).to_numpy().astype(np.int64)
        self.order = order[np.isin(order, examples)]
        self.lengths = lengths[self.order].astype(np.int64)
        self.common = np.zeros(len(self.order), np.int64)
        sequences = [view for chunk in ids.chunks for view in _views(chunk)]
        for place, (before, example) in enumerate(pairwise(self.order.tolist()), 1):
            self.common[place] = common_prefix(sequences[before], sequences[example])
        self._tokens_before = np.concatenate([[0], np.cumsum(self.lengths - self.common)])

    @property
    def tokens(self) -> int:
        """With every common prefix counted once."""
        return int(self._tokens_before[-1])

    def rows(self, row_length: int, seed: int) -> Rows:
        bundles = self._pack(0, len(self.order), row_length, random.Random(seed)) if len(self.order) else []
        places = [sorted(bundle.members) for bundle in bundles]
        return Rows([self.order[row].tolist() for row in places], [self._length(row) for row in places])

    def _pack(self, start: int, end: int, row_length: int, rng: random.Random) -> list[Bundle]:
        """A subtree that is too large for a row is cut into its branches, which are packed around their trunk."""
        whole = int(self.common[start] + self._tokens_before[end] - self._tokens_before[start])
        if whole <= row_length:
            return [Bundle(whole, list(range(start, end)))]
        inner = self.common[start + 1 : end]
        trunk = int(inner.min())
        # Branches that share less than this are not worth keeping together at the cost of fuller rows.
        worthwhile = max(8, row_length // 64)
        cuts = np.flatnonzero(inner < trunk + worthwhile) + start + 1
        branches = []
        for branch_start, branch_end in pairwise([start, *cuts.tolist(), end]):
            branches += self._pack(branch_start, branch_end, row_length, rng)
        return best_fit(branches, row_length, trunk, rng)

    def _length(self, places: list[int]) -> int:
        total = int(self.lengths[places].sum())
        if len(places) == 1:
            return total
        # What two sorted examples share is the least that any neighbours between them share.
        shared = np.minimum.reduceat(self.common[: places[-1] + 1], np.array(places[:-1]) + 1)
        return total - int(shared.sum())


def _views(chunk: pa.Array) -> list[np.ndarray]:
    """Each example's ids as a view of the mapped file. Gathering them in sorted order would copy every token."""
    _, offsets, data = chunk.buffers()
    byte_edges = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
    edges = (byte_edges // _ID_BYTES).tolist()
    tokens = np.frombuffer(data, np.int32, count=edges[-1])
    return [tokens[start:end] for start, end in pairwise(edges)]
