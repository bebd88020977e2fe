"""Has inductor round as eager code does, in graphs whose gradients depend on that.

The backward of `amax` and its like finds the winning elements by comparing them with the result. Inductor may compute
them again in fp32, and compare with a result that it has stored in 16 bits. Then none is equal, and the gradient is
0 / 0. We know of no upstream report. Remove this once `test_amax_in_half_precision_is_right_and_compiled` passes
without it.
"""

import torch
from torch.fx import GraphModule, Node

_FIND_THEIR_WINNERS = {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "scatter_reduce", "index_reduce"}


def rounding_options(graph: GraphModule) -> dict[str, bool]:
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    is_needed = any(_compares_rounded_values(node) for part in parts for node in part.graph.nodes)
    return {"emulate_precision_casts": True} if is_needed else {}


def _compares_rounded_values(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].removesuffix("_")
    is_largest_norm = "norm" in name and any(
        value in (torch.inf, -torch.inf) for value in (*node.args, *node.kwargs.values())
    )
    if name not in _FIND_THEIR_WINNERS and not is_largest_norm:
        return False
    values = [source.meta.get("example_value") for source in node.all_input_nodes]
    return any(isinstance(value, torch.Tensor) and value.requires_grad and value.itemsize < 4 for value in values)
