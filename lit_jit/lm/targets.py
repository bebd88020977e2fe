"""What an objective gets."""

from collections.abc import Callable

from torch import Tensor

from lit_jit.data.batch import Batch
from lit_jit.lm.loss.head import OfLogits, Predictions


class Targets:
    """The tokens that carry loss in one batch. A token that two examples share is a target of each.

    Attributes:
        ids: Each target's token.
        weights: Each target's weight, from `weight_column` and its turn's own weight. They are 1 otherwise.
        examples: The example that each target belongs to, counted from 0 within the batch.
        example_weights: Each example's weight from `weight_column`.
        example_count: The number of examples.
        divisor: What the built-in objectives give as their weight. With no weights, it counts the targets or the pairs.
    """

    def __init__(self, batch: Batch, predictions: Predictions, reference: Callable[[Batch], Tensor | None]) -> None:
        self.ids = batch["targets"][batch["target_entries"]]
        self.weights = batch["target_weights"]
        self.examples = batch["target_examples"]
        self.example_weights = batch["example_weights"]
        self.example_count = len(self.example_weights)
        self.divisor = batch["divisor"]
        self._batch = batch
        self._predictions = predictions
        self._reference = reference
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        """Each target's log-probability, in fp32."""
        if self._log_probs is None:
            self._log_probs = self._predictions.log_probs()[self._batch["target_entries"]]
        return self._log_probs

    def from_logits(self, function: OfLogits) -> Tensor:
        """Each target's value of `function(logits, ids)`, which gets fp32 logits for some targets at a time.

        The function runs again in the backward pass, and must treat each target by itself.
        """
        return self._predictions.from_logits(function)[self._batch["target_entries"]]

    def sum_by_example(self, values: Tensor) -> Tensor:
        """From one value for each target to one for each example."""
        sums = values.new_zeros(self.example_count, *values.shape[1:])
        return sums.index_put((self.examples,), values, accumulate=True)  # `index_add` is not repeatable on a GPU

    def weighted_sum(self, function: OfLogits | None = None) -> Tensor:
        """Of `from_logits(function)`, or of `log_probs`, with shared targets kept merged."""
        values = self._predictions.log_probs() if function is None else self._predictions.from_logits(function)
        return (values * self._batch["weights"]).sum()

    def reference_log_probs(self) -> Tensor:
        """For each answer of a batch of pairs, under the model that training started from."""
        stored = self._reference(self._batch)
        return self.sum_by_example(self.log_probs).detach() if stored is None else stored
