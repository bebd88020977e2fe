"""`cuDNN autotuning`: cuDNN times its algorithms for each new shape of a convolution, and keeps the fastest.

torch reuses a shape's algorithm however it was found. So this must be on before a shape first runs, and steps with
and without it cannot take turns.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import nn

from lit_jit.jit.measure.sizes import batch_tensors
from lit_jit.jit.tuning.options.base import CUDA, Need, Option, RuntimeOption

_MOST_SHAPES = 6  # training and validation, each with a short last batch, stay below this
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class TimedConvolutions(RuntimeOption):
    """Where shapes do not repeat, timing each would cost more than it gains. Later shapes then get the usual guess."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._shapes: set[tuple] = set()

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        shapes = tuple(tensor.shape for tensor in batch_tensors(batch) if tensor.dim() > 2)
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shapes)
        before = torch.backends.cudnn.benchmark
        if shapes in self._shapes and not torch.are_deterministic_algorithms_enabled():
            torch.backends.cudnn.benchmark = True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = before


_NEEDS = (
    CUDA,
    Need(
        lambda run: any(isinstance(part, _CONVOLUTIONS) for part in run.model.modules()), "the model has no convolution"
    ),
    Need(lambda run: not torch.backends.cudnn.benchmark, "it is on already"),
    Need(lambda run: not torch.backends.cudnn.deterministic, "cuDNN is set to be deterministic"),
)
CUDNN = Option("cuDNN autotuning", 15, _NEEDS, runtime=TimedConvolutions, in_evaluation=True, is_unraced=True)
