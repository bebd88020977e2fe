"""Every private name of Dynamo that the callback uses. torch has no public way to ask what was compiled.

tests/jit has a test for each behaviour read here, so a torch release that moves one fails there.
"""

import inspect
import itertools
import logging
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import nn
from torch._dynamo import eval_frame, exc, utils
from torch.utils._pytree import tree_leaves

from lit_jit.jit.errors import brief

TracingError = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
RestartTracing = exc.RestartAnalysis  # raised through a backend to ask for another trace

_SETTINGS = {
    # A frame that cannot be traced runs eagerly, so the user's own exceptions surface as they are.
    "suppress_errors": True,
    # Notice hooks that are added after compiling.
    "skip_nnmodule_hook_guards": False,
    # Equal blocks share a graph, so their attributes need guards under FSDP too.
    "skip_fsdp_guards": False,
    # Without this, transformers' checkpointed blocks give no graph.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    # DDP overlaps its buckets between blocks; splitting a graph again would hide it from the backend.
    "optimize_ddp": False,
}
_SOFT_FAILURES = ("Unsupported", "UserError", "SkipFrame")
_serial = itertools.count()


def _enter(forward: Callable[..., Any], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return forward(module, *args, **kwargs)


def compile_entry(backend: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """A compiled `(forward, module, args, kwargs)` with its own cache, recompile limit and record of shapes.

    Dynamo keys all three on the code object. Entering through a function of ours also makes it trace stock
    `torch.nn` layers, which it skips as outermost frames.
    """
    name = f"lit_jit_entry_{next(_serial)}"
    entry = types.FunctionType(_enter.__code__.replace(co_name=name, co_qualname=name), globals(), name)
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options = {"isolate_recompiles": True} | options
    return torch.compile(entry, backend=backend, **options)


@contextmanager
def varying(size: int, inputs: Any) -> Iterator[None]:
    """Ask for one graph that serves every value of the inputs' dimensions that now have this size."""
    # Tensors that carry attributes may carry the user's own marks.
    tensors = [t for t in tree_leaves(inputs) if type(t) is torch.Tensor and not t.is_nested and not vars(t)]
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, [dim for dim, found in enumerate(tensor.shape) if found == size])
    try:
        yield
    finally:  # a mark would outlast this call, and overrule a later compile's `dynamic=False`
        for tensor in tensors:
            for name in [name for name in vars(tensor) if "dynamo" in name]:
                delattr(tensor, name)


def stands_aside() -> bool:
    """Whether the user asked for eager execution, or is tracing the model with torch.fx."""
    return eval_frame._stance.stance == "force_eager" or torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def compiled_by_user(module: nn.Module) -> bool:
    return (
        isinstance(module, eval_frame.OptimizedModule)
        or getattr(module, "_compiler_ctx", None) is not None  # Lightning's mark on a compiled LightningModule
        or hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def eager_backward_lowering() -> Any:
    """Compile the backward graph with the forward one, so that its failure arrives before anything has run."""
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)


@dataclass(eq=False)
class Events:
    """What Dynamo did during one call."""

    traced: bool = False
    seconds: float = 0.0
    breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def filter(self, record: logging.LogRecord) -> bool:
        """Drops the pages that Dynamo logs about failures which the report gives in a line."""
        text = record.getMessage() if record.levelno == logging.WARNING else ""
        if "hit config" in text:  # the only trace of a recompile limit
            reason = re.search("last reason: (.*)", text)
            self.failures.append(f"too many recompiles ({_cause(reason and reason[1])})")
        return not re.search("WON'T CONVERT|hit config", text)


@contextmanager
def watch(limit: int) -> Iterator[Events]:
    """Apply our settings for one call, and collect its events on the way out."""
    events = Events()
    newest = utils.get_compilation_metrics()[-1:]
    known_breaks = len(utils.graph_break_reasons)
    log = logging.getLogger("torch._dynamo.convert_frame")
    log.addFilter(events)
    try:
        with torch._dynamo.config.patch(_SETTINGS | {"recompile_limit": limit}):
            yield events
    finally:
        log.removeFilter(events)
        # The metrics are a short ring buffer, so new records are found by identity and not by count.
        fresh = itertools.takewhile(lambda r: not newest or r is not newest[0], utils.get_compilation_metrics()[::-1])
        for record in list(fresh)[::-1]:
            _read(record, events)
        for reason in utils.graph_break_reasons[known_breaks:]:
            events.breaks.append(_located(reason.reason, [(f.filename, f.lineno) for f in reason.user_stack]))


def _read(record: Any, events: Events) -> None:
    if not record.is_forward:
        return
    events.traced = True
    events.seconds += (record.duration_us or 0) / 1e6
    failure = record.fail_type or ""
    where = [(record.fail_user_frame_filename, record.fail_user_frame_lineno)]
    if any(name in failure for name in _SOFT_FAILURES):
        events.breaks.append(_located(record.fail_reason, where))
    elif failure:
        events.failures.append(_located(record.fail_reason, where))
    elif record.cache_size and record.graph_op_count:
        events.recompiles.append(_cause(record.recompile_reason))


def _cause(guard: str | None) -> str:
    return re.sub(r"^[\d/_]+: ", "", brief(guard).partition("  #")[0])


def _located(reason: str, stack: list[tuple[str | None, int | None]]) -> str:
    """The reason, at the innermost line that is not torch's or ours."""
    libraries = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent))
    places = [f"{file}:{line}" for file, line in stack if file and not file.startswith(libraries)]
    text = str(reason).strip().partition("\n")[0]
    return f"{text} at {places[-1]}" if places else text
