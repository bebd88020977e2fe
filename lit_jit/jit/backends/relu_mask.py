"""Keeps inductor from saving a ReLU's mask for the backward pass on a CPU.

It would save `output <= 0`, which takes one byte a value. But its vector code for storing and loading booleans can take
ten times as long as a whole batch norm. So the output is saved, as in eager, and the backward pass compares it.
"""

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

aten = torch.ops.aten


class _CompareInBackward(CustomGraphPass):
    """Runs on the joint graph, before it is split into forward and backward."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.le.Scalar):
            if node.meta.get("partitioner_tag") == "is_backward" and _is_relu(node.all_input_nodes[0]):
                node.meta["partitioner_tag"] = "must_be_in_backward"

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _is_relu(node: torch.fx.Node) -> bool:
    while node.target is aten.alias.default:
        node = node.all_input_nodes[0]
    return node.target is aten.relu.default


def relu_options() -> dict[str, CustomGraphPass]:
    """Inductor's options for this. There is room for one such pass, and the user's own goes first."""
    return {} if config.joint_custom_post_pass else {"joint_custom_post_pass": _CompareInBackward()}
