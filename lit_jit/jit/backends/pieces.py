"""Cuts a graph where Thunder cannot follow it.

Thunder loses a change of gradient mode (`torch.no_grad()`, as in spectral norm) on its way out of a region. It loses
the gradient of an in-place change to an input, and compiles again for each value of an integer such as `batch_idx`.
So each piece has one gradient mode, which is set around it, and the few operators of the other two kinds run eagerly.
"""

import copy
import operator
from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _InGradientMode(nn.Module):
    def __init__(self, piece: nn.Module, enabled: bool, afterwards: bool) -> None:
        super().__init__()
        self.piece = piece
        self.enabled = enabled
        self.afterwards = afterwards

    def forward(self, *args: object) -> object:
        torch.set_grad_enabled(self.enabled)
        try:
            return self.piece(*args)
        finally:
            torch.set_grad_enabled(self.afterwards)


def compile_in_pieces(source: GraphModule, compile_piece: Callable[[GraphModule], nn.Module]) -> nn.Module:
    graph = GraphModule(source, copy.deepcopy(source.graph))
    gradients = torch.is_grad_enabled()
    kinds: list[tuple[bool, bool]] = []  # of each piece: whether gradients are on, and whether it runs eagerly
    piece_of: dict[Node, int] = {}
    made_here: set[Node] = set()
    autocast_depth = 0
    is_cut = False
    for node in list(graph.graph.nodes):
        if not node.op.startswith("call"):
            continue
        if not autocast_depth:  # Thunder hands an autocast region to inductor, which needs it whole
            if node.target is torch._C._set_grad_enabled:  # noqa: SLF001
                gradients = bool(node.args[0])
                graph.graph.erase_node(node)
                is_cut = True
                continue
            if kinds[-1:] != [(gradients, False)]:
                made_here = set()
            kind = (gradients, _uses_symbol(node) or (gradients and changes_an_input(node, made_here)))
            is_cut |= kind[1]
            if kinds[-1:] != [kind]:
                kinds.append(kind)
        autocast_depth += (node.target is _enter_autocast) - (node.target is _exit_autocast)
        piece_of[node] = len(kinds) - 1
        made_here.add(node)
    if not is_cut or not kinds:
        return compile_piece(graph) if kinds else source

    split = split_module(graph, graph, piece_of.__getitem__, keep_original_order=True)
    for index, (enabled, eager) in enumerate(kinds):
        piece = getattr(split, f"submod_{index}")
        if not piece.graph.find_nodes(op="output"):
            piece.graph.output(())
        with torch.set_grad_enabled(enabled):
            runner = piece if eager else compile_piece(piece)
        setattr(split, f"submod_{index}", _InGradientMode(runner, enabled, afterwards=gradients))
    return split


def _uses_symbol(node: Node) -> bool:
    return any(isinstance(other.meta.get("example_value"), _SYMBOLS) for other in (node, *node.all_input_nodes))


def changes_an_input(node: Node, made_here: Collection[Node]) -> bool:
    """Whether `node` writes to a tensor that needs gradients and that comes from outside, or to a view of one."""
    target = node.args[0] if node.args else None
    tensor = _value(target)
    if tensor is None or not tensor.requires_grad or not tensor._version:  # noqa: SLF001
        return False
    if node.target is not operator.setitem and _value(node) is not tensor:
        return False
    base = tensor if tensor._base is None else tensor._base  # noqa: SLF001
    while isinstance(target, Node) and target in made_here:
        sources = (source for source in target.all_input_nodes if _shows(source, base))
        target = next(sources, None)
    return target is not None


def writes_through_data(node: Node) -> bool:
    """As in `weight.data.clamp_(...)` or `weight.data = ...`."""
    name = getattr(node.target, "__name__", node.target)
    value = _value(node)
    return name == "set_" or (name == "_get_data_attr" and value is not None and value._version > 0)  # noqa: SLF001


def _shows(node: Node, base: torch.Tensor) -> bool:
    value = node.meta.get("example_value")
    tensors = value if isinstance(value, tuple | list) else [value]
    return any(tensor is base or getattr(tensor, "_base", None) is base for tensor in tensors)


def _value(node: object) -> torch.Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None
