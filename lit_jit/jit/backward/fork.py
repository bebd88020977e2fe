"""Passes a compiled call's outputs through an autograd node of ours, which chooses the way of their gradients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lit_jit.jit import dynamo
from lit_jit.jit.backward import replay
from lit_jit.jit.backward.replay import Call, Gradients, Graph, as_tensor
from lit_jit.jit.backward.unused import Mender, Outputs
from lit_jit.jit.errors import CompileError
from lit_jit.jit.sketch import ancestors


class _Context(Protocol):
    """The fork's autograd node."""

    call: Call
    saved_tensors: tuple[Tensor, ...]
    next_functions: tuple[tuple[Node | None, int], ...]

    def _sequence_nr(self) -> int: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def run_forked(
    graph: Graph, inputs: Sequence[object], inspect: Callable[[Sequence[object], Sequence[object]], None] | None = None
) -> tuple[Call, Sequence[object]]:
    """`inspect` gets the compiled graph's inputs and its own results."""
    setting = graph.setting
    sketch = setting.sketch
    # Autograd would walk into a detached input's history, as into a GAN's generator, and free what it has saved.
    inputs = [as_tensor(x).detach().requires_grad_() if i in sketch.cut_off else x for i, x in enumerate(inputs)]
    call = replay.start_call(graph, _with_copies(inputs, sketch.changed_inputs))
    # The graph changes a copy, since the new history of an input must pass through the fork too.
    arguments = _with_copies(inputs, setting.overwritten)
    returned = graph.compiled(*arguments) or ()
    if inspect:
        inspect(arguments, returned)
    results = [*returned, *(arguments[i] for i in setting.overwritten)]

    call.outputs = [i for i, result in enumerate(results) if _needs_fork(result, i in sketch.views_of_inputs)]
    if not call.outputs:
        return call, returned
    outputs = [as_tensor(results[i]) for i in call.outputs]
    with torch.enable_grad():
        forked = _Fork.apply(call, *outputs, *[inputs[i] for i in setting.trained])
    replacements = {id(output): fork for output, fork in zip(outputs, forked, strict=True)}
    for output in outputs:
        if id(output._base) in replacements:  # it must follow later in-place changes of the other output  # noqa: SLF001
            base = replacements[id(output._base)]  # noqa: SLF001
            replacements[id(output)] = base.as_strided(output.shape, output.stride(), output.storage_offset())
    for i in setting.overwritten:
        changed = replacements.get(id(arguments[i]), arguments[i])
        replacements[id(arguments[i])] = as_tensor(inputs[i]).copy_(as_tensor(changed))
    return call, [replacements.get(id(result), result) for result in returned]


def _with_copies(inputs: Sequence[object], positions: Sequence[int]) -> list[object]:
    values = list(inputs)
    for i in positions:
        values[i] = dynamo.copy_with_strides(as_tensor(values[i]))
    return values


def _needs_fork(result: object, is_view_of_input: bool) -> bool:
    if not isinstance(result, Tensor) or result.grad_fn is None:
        return False
    return not is_view_of_input or isinstance(result.grad_fn, BackwardCFunction)


class _Fork(torch.autograd.Function):
    """Takes the compiled outputs and the graph's inputs, so that gradients can go on to either."""

    @staticmethod
    def forward(ctx: _Context, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        call.node = ctx._sequence_nr()  # noqa: SLF001
        # Autograd frees these after the backward, and an activation checkpoint does not hold them at all.
        activations = call.graph.setting.activations
        ctx.save_for_backward(*[as_tensor(call.inputs[i]) for i in activations])
        call.inputs = [None if i in activations else value for i, value in enumerate(call.inputs)]
        return tuple(output.detach() for output in tensors[: len(call.outputs)])

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor | None) -> Gradients:
        call = ctx.call
        trained = call.graph.setting.trained
        if call.eager_because is None and (cause := _cause_for_eager(ctx)):
            call.go_eager(cause)
            for node in _compiled_nodes(ctx):
                node._forward_cls = _Silent  # type: ignore[attr-defined]  # noqa: SLF001
        outputs = Outputs(call, gradients)
        inputs = _inputs(ctx) if call.eager_because else None
        if inputs is None and (outputs.leave_inputs_out or outputs.may_blow_up):
            with suppress(CompileError):
                inputs = _inputs(ctx)
        if inputs is not None and outputs.leave_inputs_out and not replay.keeps_graph():
            call.keep(inputs)
        if inputs is not None and call.eager_because:
            return (None, *[None] * len(gradients), *replay.eager_gradients(call, inputs, gradients))
        if len(outputs.reached) < len(trained) or outputs.may_blow_up:
            edges = dict(zip(ctx.next_functions[len(gradients) :], trained, strict=True))
            Mender(call, outputs, edges, inputs).attach(_compiled_nodes(ctx))
        return (None, *gradients, *[None] * len(trained))


class _Silent(torch.autograd.Function):
    """The backward of a compiled node whose call has gone eager. Autograd still visits the node."""

    @staticmethod
    def backward(ctx: BackwardCFunction, *gradients: object) -> Gradients:
        return (None,) * len(ctx.needs_input_grad)


def _compiled_nodes(ctx: _Context) -> list[Node]:
    """Autograd's own operators, which the "eager" backend leaves, can do all that is asked here."""
    nodes = [node for node, _ in ctx.next_functions]
    count = len(ctx.call.outputs)
    return [node for node in ancestors(nodes[:count], stop=nodes[count:]) if isinstance(node, BackwardCFunction)]


def _cause_for_eager(ctx: _Context) -> str | None:
    if torch.is_grad_enabled():
        return replay.DIFFERENTIATED_TWICE if _compiled_nodes(ctx) else None
    if ctx.call.kept is not None:
        return replay.IN_PARTS
    if replay.keeps_graph():
        functions = [node._forward_cls for node in _compiled_nodes(ctx)]  # type: ignore[attr-defined]  # noqa: SLF001
        return replay.RETAINED if any(map(replay.overwrites_what_it_saved, functions)) else None
    return None


def _inputs(ctx: _Context) -> Sequence[object]:
    if ctx.call.kept is not None:
        return ctx.call.kept
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        if "inplace" in str(error):
            raise ctx.call.changed_input() from None
        raise
    inputs = list(ctx.call.inputs)
    for i, tensor in zip(ctx.call.graph.setting.activations, saved, strict=True):
        inputs[i] = tensor
    return inputs
