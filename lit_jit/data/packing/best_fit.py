"""Bin packing that fills rows well and still keeps them mixed in length."""

import bisect
import random
from typing import NamedTuple

_PAIRS_TRIED = 32


class Bundle(NamedTuple):
    """Examples that stay together."""

    length: int  # in tokens
    members: list[int]


def best_fit(bundles: list[Bundle], row_length: int, trunk: int, rng: random.Random) -> list[Bundle]:
    """Fills one row at a time from `bundles`, which all start with the same `trunk` tokens.

    Each row takes the largest bundle left, then random ones, and closes with the best pair or single that fits. Random
    picks keep rows mixed in length, which sorting them all would not.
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
