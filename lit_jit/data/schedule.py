"""Packs a table into rows, and deals the rows out in batches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_jit.data.batches import Step
from lit_jit.data.rows import PrefixTree, Rows, packed_rows, single_rows
from lit_jit.data.store import TokenTable

# Length buckets. Neither size depends on the batch size, so the order is the same on any number of devices.
_POOL, _RUN = 1024, 16


@dataclass
class Packer:
    """The first `count` examples of a table, in classes that no row or batch may mix."""

    table: TokenTable
    packing: str
    thresholds: tuple[int, ...]
    count: int | None = None

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.table.lengths[: self.count]

    @cached_property
    def _classes(self) -> list[np.ndarray]:
        labels = np.searchsorted(sorted(self.thresholds), self.lengths)
        return [np.flatnonzero(labels == label) for label in np.unique(labels)]

    @cached_property
    def _trees(self) -> list[PrefixTree]:
        return [PrefixTree(self.table.ids, self.table.lengths, examples) for examples in self._classes]

    def tokens(self) -> int:
        """The fewest that the rows could hold in all."""
        return sum(tree.tokens for tree in self._trees) if self.packing == "shared" else int(self.lengths.sum())

    def schedule(self, width: int, seed: int) -> "Schedule":
        if self.packing == "shared":
            parts = [tree.rows(width, seed) for tree in self._trees]
        elif self.packing == "packed":
            parts = [packed_rows(self.lengths, examples, width, seed) for examples in self._classes]
        else:
            parts = [single_rows(self.lengths, examples) for examples in self._classes]
        rows = Rows([row for part in parts for row in part.members], [n for part in parts for n in part.lengths])
        classes = np.repeat(np.arange(len(parts)), [len(part.members) for part in parts])
        return Schedule(rows, classes, buckets=self.packing == "padded")


@dataclass
class Schedule:
    rows: Rows
    classes: np.ndarray  # per row
    buckets: bool

    def steps(self, epoch: int, *, size: int, place: tuple[int, int], shuffle: bool, seed: int) -> list[Step]:
        """This rank's batches. Ranks that run out get empty ones, so that none waits and no example repeats."""
        rng = np.random.default_rng([seed, epoch])
        order = self._shuffled(rng) if shuffle else np.arange(len(self.classes))
        batches, last = [], []
        for label in np.unique(self.classes):
            rows = order[self.classes[order] == label].tolist()
            batches += [rows[at : at + size] for at in range(0, len(rows), size)]
            if len(batches[-1]) < size:
                last.append(batches.pop())
        if shuffle and self.classes.any():
            batches = [batches[index] for index in rng.permutation(len(batches))]
        batches += last
        rank, ranks = place
        batches += [[]] * (-len(batches) % ranks)
        seeds = rng.integers(2**62, size=len(batches)).tolist()
        return [Step(rows, seed) for rows, seed in zip(batches, seeds, strict=True)][rank::ranks]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(len(self.classes))
        if not self.buckets or len(order) <= _RUN:
            return order
        lengths = np.array(self.rows.lengths)
        pools = np.split(order, range(_POOL, len(order), _POOL))
        order = np.concatenate([pool[np.argsort(-lengths[pool], kind="stable")] for pool in pools])
        whole = len(order) // _RUN * _RUN
        return np.concatenate([rng.permutation(order[:whole].reshape(-1, _RUN)).ravel(), order[whole:]])
