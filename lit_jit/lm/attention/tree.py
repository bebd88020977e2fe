"""Who sees whom in packed rows, and in a step of generation that goes on from them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from lit_jit.lm.attention.tiled import visible


@dataclass
class Tree:
    """A batch of packed rows, as `lit_jit.data.batch.Batch` describes them. A window of 0 is no window."""

    ends: Tensor  # [rows, row length]
    positions: Tensor  # [rows, row length]
    kernel: str
    block_masks: dict[int, BlockMask] | None = None  # for "flex", by window
    windows: set[int] | None = None  # if set, collects the windows that the layers ask for

    def mask(self, window: int) -> Tensor:
        slots = torch.arange(self.ends.shape[1], device=self.ends.device)
        distance = self.positions[:, :, None] - self.positions[:, None, :] if window else None
        return visible(slots[:, None], slots, self.ends[:, None, :], distance, window)[:, None]

    def block_mask(self, window: int) -> BlockMask:
        ends = self.ends
        positions = self.positions

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return visible(query, key, ends[row, key], positions[row, query] - positions[row, key], window)

        rows, row_length = ends.shape
        return create_block_mask(sees, rows, None, row_length, row_length, ends.device)


@dataclass
class Branches:
    """One decoding step: each new token sees its own example's part of a shared cache."""

    seen: Tensor  # [new tokens, cached and new tokens]
    distance: Tensor

    def mask(self, window: int) -> Tensor:
        seen = self.seen & (self.distance < window) if window else self.seen
        return seen[None, None]
