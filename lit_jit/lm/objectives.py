"""What training minimizes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, TypeAlias

from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lit_jit.lm.errors import ModelError
from lit_jit.lm.targets import Targets

Amount: TypeAlias = Tensor | float
Sums: TypeAlias = tuple[Tensor, Amount] | tuple[Tensor, Amount, Mapping[str, Amount]]


class Objective(ABC):
    """A loss for `CausalLM(objective=...)`. See docs/objectives.md."""

    takes_pairs: ClassVar[bool] = False  # each chosen answer is then followed by its rejected one

    @abstractmethod
    def loss(self, targets: Targets) -> Sums:
        """Returns the loss summed over one batch, the weight of that sum, and optionally a dict of summed metrics.

        An optimizer step adds these up over its batches and ranks, and divides by the summed weight.
        """


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The mean over all tokens that carry loss.

    Args:
        label_smoothing: The share of each target that is spread evenly over the vocabulary.
    """

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.label_smoothing, Real) or not 0 <= self.label_smoothing <= 1:
            raise ModelError(f"label_smoothing is {self.label_smoothing!r}. Give a share from 0 to 1.")

    @override
    def loss(self, targets: Targets) -> Sums:
        total = targets.weighted_sum(self._smoothed) if self.label_smoothing else -targets.weighted_sum()
        return total, targets.divisor

    def _smoothed(self, logits: Tensor, ids: Tensor) -> Tensor:
        return F.cross_entropy(logits, ids, reduction="none", label_smoothing=self.label_smoothing)


@dataclass(frozen=True)
class DPO(Objective):
    """Direct preference optimization (Rafailov et al., 2023): the mean of the sigmoid loss over pairs.

    Args:
        beta: A larger value keeps the model closer to the one that training started from.
    """

    takes_pairs: ClassVar[bool] = True

    beta: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.beta, Real) or not 0 < self.beta < math.inf:
            raise ModelError(f"beta is {self.beta!r}. Give a number above 0, such as 0.1.")

    @override
    def loss(self, targets: Targets) -> Sums:
        rewards = self.beta * (targets.sum_by_example(targets.log_probs) - targets.reference_log_probs())
        margins = rewards[0::2] - rewards[1::2]
        weights = targets.example_weights[0::2]
        wins = (margins.sign() + 1) / 2  # a tie counts half, so the untrained model scores 0.5
        metrics = {"reward_margin": (weights * margins).sum(), "reward_accuracy": (weights * wins).sum()}
        return -(weights * F.logsigmoid(margins)).sum(), targets.divisor, metrics
