"""Gets the batches of one pass over a loader from our workers or from the user's own iterator, and loses none."""

import itertools
from collections import deque
from collections.abc import Iterator

from lit_jit.jit.compat.loaders import Handover, lookahead, seed_of
from lit_jit.jit.feeding.workers import Delivery, Order, Workers


class Supply:
    """The sampler is read no further than the user's own iterator would read it, so it draws the same numbers.

    Attributes:
        seed: Of the pass. The seed of each of its batches begins with it.
    """

    def __init__(self, own: Iterator, batches_left: float, seed: tuple[int, ...], may_draw: bool) -> None:
        """`seed` tells this pass from those of other ranks, loaders and epochs."""
        self._own = own
        self._may_draw = may_draw
        self._batches_left = batches_left
        self.seed = (seed_of(own), *seed)
        self._handover: Handover | None = None
        self._ordered: deque[object] = deque()  # keys whose batches have not been delivered
        self._samplers_error: Exception | None = None

    @property
    def is_handed_over(self) -> bool:
        return self._handover is not None

    @property
    def is_next_from_workers(self) -> bool:
        return bool(self._handover and not self._handover.backlog and self._ordered)

    def hand_over(self, workers: Workers) -> None:
        self._handover = Handover(self._own)
        workers.take(self._orders(self._handover))

    def take_back(self) -> None:
        if self._handover:
            self._handover.give_back(self._unused(list(self._ordered), self._samplers_error))
        self._handover = self._samplers_error = None
        self._ordered.clear()

    def from_workers(self, workers: Workers) -> Delivery:
        """If it raises, `take_back` has that batch built again."""
        delivery = workers.deliver()
        assert self._handover is not None
        self._handover.count_as_delivered()
        self._ordered.popleft()
        self._batches_left -= 1
        return delivery

    def from_own(self) -> object:
        if self._handover and not self._handover.backlog:
            self.take_back()
        self._batches_left -= 1
        return next(self._own)

    def _orders(self, handover: Handover) -> Iterator[Order]:
        count = min(handover.count, self._batches_left - handover.backlog) + lookahead(self._own)
        numbers = itertools.takewhile(lambda number: number < handover.done + count, itertools.count(handover.done))
        try:
            for number, key in zip(numbers, handover.keys, strict=False):
                self._ordered.append(key)
                yield Order(key, (*self.seed, number) if self._may_draw else None)
        except Exception as error:
            self._samplers_error = error

    @staticmethod
    def _unused(keys: list[object], error: Exception | None) -> Iterator[object]:
        """The sampler's own error comes where it would have come."""
        yield from keys
        if error:
            raise error
