"""Mends what a compiled backward makes of an output that gets no gradient.

It takes zeros for that gradient. Parameters behind that output alone then get zeros, which an optimizer decays, where
eager gives them nothing. And where the output's derivative is infinite, as a distance's is at 0, all gets NaN.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lit_jit.jit.backward import replay
from lit_jit.jit.backward.replay import Call, Gradients

Edge = tuple[Node | None, int]


class Outputs:
    """What follows from which of a call's outputs have a gradient."""

    def __init__(self, call: Call, gradients: Gradients) -> None:
        setting = call.graph.setting
        reach = setting.sketch.gradients_reach
        pairs = list(zip(call.outputs, gradients, strict=True))
        used = [position for position, gradient in pairs if gradient is not None]
        unused = [position for position, gradient in pairs if gradient is None]
        self.gradients = gradients
        if reach is None or setting.overwritten:
            self.reached = set(setting.trained)
            self.leave_inputs_out = False
            self.may_blow_up = bool(unused)
            return
        self.reached = _union(reach, used)
        self.leave_inputs_out = not _union(reach, unused) <= self.reached
        operators = setting.sketch.may_blow_up
        self.may_blow_up = not _union(operators, unused) <= _union(operators, used)


def _union(sets: Sequence[set[int]], positions: Sequence[int]) -> set[int]:
    return {item for position in positions for item in sets[position]}


class Mender:
    """Sees the gradients of one backward pass as they leave the compiled nodes for the call's inputs."""

    def __init__(
        self, call: Call, outputs: Outputs, edges: Mapping[Edge, int], inputs: Sequence[object] | None
    ) -> None:
        self._call = call
        self._gradients = outputs.gradients
        self._edges = edges
        self._inputs = inputs if outputs.may_blow_up else None
        self._open = set(outputs.reached)  # inputs that still take gradients
        self._passed: dict[int, list[Tensor]] = {}  # Thunder's regions each give an input a part
        self._eager: dict[int, Tensor | None] | None = None

    def attach(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._hook_once(node)

    def _hook_once(self, node: Node) -> None:
        targets = [self._edges.get(edge) for edge in node.next_functions]

        def hook(gradients: Gradients, _: Gradients) -> Gradients:
            handle.remove()
            return self._mend(targets, gradients)

        handle = node.register_hook(hook)

    def _mend(self, targets: list[int | None], gradients: Gradients) -> Gradients:
        pairs = zip(targets, gradients, strict=True)
        mended = [gradient if target is None or target in self._open else None for target, gradient in pairs]
        if self._inputs is None:
            return tuple(mended)
        leaving = {slot: target for slot, target in enumerate(targets) if target is not None}
        all_finite = _is_finite([mended[slot] for slot in leaving])
        for slot, target in leaving.items():
            gradient = mended[slot]
            if gradient is not None and (all_finite or _is_finite([gradient])):
                self._passed.setdefault(target, []).append(gradient)
            elif gradient is not None:
                whole = self._eager_gradient(self._inputs, target)
                mended[slot] = None if whole is None else whole - sum(self._passed.get(target, []))
                self._open.remove(target)
        return tuple(mended)

    def _eager_gradient(self, inputs: Sequence[object], target: int) -> Tensor | None:
        call = self._call
        if self._eager is None:
            found = replay.eager_gradients(call, inputs, self._gradients)
            self._eager = dict(zip(call.graph.setting.trained, found, strict=True))
            if _is_finite(found):  # otherwise it is the model's own overflow
                call.graph.replayed(replay.NOT_FINITE)
        return self._eager[target]


def _is_finite(gradients: Sequence[Tensor | None]) -> bool:
    dense = [gradient for gradient in gradients if gradient is not None and gradient.layout == torch.strided]
    dense = [gradient for gradient in dense if gradient.numel()]
    return bool(torch.nn.utils.get_total_norm(dense, norm_type=torch.inf).isfinite())
