"""Attention over packed rows, plugged into transformers through its `AttentionInterface`.

The model sees a batch as one long sequence with explicit positions. That lets `logits_to_keep` pick single tokens,
through the model's own head with its scale and soft cap. Only attention needs to know where rows begin and end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface

from lit_jit.lm.tiled import tiled_attention, visible

KERNELS = ("auto", "tiled", "sdpa", "flex")
_NAME = "lit_jit_tree"
# Tensors that models hand to every attention function, and that do not change its result.
_INERT = ("position_ids", "cache_position")


@dataclass
class Tree:
    """Who sees whom in a batch of packed rows. See `lit_jit.data.batches.lay_out`."""

    ends: Tensor  # [rows, slots]
    positions: Tensor  # [rows, slots]
    kernel: str
    block_masks: dict[int, BlockMask] | None = None  # for "flex", by window
    windows: set[int] | None = None  # if set, collects the windows that the layers ask for

    def mask(self, window: int) -> Tensor:
        slots = torch.arange(self.ends.shape[1], device=self.ends.device)
        distance = self.positions[:, :, None] - self.positions[:, None, :] if window else None
        return visible(slots[:, None], slots, self.ends[:, None, :], distance, window)[:, None]

    def block_mask(self, window: int) -> BlockMask:
        ends, positions = self.ends, self.positions

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return visible(query, key, ends[row, key], positions[row, query] - positions[row, key], window)

        return create_block_mask(sees, len(ends), None, ends.shape[1], ends.shape[1], ends.device)


@dataclass
class Branches:
    """One decoding step: each new token sees its own example's part of a shared cache."""

    seen: Tensor  # [new tokens, cached and new tokens]
    distance: Tensor

    def mask(self, window: int) -> Tensor:
        return (self.seen & (self.distance < window) if window else self.seen)[None, None]


@contextmanager
def attention_set_to(model: Any, name: str = _NAME) -> Iterator[None]:
    """For a while only, so that the user's model is their own again for `generate` and for saving."""
    if _NAME not in AttentionInterface():
        AttentionInterface.register(_NAME, _attention)
    config = model.config
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def rehearse(tree: Tree, window: int) -> list[Tensor]:
    """The tree's kernel on seeded inputs of one small head: its output, and the gradients of query, key and value."""
    seeded = torch.randn(4, 1, 1, tree.ends.numel(), 16, generator=torch.Generator().manual_seed(0))
    *inputs, direction = (tensor.to(tree.ends.device).requires_grad_() for tensor in seeded)
    query, key, value = inputs
    output = _attention(nn.Module(), query, key, value, None, tree=tree, sliding_window=window)[0]
    # Not `autograd.grad`: the callback compiles less in a model whose code names that.
    output.backward(direction.transpose(1, 2))
    return [output.detach(), *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    tree: Tree | Branches,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim]."""
    extras = [name for name, item in others.items() if isinstance(item, Tensor) and name not in _INERT]
    if attention_mask is not None or extras:
        raise NotImplementedError(f"its attention takes {extras[0] if extras else 'a mask of its own'}")
    window, scale = sliding_window or 0, query.shape[-1] ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(query.device.type):  # rotary embeddings promote queries and keys to fp32
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if isinstance(tree, Branches):
        return _masked(query, key, value, tree.mask(window), dropout, scale, softcap), None
    if tree.windows is not None:
        tree.windows.add(window)
    if tree.kernel == "tiled" and not dropout and not softcap:
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (query * scale, key, value))
        return tiled_attention(q, k, v, tree.ends, tree.positions, window)[None], None
    q, k, v = (x[0].unflatten(1, tree.ends.shape).transpose(0, 1) for x in (query, key, value))
    if tree.block_masks and not dropout:
        capped = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
        out = flex_attention(q, k, v, capped, tree.block_masks[window], scale, enable_gqa=True).transpose(1, 2)
    else:
        out = _masked(q, k, v, tree.mask(window), dropout, scale, softcap)
    return out.flatten(0, 1)[None].contiguous(), None


def _masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, scale: float, softcap: float | None
) -> Tensor:
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1:  # CUDA's fused kernel takes a mask or grouped heads, not both
        k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
    if not softcap:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale).transpose(1, 2)
    scores = softcap * torch.tanh(q @ k.mT * (scale / softcap))
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))
    return (F.dropout(weights.to(v.dtype), dropout) @ v).transpose(1, 2)
