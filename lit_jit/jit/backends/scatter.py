"""Whether a graph's kernels are better off on one CPU thread.

With several threads, inductor adds into indexed rows with atomic instructions, one number at a time. Graph networks
spend most of their step there.
"""

import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from lit_jit.jit.sizes import elements

_ATOMIC_COST = 20  # of one atomic add, in numbers that a plain vectorised loop handles in that time
_GATHERS = {"embedding", "gather", "index_select"}  # their backward scatters
_SCATTERS = {"index_add", "scatter_add", "index_put"}


def is_faster_on_one_thread(graph: GraphModule) -> bool:
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    plain = sum(map(elements, calls))
    atomic = _ATOMIC_COST * sum(map(_scattered, calls))
    return atomic + plain > plain * torch.get_num_threads() > plain


def _scattered(node: Node) -> int:
    name = getattr(node.target, "__name__", str(node.target)).removesuffix("_")
    if name in _SCATTERS:
        return elements(node.all_input_nodes[-1])
    picks_by_tensor = node.target is operator.getitem and sum(map(_is_tensor, node.all_input_nodes)) > 1
    has_backward = _is_tensor(node) and node.meta["example_value"].requires_grad
    return elements(node) if has_backward and (name in _GATHERS or picks_by_tensor) else 0


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)
