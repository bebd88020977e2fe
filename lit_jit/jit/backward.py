"""Gives a compiled call the backward passes that eager code has.

A compiled backward runs once, cannot be differentiated, and gives zeros where eager gives no gradient. The forward
cannot know what will be asked of it. So its outputs pass through a `_Fork`, which decides when the gradients arrive:
it hands them to the compiled backward, or runs the call again eagerly from its saved inputs and random state.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.fx import GraphModule

from lit_jit.jit import dynamo
from lit_jit.jit.errors import CompileError, brief
from lit_jit.jit.random_state import RandomState
from lit_jit.jit.sketch import Sketch, ancestors

Gradients = tuple[Tensor | None, ...]

DIFFERENTIATED_TWICE = "it is differentiated twice (create_graph=True, as in a gradient penalty)"
_RETAINED = "its backward runs more than once (retain_graph=True)"
_IN_PARTS = "its outputs are backpropagated in separate backward calls"


class Graph(Protocol):
    source: GraphModule
    compiled: Callable[..., Sequence[object]]
    sketch: Sketch
    devices: set[torch.device]
    autocast: dict[str, torch.dtype | None]  # by device type; None where it is off

    def replayed(self, call: "Call", cause: str) -> None:
        """Told before the call runs again eagerly."""

    def check_draws(self, call: "Call", inputs: Sequence[object], results: Sequence[object]) -> None:
        """Given the eager results of a call that draws random numbers."""


@dataclass(eq=False)
class Call:
    """One run of a compiled graph that autograd may come back to."""

    graph: Graph
    grad_enabled: bool
    random: RandomState | None
    inputs: list[object] = field(default_factory=list)  # None where the fork has saved the tensor
    saved: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)  # inputs that need a gradient
    overwritten: list[int] = field(default_factory=list)  # those of them that it changes in place
    forked: list[int] = field(default_factory=list)  # among the outputs, followed by the overwritten inputs
    kept: Sequence[Tensor] | None = None  # the saved tensors, where a later backward may still need them
    eager_because: str | None = None
    node: int = -1  # the fork's sequence number


class _Context(Protocol):
    """The fork's autograd node."""

    call: Call
    saved_tensors: tuple[Tensor, ...]
    next_functions: tuple[tuple[Node | None, int], ...]

    def _sequence_nr(self) -> int: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def run_forked(graph: Graph, inputs: Sequence[object]) -> tuple[Call, Sequence[object]]:
    sketch = graph.sketch
    call = Call(graph, torch.is_grad_enabled(), RandomState(graph.devices) if sketch.random else None)
    # Autograd would walk into a detached input's history, as into a GAN's generator, and free what it has saved.
    if sketch.cut_off:
        inputs = [_tensor(x).detach().requires_grad_() if i in sketch.cut_off else x for i, x in enumerate(inputs)]
    call.inputs = list(inputs)
    arguments = list(inputs)
    overwritten: list[tuple[Tensor, Tensor]] = []
    for i in sketch.changed_inputs:
        original = _tensor(inputs[i])
        call.inputs[i] = dynamo.copy_with_strides(original)
        if original.grad_fn is not None:  # its new history must pass through the fork too
            arguments[i] = dynamo.copy_with_strides(original)
            call.overwritten.append(i)
            overwritten.append((original, _tensor(arguments[i])))
    results = [*graph.compiled(*arguments), *(copy for _, copy in overwritten)]
    count = len(results) - len(overwritten)

    call.forked = [i for i, result in enumerate(results) if _needs_fork(result, i in sketch.views_of_inputs)]
    if not call.forked:
        return call, results[:count]
    outputs = [_tensor(results[i]) for i in call.forked]
    call.trained = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad]
    with torch.enable_grad():
        forked = _Fork.apply(call, *outputs, *[inputs[i] for i in call.trained])
    replacements = {id(output): fork for output, fork in zip(outputs, forked, strict=True)}
    for output in outputs:
        if id(output._base) in replacements:  # it must follow later in-place changes of the other output
            base = replacements[id(output._base)]
            replacements[id(output)] = base.as_strided(output.shape, output.stride(), output.storage_offset())
    for original, copy in overwritten:
        replacements[id(copy)] = original.copy_(replacements.get(id(copy), copy))
    return call, [replacements.get(id(result), result) for result in results[:count]]


def _needs_fork(result: object, is_view_of_input: bool) -> bool:
    if not isinstance(result, Tensor) or result.grad_fn is None:
        return False
    return not is_view_of_input or isinstance(result.grad_fn, BackwardCFunction)


class _Fork(torch.autograd.Function):
    """Takes the compiled outputs and the graph's inputs, so that gradients can go on to either."""

    @staticmethod
    def forward(ctx: _Context, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        call.node = ctx._sequence_nr()
        ctx.set_materialize_grads(False)
        # Autograd frees these after the backward, and an activation checkpoint does not hold them at all.
        activations = []
        totals = call.graph.sketch.running_totals
        for i, value in enumerate(call.inputs):
            if isinstance(value, nn.Parameter) or not isinstance(value, Tensor):
                continue
            if i not in totals and not value.is_inference():
                activations.append(value)
                call.saved.append(i)
                call.inputs[i] = None
        ctx.save_for_backward(*activations)
        return tuple(output.detach() for output in tensors[: len(call.forked)])

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor | None) -> Gradients:
        call = ctx.call
        if call.eager_because is None and (cause := _cause_for_eager(ctx)):
            call.eager_because = cause
            call.graph.replayed(call, cause)
            for node in _compiled_nodes(ctx):
                node._forward_cls = _Silent  # type: ignore[attr-defined]
        saved = _saved_inputs(ctx) if call.eager_because else None
        reached, reachable = _reach(call, gradients)
        if reached != reachable and call.kept is None and not _keeps_graph():
            with suppress(CompileError):  # in eager code, the rest can still have a backward of its own
                call.kept = saved or _saved_inputs(ctx)
        if saved is not None:
            return (None, *[None] * len(gradients), *_eager_gradients(call, saved, gradients))
        if len(reached) < len(call.trained):
            _drop_zeros(ctx, reached)
        return (None, *gradients, *[None] * len(call.trained))


