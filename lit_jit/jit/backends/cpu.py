"""Steers inductor past slow code on a CPU, and past a slow start.

For a ReLU it would save `output <= 0`, which takes one byte a value. But its vector code for storing and loading
booleans can take ten times as long as a whole batch norm. So the output is saved, as in eager, and the backward pass
compares it. We know of no upstream report. Remove this once the benchmark's ResNet is as fast without it.

It would compute a tanh again in the backward pass, at half of eager's speed. So that output is saved too, as in eager.

torch 2.13 gives a convolution's backward pass its input in the order of the weight's strides. A channels_last input, as
in ConvNeXt, is then copied twice and takes the slower kernel. So that call is left to torch. We know of no
upstream report. Remove this once `test_a_convolutions_backward_keeps_its_layout` passes without it.

With several threads, inductor adds into indexed rows with atomic instructions, one number at a time. Graph networks
spend most of their step there, so such a graph gets one thread. Upstream avoids the atomics for `scatter_add`
(https://github.com/pytorch/pytorch/pull/108220). Remove this once the benchmark's GNN is as fast without it.
"""

import operator
import sys
from functools import cache

import torch
from torch import Tensor
from torch._inductor import config, cpu_vec_isa
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from lit_jit.jit.measure.sizes import elements

aten = torch.ops.aten
_ATOMIC_COST = 20  # of one atomic add, in numbers that a plain vectorised loop handles in that time
_GATHERS = {"embedding", "gather", "index_select"}  # their backward scatters
_SCATTERS = {"index_add", "scatter_add", "index_put"}


class _SaveAsEager(CustomGraphPass):
    """Runs on the joint graph, before it is split into forward and backward."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.le.Scalar):
            if node.meta.get("partitioner_tag") == "is_backward" and _is_relu(node.all_input_nodes[0]):
                node.meta["partitioner_tag"] = "must_be_in_backward"
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            if node.meta.get("partitioner_tag") != "is_backward" and _serves_backward(node):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # unless it is in a checkpoint
        if not config.layout_optimization:
            for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
                node.meta["should_fallback"] = True

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _is_relu(node: torch.fx.Node) -> bool:
    while node.target is aten.alias.default:
        node = node.all_input_nodes[0]
    return node.target is aten.relu.default


def _serves_backward(node: Node) -> bool:
    return any(
        user.meta.get("partitioner_tag") == "is_backward"
        or (user.target is aten.alias.default and _serves_backward(user))
        for user in node.users
    )


def backward_options() -> dict[str, CustomGraphPass]:
    """Inductor's options for this. There is room for one such pass, and the user's own goes first."""
    return {} if config.joint_custom_post_pass else {"joint_custom_post_pass": _SaveAsEager()}


@cache
def trust_vector_instructions() -> None:
    """Inductor builds a test program for each set, to learn whether torch was built with it. torch can just say so.

    The answer is kept for the process. Without the setting in force, the keys of inductor's caches stay as they are.
    """
    if sys.platform != "linux" or config.cpp.vec_isa_ok is not None:
        return
    widest = "AVX512" if "avx512" in cpu_vec_isa.x86_isa_checker() else "AVX2"
    if torch.backends.cpu.get_cpu_capability() == widest:
        with config.patch({"cpp.vec_isa_ok": True}):
            cpu_vec_isa.valid_vec_isa_list()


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
