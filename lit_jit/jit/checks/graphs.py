"""The two checks of one call of a graph: the backend's code against the graph, and the graph against `forward`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.fx import GraphModule

from lit_jit.jit.checks.comparison import Comparison, of_graph
from lit_jit.jit.checks.copies import Copier, Fence, Uncheckable, WritesOutside, is_quantized, tensors_in
from lit_jit.jit.checks.sketch import Sketch, sketch_of
from lit_jit.jit.compat import internals
from lit_jit.jit.compat.entry import own_forward
from lit_jit.jit.compat.traces import Trace
from lit_jit.jit.errors import brief
from lit_jit.jit.random_state import RandomState
from lit_jit.tolerances import COMPILED

_LOCAL_OPERATORS = ("aten", "prims", "higher_order", "lit_jit", "bitsandbytes", "torchao", "torchvision")


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple
    kwargs: dict[str, object]


def comparison_for(source: GraphModule, inputs: Sequence[object]) -> Comparison:
    """Raises `Uncheckable`."""
    tensors = tensors_in(list(inputs))
    if any(type(tensor) not in (Tensor, nn.Parameter) and not is_quantized(tensor) for tensor in tensors):
        raise Uncheckable("its inputs are sharded or of a tensor subclass")
    parts = [part for part in source.modules() if isinstance(part, GraphModule)]  # as a custom function's body is
    if any("c10d" in str(node.target) for part in parts for node in part.graph.nodes):
        raise Uncheckable("it holds a collective")
    if torch.distributed.is_initialized() and any(_is_opaque(node) for part in parts for node in part.graph.nodes):
        raise Uncheckable("it holds a custom operator, which may hide a collective")
    placeholders = zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True)
    nodes = [node for node, value in placeholders if isinstance(value, Tensor)]
    if _changes_shared_memory(nodes, tensors):
        raise Uncheckable("it changes an input that shares its memory with another")
    comparison = Comparison(nn.Module(), tuple(inputs), {}, of_graph(source))
    paths = {i: _path(node.name) for i, node in enumerate(nodes) if re.search("_(parameters|buffers)_", node.name)}
    comparison.names = paths if len(set(paths.values())) == len(paths) else {}
    return comparison


def _is_opaque(node: torch.fx.Node) -> bool:
    library = re.fullmatch(r"torch\._?ops\.(\w+)", getattr(node.target, "__module__", None) or "")
    return library is not None and library[1] not in _LOCAL_OPERATORS


def _changes_shared_memory(nodes: list[torch.fx.Node], tensors: list[Tensor]) -> bool:
    """Copies of such inputs would no longer share it."""
    storages = list(map(internals.storage_of, tensors))
    if len(set(storages)) == len(storages):
        return False
    traced = [node.meta.get("example_value") for node in nodes]
    changed = [isinstance(t, Tensor) and not t.is_inference() and t._version > 0 for t in traced]  # noqa: SLF001
    return any(
        is_changed and storages.count(storage) > 1 for is_changed, storage in zip(changed, storages, strict=True)
    )


def _path(name: str) -> str:
    """Dynamo says `l_module_modules_up_parameters_weight_`."""
    return ".".join(re.split("_(?:modules|parameters|buffers)_", name.removesuffix("_"))[1:])


def staleness(call: ModuleCall, trace: Trace, comparison: Comparison) -> str | None:
    """Reruns `forward` on a copy, before the graph has run. Each tensor that it computes must be one of the graph's.

    The comparison must have been made. Raises `Uncheckable`.
    """
    if trace.obstacle:
        raise Uncheckable(trace.obstacle)
    hooked = [part for part in call.module.modules() if part is not call.module and internals.has_hooks(part)]
    if internals.has_global_hooks() or not all(map(_only_computes_weights, hooked)):
        raise Uncheckable("the graph holds hooks")
    try:
        outputs = _rerun(call, trace, comparison)
    except Uncheckable:
        raise
    except Exception as error:
        raise Uncheckable(f"it does not run on copies ({brief(error)})") from error
    for i, output in outputs.items():
        alike = [sketch for sketch in comparison.expected.values() if sketch.shape == output.shape]
        apart = min((sketch.apart(output, output.norm) for sketch in alike), default=1.0)
        if apart > COMPILED.of(comparison.is_rounded):
            cause = "as when a value has changed since it was traced"
            return f"output {i} differs from that of forward by {apart:.2g} of its size, {cause}"
    return None


def _only_computes_weights(module: nn.Module) -> bool:
    """As the hooks of torch's `weight_norm`, `spectral_norm` and `prune` do."""
    hooks = internals.hooks_of(module)
    return all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def _rerun(call: ModuleCall, trace: Trace, comparison: Comparison) -> dict[int, Sketch]:
    with isolate_rng(include_cuda=False), RandomState([comparison.device]).restored():
        with suppress(WritesOutside), RandomState([comparison.device]).put_back_on_error():
            return _outputs(call, trace, comparison, Copier(may_share=lambda tensor: True))
        return _outputs(call, trace, comparison, Copier(may_share=lambda tensor: False))


def _outputs(call: ModuleCall, trace: Trace, comparison: Comparison, copier: Copier) -> dict[int, Sketch]:
    module, args, kwargs = copier.copy(call)
    # These are objects of the call that was traced. Later calls are alike, or Dynamo's guards would not pass.
    if not trace.changed <= copier.copies.keys() or (trace.changed and copier.leads_back):
        trace.obstacle = "it changes an object that cannot be copied"
        raise Uncheckable(trace.obstacle)
    trace.changed = set()
    fence = Fence(copier.own)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it gives other values where the input is padding
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, torch.empty), fence.standing():
            outputs = tensors_in(own_forward(module)(module, *args, **kwargs))
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    if not comparison.state_after.is_current():
        raise Uncheckable("the graph draws other random numbers")
    with torch.autocast(comparison.device.type, enabled=False):
        return {i: sketch_of(t) for i, t in enumerate(outputs) if internals.storage_of(t) in fence.made}
