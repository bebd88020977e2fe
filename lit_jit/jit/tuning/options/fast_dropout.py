"""`fast dropout`: the masks of `lit_jit.kernels.masks`, in eager code and in graphs, where they are fused.

Both forms draw the same mask from the same seed.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from lit_jit.jit.config import backend_name
from lit_jit.jit.measure.sizes import elements
from lit_jit.jit.tuning.options.base import CPU, RANDOM, Need, Option
from lit_jit.jit.tuning.options.fast_operators import Overriding
from lit_jit.kernels import masks


def use_fast_dropout(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if elements(node) < masks.WORTH_A_SEED or not node.meta["example_value"].is_cpu:
            continue
        if _is_dropout(node):
            node.args = (_argument(node, 0, "input", None), _argument(node, 1, "p", None))
            node.kwargs = {}
            node.target = dropout
        elif _is_attention_with_dropout(node):
            node.target = attention
    graph.recompile()


def _is_dropout(node: Node) -> bool:
    if node.target is not F.dropout or _argument(node, 3, "inplace", False):
        return False
    return _drops(node, 1, "p") and _argument(node, 2, "training", True) is True


def _is_attention_with_dropout(node: Node) -> bool:
    is_32_bit = node.meta["example_value"].dtype == torch.float32  # torch's own would widen 16-bit inputs
    return node.target is F.scaled_dot_product_attention and _drops(node, 4, "dropout_p") and is_32_bit


def _argument(node: Node, position: int, name: str, default: bool | None) -> torch.fx.node.Argument:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _drops(node: Node, position: int, name: str) -> bool:
    rate = _argument(node, position, name, None)
    return isinstance(rate, float) and 0 < rate < 1


@torch.library.custom_op("lit_jit::random_integers", mutates_args=())
def _random_integers(seed: Tensor, count: int) -> Tensor:
    return masks.random_integers(seed, count)


@_random_integers.register_fake
def _(seed: Tensor, count: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.int32)


def dropout(values: Tensor, rate: float) -> Tensor:
    draws = _random_integers(masks.new_seed(), values.numel()).view(values.shape)
    kept = draws >= masks.least_kept(rate)
    return values * kept * (1 / (1 - rate))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, which has no fused kernel for dropout on a CPU."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1)  # a row that sees nothing gets zeros, as in torch's own  # noqa: SLF001
    return dropout(weights, dropout_p) @ value


_CUSTOM_OPERATORS = Need(
    lambda run: all(backend_name(config) == "torch" for config in run.configs),
    "the config's backend cannot run custom operators",
)
FAST_DROPOUT = Option(
    "fast dropout",
    60,
    (CPU, RANDOM, _CUSTOM_OPERATORS),
    shortens=lambda shares: 0.8 * shares.masks,
    runtime=partial(Overriding, masks.fast_masks),
    rewrite=use_fast_dropout,
    redraws=True,
    check_steps=0,
)
