"""What an objective returned for one batch, checked and in one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from lit_jit.lm.errors import ModelError
from lit_jit.lm.objectives import Amount, Objective
from lit_jit.lm.targets import Targets

_TAKEN_NAMES = ("loss", "examples")


@dataclass
class Loss:
    """Sums over one batch."""

    total: Tensor
    weight: Amount
    metrics: dict[str, Tensor]  # logged as train_<name> and val_<name>

    @staticmethod
    def of(objective: Objective, targets: Targets, is_empty: bool) -> "Loss":
        """An empty batch has stand-in targets, so that its rank takes part in the step. They must count for nothing."""
        sums = objective.loss(targets)
        name = type(objective).__name__
        if not _has_the_form(sums):
            raise ModelError(
                f"{name}.loss must return (total, weight) or (total, weight, metrics). The total is the batch's summed "
                "loss, as a tensor of one value, and the weight is what its mean divides by, such as "
                "targets.weights.sum(). The metrics are a dict of further sums."
            )
        total = sums[0].float()
        metrics = sums[2] if len(sums) == 3 else {}
        if taken := [key for key in metrics if key in _TAKEN_NAMES]:
            raise ModelError(f"{name}.loss returns a metric called {taken[0]!r}, and that name is taken. Rename it.")
        zero = torch.zeros_like(total)
        if is_empty:
            return Loss(total * 0, 0.0, dict.fromkeys(metrics, zero))
        weight = sums[1].detach().float() if isinstance(sums[1], Tensor) else float(sums[1])
        return Loss(total, weight, {key: (zero + value).detach().float() for key, value in metrics.items()})


def _has_the_form(sums: object) -> bool:
    if not isinstance(sums, tuple) or len(sums) not in (2, 3) or not isinstance(sums[0], Tensor):
        return False
    metrics = sums[2] if len(sums) == 3 else {}
    return isinstance(metrics, Mapping) and all(map(_is_one_number, [*sums[:2], *metrics.values()]))


def _is_one_number(value: object) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, Real)
