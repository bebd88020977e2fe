"""How much there is to do: in one node of a graph, in one batch, and in the rest of a run."""

import math
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.fx import Node

from lit_jit.jit.checks.copies import attributes_of, tensors_in

_UNKNOWN_EPOCH = 2_000  # batches, until a loader with no length has ended once
# Collators round the longest row up to a multiple of 8 or 16. More padding than that on every row is a fixed length.
_ROUNDING = 16
# A fixed length is usually a multiple of this, and truncation fills several rows. A miss only costs the second compile.
_ROUND = 64


def elements(node: Node) -> int:
    """Of the tensor that the node gave when it was traced. Asking a symbolic size for its value would fix it."""
    value = node.meta.get("example_value")
    if not isinstance(value, Tensor):
        return 0
    return math.prod((size.node.hint or 0) if isinstance(size, torch.SymInt) else size for size in value.shape)


def batch_tensors(batch: object) -> list[Tensor]:
    contents = dict(batch) if isinstance(batch, Mapping) else batch
    return tensors_in(contents) or tensors_in(attributes_of(batch))


def batches_left(trainer: Trainer) -> float:
    """Training batches, if nothing stops the run early. It may be infinite."""
    by_steps = math.inf
    if trainer.max_steps >= 0:
        # `global_step` counts the steps of all optimizers.
        by_steps = (trainer.max_steps - trainer.global_step) / max(len(trainer.optimizers), 1)
    by_epochs = math.inf
    is_sized = math.isfinite(trainer.num_training_batches)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and (is_sized or trainer.max_steps < 0):
        loop = trainer.fit_loop.epoch_loop
        length = trainer.num_training_batches
        if not is_sized and trainer.current_epoch:
            length = (loop.total_batch_idx - loop.batch_idx) / trainer.current_epoch
        elif not is_sized:
            length = loop.batch_idx + _UNKNOWN_EPOCH
        by_epochs = (trainer.max_epochs - trainer.current_epoch) * length - loop.batch_idx - 1
    return max(min(by_steps * trainer.accumulate_grad_batches, by_epochs), 0)


def varying_length(batch: object) -> int | None:
    """The width of a batch that is padded to its longest row, so that the next one is likely to have another.

    Dynamo would find that out at the second length, and compile twice.
    """
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not mask.numel():
        return None
    lengths = mask.count_nonzero(1).tolist()
    width = mask.shape[1]
    if width % _ROUND == 0 or lengths.count(width) > 1:
        return None
    return width if min(lengths) < width < max(lengths) + _ROUNDING else None
