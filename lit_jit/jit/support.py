"""Whether the installed torch and Lightning have the private names that the callback relies on.

lit_jit sets no upper bound on either, so a later release may move one. The callback then runs eagerly.
"""

from functools import cache
from importlib import import_module
from pkgutil import resolve_name

import lightning
import torch

from lit_jit.jit.errors import brief

# Between them, these import every private name that is imported. Backends other than torch's check their own.
_MODULES = ("lit_jit.jit.engines", "lit_jit.jit.backends.inductor")

# Those that are looked up while training. tests/test_versions.py compares this with the source.
NAMES = """
    torch._C.DispatchKey
    torch._C._SetExcludeDispatchKeyGuard
    torch._C._are_functorch_transforms_active
    torch._C._autograd._get_current_graph_task_keep_graph
    torch._C._autograd._top_saved_tensors_default_hooks
    torch._C._current_graph_task_id
    torch._C._is_fwd_grad_enabled
    torch._C._is_tracing
    torch._C._len_torch_dispatch_stack
    torch._C._set_grad_enabled
    torch._TorchCompileInductorWrapper
    torch._TorchCompileWrapper
    torch._dynamo.config.skip_nnmodule_hook_guards
    torch._dynamo.config.suppress_errors
    torch._dynamo.convert_frame.compile_lock
    torch._dynamo.eval_frame.OptimizedModule
    torch._dynamo.eval_frame._optimize
    torch._dynamo.eval_frame._stance.stance
    torch._dynamo.maybe_mark_dynamic
    torch._dynamo.optimize
    torch._dynamo.pgo.CodeState
    torch._dynamo.pgo._CODE_STATE
    torch._dynamo.trace_rules.SkipResult
    torch._dynamo.trace_rules.check_verbose
    torch._dynamo.utils.get_compilation_metrics
    torch._dynamo.utils.graph_break_reasons
    torch._functorch.config.patch
    torch._inductor.config.joint_custom_post_pass
    torch._transformer_encoder_layer_fwd
    torch.autograd._get_sequence_nr
    torch.autograd.forward_ad._current_level
    torch.fx._symbolic_trace.is_fx_symbolic_tracing
    torch.nn.Module._call_impl
    torch.nn.Module._compiled_call_impl
    torch.nn.Module._wrapped_call_impl
    torch.nn.modules.module._has_any_global_hook
    torch.ops.aten._safe_softmax
"""
if torch.__version__ >= "2.10":
    NAMES += "torch._functorch.config.force_non_lazy_backward_lowering"


@cache
def what_is_missing() -> str | None:
    """In words. None if nothing is."""
    try:
        for module in _MODULES:
            import_module(module)
        for name in NAMES.split():
            resolve_name(name)
    except (ImportError, AttributeError) as error:
        return (
            f"torch {torch.__version__} with Lightning {lightning.__version__} lacks a private name that lit_jit uses "
            f"({brief(error)})"
        )
    return None
