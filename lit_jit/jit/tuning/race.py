"""Compares step times: allows for batches of different sizes, and says when two plans have been timed enough."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

_LEAST_PAIRS = 4
_MOST_PAIRS = 12
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Sample:
    """One optimizer step, or one batch under manual optimization. All ranks hold the same values."""

    seconds: float
    size: float  # elements in its batches
    is_steady: bool = True  # it compiled, checked and measured nothing
    compile_seconds: float = 0.0  # of its plan, so far
    fault: str | None = None
    steps_left: float = math.inf


class Sizes:
    """Learns how a step's time grows with its batch. Differences between plans are kept out of that."""

    def __init__(self) -> None:
        self._logs: defaultdict[object, list[tuple[float, float]]] = defaultdict(list)

    def add(self, plan: object, sample: Sample) -> None:
        self._logs[plan].append((math.log(sample.size), math.log(sample.seconds)))

    def at_usual_size(self, samples: list[Sample]) -> list[float]:
        """The seconds that each would have taken on a batch of the run's usual size."""
        usual = math.exp(statistics.fmean(size for points in self._logs.values() for size, _ in points))
        power = self._power()
        return [sample.seconds * (usual / sample.size) ** power for sample in samples]

    def _power(self) -> float:
        spread = 0.0
        joint = 0.0
        for points in self._logs.values():
            mean = statistics.fmean(size for size, _ in points)
            spread += sum((size - mean) ** 2 for size, _ in points)
            joint += sum((size - mean) * seconds for size, seconds in points)
        return min(max(joint / spread, 0.0), 2.0) if spread > 1e-9 else 0.0


class Race:
    """Steps of two plans that took turns. Neighbours met the same machine, so they are compared in pairs."""

    def __init__(self, sizes: Sizes, must_gain: float) -> None:
        self.holder: list[Sample] = []
        self.challenger: list[Sample] = []
        self._sizes = sizes
        self._bar = math.log(must_gain)

    @property
    def is_challengers_turn(self) -> bool:
        """A B B A, so that neither a drift nor a cost that comes every other step favours one."""
        return (len(self.holder) + len(self.challenger)) % 4 in (0, 3)

    @property
    def is_over(self) -> bool:
        gains = self._log_gains()
        if len(gains) < _LEAST_PAIRS or len(self.holder) != len(self.challenger):
            return False
        error = statistics.stdev(gains) / math.sqrt(len(gains))
        return len(gains) >= _MOST_PAIRS or abs(statistics.fmean(gains) - self._bar) > _STANDARD_ERRORS * error

    @property
    def gain(self) -> float:
        """The challenger's speed over the holder's."""
        return math.exp(statistics.median(self._log_gains()))

    @property
    def is_won(self) -> bool:
        return math.log(self.gain) > self._bar

    def _log_gains(self) -> list[float]:
        pairs = zip(self._sizes.at_usual_size(self.holder), self._sizes.at_usual_size(self.challenger), strict=False)
        return [math.log(theirs / ours) for theirs, ours in pairs]
