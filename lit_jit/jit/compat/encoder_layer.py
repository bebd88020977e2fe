"""Mends a crash of inductor on `nn.TransformerEncoderLayer` in evaluation.

The layer's fused kernel gives a contiguous result, but tells compilers that the result is laid out like its input. So
that input is made contiguous, by an operator of ours, because inductor would drop a plain `contiguous()`.

Remove this once every supported torch has the fix for https://github.com/pytorch/pytorch/issues/193966.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule


@torch.library.custom_op("lit_jit::contiguous_copy", mutates_args=())
def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@_contiguous_copy.register_fake
def _like_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def mend_encoder_layers(graph: GraphModule) -> None:
    nodes = graph.graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd)  # noqa: SLF001
    for node in nodes:
        source = node.all_input_nodes[0]
        with graph.graph.inserting_before(node):
            copy = graph.graph.call_function(torch.ops.lit_jit.contiguous_copy.default, (source,))
        copy.meta["example_value"] = _like_copy(source.meta["example_value"])
        node.update_arg(0, copy)
    if nodes:
        graph.recompile()
