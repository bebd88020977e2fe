"""Several sources that are trained on together, and which of their examples each epoch takes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from lit_jit.data.errors import DataError

if TYPE_CHECKING:
    from lit_jit.data.sources import Source

LONGEST_CYCLE = 8  # epochs. Each is packed before training starts.


class Mix:
    """A source for `SFTDataModule` that joins others, of any layouts.

    Args:
        sources: Pairs of a source and its share of the examples, such as `[("chats.jsonl", 3), ("code.csv", 1)]`.
            An epoch is as long as all sources together. Sources without shares give each example once an epoch.
    """

    def __init__(self, sources: Iterable["tuple[Source, float | None] | Source"]) -> None:
        items = [] if isinstance(sources, str | Mapping) else list(sources)
        if not items:
            raise DataError("Mix takes a list of sources with their shares, such as [('a.jsonl', 3), ('b.csv', 1)].")
        pairs: list = [item if _is_pair(item) else (item, None) for item in items]
        self.sources: list[Source] = [source for source, _ in pairs]
        shares = [share for _, share in pairs if share is not None]
        if len(shares) not in (0, len(pairs)):
            raise DataError(f"The mix has {len(pairs)} sources but {len(shares)} share(s). Give one for each, or none.")
        for share in shares:
            if not isinstance(share, Real) or not 0 < float(share) < math.inf:
                raise DataError(f"A share of the mix is {share!r}. Give a number above 0.")
        self.shares = tuple(map(float, shares))


def _is_pair(item: object) -> bool:
    """Two rows are a source."""
    return isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[1], Mapping)


def quotas(sizes: Sequence[int], shares: Sequence[float]) -> list[int]:
    """How many examples of each source an epoch takes."""
    if not shares:
        return list(sizes)
    edges = np.cumsum([0, *shares]) / sum(shares) * sum(sizes)
    return np.diff(edges.round()).astype(int).clip(min=1).tolist()


def examples_by_epoch(sizes: Sequence[int], shares: Sequence[float], seed: int) -> list[np.ndarray]:
    """A cycle of epochs, as indices into the joined sources.

    Each epoch goes on where the one before stopped, until all of every source was seen or the cycle is at its longest.
    """
    counts = quotas(sizes, shares)
    needed = max(math.ceil(size / count) for size, count in zip(sizes, counts, strict=True))
    rng = np.random.default_rng(seed)
    starts = np.cumsum([0, *sizes[:-1]])
    orders = [start + rng.permutation(size) for start, size in zip(starts, sizes, strict=True)]
    epochs = []
    for epoch in range(min(needed, LONGEST_CYCLE)):
        places = [np.arange(epoch * count, (epoch + 1) * count) for count in counts]
        taken = [order[own % len(order)] for order, own in zip(orders, places, strict=True)]
        epochs.append(np.sort(np.concatenate(taken)))
    return epochs
