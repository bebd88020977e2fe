"""torch's private names that say whether, and how, one call can be compiled, watched and differentiated.

The rest of the callback imports them from here. `frames.py` and `history.py` have those of tracing.
"""

# ruff: noqa: SLF001, F401

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn
from torch._dynamo import eval_frame, exc
from torch._ops import OperatorBase, OpOverload
from torch._prims_common import clone_preserve_strides
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from lit_jit.swap import replaced

TracingError = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
RestartTracing = exc.RestartAnalysis  # raised through a backend to ask for another trace
DispatchKey = torch._C.DispatchKey
# An operator's own method also counts kernels in Python, and calling a native one that is missing is a segfault.
has_native_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
without_modes = _disable_current_modes
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # whether the running backward pass does


@contextmanager
def varying(size: int, inputs: object) -> Iterator[None]:
    """Ask for one graph that serves every value of the inputs' dimensions that now have this size."""
    # Tensors that carry attributes may carry the user's own marks.
    tensors = [t for t in tree_leaves(inputs) if type(t) is Tensor and not t.is_nested and not vars(t)]
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, [dim for dim, found in enumerate(tensor.shape) if found == size])
    try:
        yield
    finally:  # a mark would outlast this call, and overrule a later compile's `dynamic=False`
        for tensor in tensors:
            for name in [name for name in vars(tensor) if "dynamo" in name]:
                delattr(tensor, name)


def graphs_so_far() -> int:
    """In this process, whoever compiled them."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def stands_aside() -> bool:
    """Whether the user asked for eager execution, or is tracing the model with another tool."""
    return (
        eval_frame._stance.stance == "force_eager"
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def obstacle(inputs: Iterable[object] = ()) -> str | None:
    """What keeps a call on these inputs from running compiled just now, if anything does."""
    if torch._C._are_functorch_transforms_active():
        return "under a torch.func transform such as vmap"
    if forward_ad._current_level >= 0:
        return "under forward-mode AD"
    if torch._C._len_torch_dispatch_stack():
        modes = _get_current_dispatch_mode_stack()
        if any(mode.is_infra_mode() or not mode.ignore_compile_internals() for mode in modes):
            return "under a dispatch mode, such as a FLOP counter"
    for value in inputs:
        if isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided:
            return "on nested tensors"
    return None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Whether an activation checkpoint is repeating a forward pass, which must save the same tensors again."""
    return in_backward() and has_saved_tensor_hooks()


def before_each_backward(note: Callable[[bool], None]) -> AbstractContextManager[None]:
    """`note` gets `create_graph`. Both `backward` and `grad` come through here, however they were imported."""
    run = torch.autograd._engine_run_backward

    def noted(*args: object, **kwargs: object) -> object:
        note(bool(args[3]))
        return run(*args, **kwargs)  # type: ignore[arg-type]

    return replaced(torch.autograd, "_engine_run_backward", noted)


def compiled_by_user(module: nn.Module) -> bool:
    return (
        isinstance(module, eval_frame.OptimizedModule)
        or getattr(module, "_compiler_ctx", None) is not None  # Lightning's mark on a compiled LightningModule
        or hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[object]:
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds for hook in hooks.values()]


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def eager_backward_lowering() -> AbstractContextManager[None]:
    """Compile the backward graph with the forward one, so that its failure arrives before anything has run."""
    if torch.__version__ < "2.10":  # it has this as an argument only. Remove the branch with torch 2.9.
        from torch._functorch import aot_autograd

        prepare = partial(aot_autograd.prepare_aot_module_simplified, force_non_lazy_backward_lowering=True)
        return replaced(aot_autograd, "prepare_aot_module_simplified", prepare)
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)


def copy_with_strides(tensor: Tensor) -> Tensor:
    """A copy that a compiled graph takes in the original's place. `clone` would close the gaps of a slice."""
    if tensor.layout != torch.strided or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_contiguous():
        return tensor.clone()
    return clone_preserve_strides(tensor)


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """How often each has been changed in place. Inference mode does not count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def autocast_depth() -> int:
    """How many `autocast` blocks are open, those that switch it off too."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def storage_of(tensor: Tensor) -> int:
    """The same number for all tensors that share their memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def written_arguments(operator: OperatorBase, args: tuple, kwargs: dict[str, object]) -> list[object]:
    if not isinstance(operator, OpOverload) or not operator._schema.is_mutable:
        return []
    declared = operator._schema.arguments
    values = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [values.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


def has_saved_tensor_hooks() -> bool:
    """An activation checkpoint, or offloading, has to see all that is kept for the backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def outside_checkpoints() -> AbstractContextManager[None]:
    """Keeps our own extra passes out of an activation checkpoint around the module."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def dispatching(key: DispatchKey) -> AbstractContextManager:
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def newest_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def in_custom_function() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