class _Silent(torch.autograd.Function):
    """The backward of a compiled node whose call has gone eager. Autograd still visits the node."""

    @staticmethod
    def backward(ctx: BackwardCFunction, *gradients: object) -> Gradients:
        return (None,) * len(ctx.needs_input_grad)  # type: ignore[attr-defined]


def _keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _compiled_nodes(ctx: _Context) -> list[Node]:
    """Autograd's own operators, which the "eager" backend leaves, can do all that is asked here."""
    nodes = [node for node, _ in ctx.next_functions]
    count = len(ctx.call.forked)
    return [node for node in ancestors(nodes[:count], stop=nodes[count:]) if isinstance(node, BackwardCFunction)]


def _cause_for_eager(ctx: _Context) -> str | None:
    if torch.is_grad_enabled():
        return DIFFERENTIATED_TWICE if _compiled_nodes(ctx) else None
    if ctx.call.kept is not None:
        return _IN_PARTS
    if _keeps_graph() and any(map(_overwrites_what_it_saved, _compiled_nodes(ctx))):
        return _RETAINED
    return None


def _overwrites_what_it_saved(node: Node) -> bool:
    metadata = getattr(node._forward_cls, "metadata", None)  # type: ignore[attr-defined]
    return bool(getattr(metadata, "bw_donated_idxs", None))


def _reach(call: Call, gradients: Gradients) -> tuple[set[int], set[int]]:
    """The inputs that these gradients lead to, and those that gradients of all outputs would."""
    reach = call.graph.sketch.gradients_reach
    if reach is None or call.forked[-1] >= len(reach):
        return set(call.trained), set(call.trained)
    reached: set[int] = set()
    reachable: set[int] = set()
    for position, gradient in zip(call.forked, gradients, strict=True):
        reachable |= reach[position]
        if gradient is not None:
            reached |= reach[position]
    return reached, reachable


def _drop_zeros(ctx: _Context, reached: set[int]) -> None:
    """An optimizer skips a parameter with no gradient, but decays one whose gradient is zero."""
    edges = ctx.next_functions[len(ctx.call.forked) :]
    idle = {edge for i, edge in zip(ctx.call.trained, edges, strict=True) if i not in reached}

    def drop_once(node: Node) -> None:
        dropped = [edge in idle for edge in node.next_functions]

        def hook(gradients: Gradients, _: Gradients) -> Gradients:
            handle.remove()
            return tuple(None if drop else gradient for drop, gradient in zip(dropped, gradients, strict=True))

        handle = node.register_hook(hook)

    for node in _compiled_nodes(ctx):
        drop_once(node)


def _saved_inputs(ctx: _Context) -> Sequence[Tensor]:
    if ctx.call.kept is not None:
        return ctx.call.kept
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        raise CompileError(
            f"A compiled call must run again eagerly because {ctx.call.eager_because}, but one of its inputs has been "
            f"changed in place since ({brief(error)}). Write `x = x + y` there, or leave the module out of the "
            "module_selector."
        ) from None


def _eager_gradients(call: Call, saved: Sequence[Tensor], gradients: Gradients) -> Gradients:
    create_graph = torch.is_grad_enabled()
    inputs = list(call.inputs)
    for i, tensor in zip(call.saved, saved, strict=True):
        inputs[i] = tensor
    with torch.enable_grad():
        # New nodes, or an input that was computed from another would add to that one's gradient twice.
        for i in call.trained:
            tensor = _tensor(inputs[i])
            inputs[i] = tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()
    results = run_again(call, call.graph.source, inputs)
    if call.random is not None:
        call.graph.check_draws(call, inputs, results)
    pairs = zip((_tensor(results[i]) for i in call.forked), gradients, strict=True)
    wanted = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
    if not wanted:
        return (None,) * len(call.trained)
    outputs, directions = zip(*wanted, strict=True)
    sources = [_tensor(inputs[i]) for i in call.trained]
    return torch.autograd.grad(outputs, sources, directions, create_graph=create_graph, allow_unused=True)


def run_again(call: Call, function: Callable[..., Sequence[object]], inputs: Sequence[object]) -> list[object]:
    """Runs as the call did, and leaves the model's buffers and the random state as they are."""
    sketch = call.graph.sketch
    arguments = list(inputs)
    written = {*sketch.changed_inputs, *sketch.running_totals}
    if sketch.gradients_reach is None:
        written = {i for i, value in enumerate(inputs) if isinstance(value, Tensor) and not value.requires_grad}
    with torch.enable_grad():
        for i in written:
            arguments[i] = dynamo.copy_with_strides(_tensor(inputs[i]))
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
        if call.random is not None:
            stack.enter_context(call.random.restored())
        for device_type, dtype in call.graph.autocast.items():
            stack.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False))
        return [*function(*arguments), *(arguments[i] for i in call.overwritten)]


def _tensor(value: object) -> Tensor:
    assert isinstance(value, Tensor)
    return value
