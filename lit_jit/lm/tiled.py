"""CPU attention that computes only what a tile of queries can see.

A row holds several examples, so most of its attention matrix is masked. The visible keys differ from row to row; inside
a custom operator they may, while the compiled block around it keeps one shape.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_TILE = 96


def visible(query: Tensor, key: Tensor, key_end: Tensor, distance: Tensor | None, window: int | None) -> Tensor:
    """Whether the token in slot `query` sees the one in slot `key`, which lies `distance` positions before it."""
    seen = (key <= query) & (query < key_end)
    return seen & (distance < window) if window and distance is not None else seen


Tile = tuple[int, slice, Tensor, Tensor]  # the row, its queries, the keys that any of them sees, the additive mask


def _tiles(ends: Tensor, positions: Tensor, window: int, dtype: torch.dtype) -> list[Tile]:
    return _plan(torch.stack([ends, positions]).numpy().tobytes(), len(ends), window, dtype)


@lru_cache(2)  # every layer asks, forward and backward, for one of at most two windows
def _plan(tree: bytes, rows: int, window: int, dtype: torch.dtype) -> list[Tile]:
    ends, positions = torch.frombuffer(bytearray(tree), dtype=torch.int64).view(2, rows, -1)
    slots, tiles = torch.arange(ends.shape[1]), []
    for row, (end, position) in enumerate(zip(ends, positions, strict=True)):
        for start in range(0, len(slots), _TILE):
            tile = slice(start, start + _TILE)
            keys = (end[: tile.stop] > start).nonzero()[:, 0]
            distance = position[tile, None] - position[keys] if window else None
            seen = visible(slots[tile, None], keys, end[keys], distance, window)
            tiles.append((row, tile, keys, torch.full(seen.shape, -torch.inf, dtype=dtype).masked_fill_(seen, 0)))
    return tiles


def _folded(x_HTD: Tensor, groups: int) -> Tensor:
    """Query heads that share a key head become more rows of one matrix."""
    return x_HTD.reshape(groups, -1, x_HTD.shape[-1])


def _weights(q_GQD: Tensor, k_GKD: Tensor, mask_TK: Tensor) -> Tensor:
    scores = torch.bmm(q_GQD, k_GKD.mT)
    scores.view(-1, *mask_TK.shape).add_(mask_TK)
    return scores.softmax(-1)


@torch.library.custom_op("lit_jit::tiled_attention", mutates_args=())
def tiled_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, positions: Tensor, window: int) -> Tensor:
    """`q` is scaled already. Takes [rows, heads, slots, dim] and returns [rows, slots, heads, dim]."""
    out = _like_output(q, k, v, ends, positions, window)
    with torch.autocast("cpu", enabled=False):
        for row, tile, keys, mask in _tiles(ends, positions, window, q.dtype):
            weights = _weights(_folded(q[row, :, tile], k.shape[1]), k[row].index_select(1, keys), mask)
            result = torch.bmm(weights, v[row].index_select(1, keys))
            out[row, tile] = result.view(q.shape[1], -1, v.shape[-1]).transpose(0, 1)
    return out


@tiled_attention.register_fake
def _like_output(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, positions: Tensor, window: int) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@torch.library.custom_op("lit_jit::tiled_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, positions: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    groups = k.shape[1]
    grad_q = q.new_empty(q.shape)
    wide = torch.promote_types(k.dtype, torch.float32)  # many tiles add to one key
    grad_k, grad_v = k.new_zeros(k.shape, dtype=wide), v.new_zeros(v.shape, dtype=wide)
    with torch.autocast("cpu", enabled=False):
        for row, tile, keys, mask in _tiles(ends, positions, window, q.dtype):
            q_GQD, grad_GQD = _folded(q[row, :, tile], groups), _folded(grad[row, tile].transpose(0, 1), groups)
            k_GKD, v_GKD = k[row].index_select(1, keys), v[row].index_select(1, keys)
            weights = _weights(q_GQD, k_GKD, mask)  # cheaper to compute again than to keep
            grad_v[row].index_add_(1, keys, torch.bmm(weights.mT, grad_GQD).to(wide))
            grad_scores = torch.ops.aten._softmax_backward_data(torch.bmm(grad_GQD, v_GKD.mT), weights, -1, q.dtype)
            grad_k[row].index_add_(1, keys, torch.bmm(grad_scores.mT, q_GQD).to(wide))
            grad_q[row, :, tile] = torch.bmm(grad_scores, k_GKD).view(q.shape[1], -1, q.shape[-1])
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


@_gradients.register_fake
def _like_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, positions: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return *_gradients(grad, *ctx.saved_tensors, ctx.window), None, None, None


tiled_attention.register_autograd(_backward, setup_context=_save)
