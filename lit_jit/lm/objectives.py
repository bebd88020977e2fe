"""What training minimises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lit_jit.data.batch import Batch


@dataclass
class Loss:
    """Sums over one batch. A step adds them up over its batches and ranks, and divides by the summed weight."""

    total: Tensor
    weight: float
    metrics: dict[str, Tensor] = field(default_factory=dict)  # logged as train_<name> and val_<name>


class Objective(ABC):
    @abstractmethod
    def loss(self, batch: Batch, logits: Tensor) -> Loss:
        """`logits` has a row for each entry of `batch["targets"]`. Every batch must give the same metrics."""


class CrossEntropy(Objective):
    """The weighted mean over all tokens that carry loss."""

    @override
    def loss(self, batch: Batch, logits: Tensor) -> Loss:
        per_target = F.cross_entropy(logits.float(), batch["targets"], reduction="none")
        return Loss((per_target * batch["weights"]).sum(), batch["divisor"])
