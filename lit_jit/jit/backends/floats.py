"""Python floats that vary between the calls of one graph, such as a schedule's value or each block's own limit.

Dynamo makes such a float an input. torch can keep it one only in plain arithmetic. Anywhere else it compiles the value
in, and compiles again for the next. AOTAutograd's cache then answers with the code for the first value, since Dynamo's
graph is the same for all. So that cache stays out of it, until every supported torch has the fixes for
https://github.com/pytorch/pytorch/issues/194976 and https://github.com/pytorch/pytorch/issues/197889.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch._functorch.config
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

# Operators that take tensors in place of these numbers.
_TAKE_TENSORS = {"clamp", "clip", "clamp_min", "clamp_max", "lerp"}
# For each operator, a keyword that only scales its second argument.
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


@contextmanager
def floats_kept_fresh(graph: GraphModule) -> Iterator[None]:
    """Around the compile. The commonest uses of a varying float become arithmetic, which needs no further compile."""
    if not any(node.target == "item" and _varies(node) for part in _parts(graph) for node in part.graph.nodes):
        yield
        return
    for part in _parts(graph):
        for node in list(part.graph.nodes):
            with part.graph.inserting_before(node):
                _as_arithmetic(node)
        part.recompile()
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):  # noqa: SLF001
        yield


def _parts(graph: GraphModule) -> list[GraphModule]:
    """With the bodies of activation checkpoints and custom functions."""
    return [part for part in graph.modules() if isinstance(part, GraphModule)]


def _as_arithmetic(node: Node) -> None:
    if not node.op.startswith("call") or not node.args or not _is_float_tensor(node.args[0]):
        return
    is_torchs = node.op == "call_method" or getattr(node.target, "__module__", "") == "torch"
    name = getattr(node.target, "__name__", str(node.target)).removesuffix("_") if is_torchs else ""
    if name in _TAKE_TENSORS and any(map(_varies, node.all_input_nodes)):
        node.args = tuple(_as_tensor(value, node) for value in node.args)
        node.kwargs = {key: _as_tensor(value, node) for key, value in node.kwargs.items()}
    elif name in _SCALES and _varies(scale := node.kwargs.get(_SCALES[name])) and len(node.args) > 1:
        node.update_arg(1, node.graph.call_function(operator.mul, (node.args[1], scale)))
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != _SCALES[name]}


def _as_tensor(value: Argument, user: Node) -> Argument:
    """A number as a tensor with no dimensions, which leaves the result's type as a number would."""
    if not _varies(value) and not isinstance(value, int | float):
        return value
    like = user.all_input_nodes[0].meta["example_value"]
    wide = torch.promote_types(like.dtype, torch.float32) if like.dim() else like.dtype
    one = user.graph.call_function(torch.ones, ((),), {"dtype": wide, "device": like.device})
    return user.graph.call_function(operator.mul, (one, value))


def _varies(value: Argument) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("example_value"), torch.SymFloat)


def _is_float_tensor(value: Argument) -> bool:
    tensor = value.meta.get("example_value") if isinstance(value, Node) else None
    return isinstance(tensor, Tensor) and tensor.is_floating_point()
