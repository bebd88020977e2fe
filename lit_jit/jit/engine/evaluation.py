"""Whether a run evaluates for long enough to repay the graphs that evaluation would need."""

import math
import time

from lightning.pytorch import Trainer

from lit_jit.jit.measure.sizes import batches_left

TOO_SHORT = "Evaluation runs eagerly while it is too short to repay a compile."
_BEST_GAIN = 0.25  # as a share of the time
_LEAST_SECONDS = 10  # for a compile
_FORWARD_SHARE = 0.5  # of the time that compiling for training took
clock = time.perf_counter


class EvaluationBudget:
    """Times eager evaluation batches, and foretells from them how much evaluation is still to come."""

    def __init__(self) -> None:
        self.is_repaid = False
        self._start = 0.0
        self._in_fit = 0.0  # seconds
        self._training_batches = 0
        self._seconds = 0.0  # these two are of this stage, less its first batch, which is slower
        self._batches = -1

    def start_stage(self) -> None:
        self._seconds = 0.0
        self._batches = -1

    def add_training_batch(self) -> None:
        self._training_batches += 1

    def start_batch(self) -> None:
        self._start = clock()

    def end_batch(self, trainer: Trainer, compile_seconds: float) -> None:
        seconds = clock() - self._start
        self._batches += 1
        if trainer.sanity_checking:
            return
        self._seconds += seconds if self._batches else 0.0
        to_come = self._seconds / self._batches * self._left_in_stage(trainer) if self._batches else 0.0
        if trainer.state.fn == "fit":
            self._in_fit += seconds
            to_come += self._in_fit / max(self._training_batches, 1) * batches_left(trainer)
        self.is_repaid = _BEST_GAIN * to_come >= max(_LEAST_SECONDS, _FORWARD_SHARE * compile_seconds)

    def _left_in_stage(self, trainer: Trainer) -> float:
        """A loader with no length is taken to be half over."""
        lengths = trainer.num_val_batches
        if trainer.testing or trainer.predicting:
            lengths = trainer.num_test_batches if trainer.testing else trainer.num_predict_batches
        return sum(lengths) - self._batches - 1 if math.isfinite(sum(lengths)) else self._batches
