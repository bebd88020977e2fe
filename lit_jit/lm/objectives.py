"""What training minimises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor
from typing_extensions import override

from lit_jit.data.batch import Batch
from lit_jit.lm.head import Predictions


@dataclass
class Loss:
    """Sums over one batch. A step adds them up over its batches and ranks, and divides by the summed weight."""

    total: Tensor
    weight: float
    metrics: dict[str, Tensor] = field(default_factory=dict)  # logged as train_<name> and val_<name>


class Objective(ABC):
    @abstractmethod
    def loss(self, batch: Batch, predictions: Predictions) -> Loss:
        """Every batch must give the same metrics."""


class CrossEntropy(Objective):
    """The weighted mean over all tokens that carry loss."""

    @override
    def loss(self, batch: Batch, predictions: Predictions) -> Loss:
        return Loss(-(predictions.log_probs() * batch["weights"]).sum(), batch["divisor"])
