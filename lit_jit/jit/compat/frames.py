"""Stands between Dynamo and each Python frame that it is about to compile, through Dynamo's private names.

Dynamo calls here only when no cached graph fits. So our settings and records cost a steady step nothing, and what
Dynamo would remember for the whole process (frames to skip, counts of compiles, varying sizes) stays with one group.
"""

import functools
import inspect
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast
from unittest.mock import patch

import torch
from torch import nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import convert_frame, pgo, trace_rules
from torch._dynamo.types import ConvertFrameReturn

from lit_jit.jit.compat import internals, places
from lit_jit.jit.compat.entry import Forward, enter
from lit_jit.jit.compat.history import UNTRACED, History
from lit_jit.jit.compat.internals import tree_leaves, without_modes

if TYPE_CHECKING:
    from torch._dynamo.types import DynamoFrameType

Entry = Callable[[Forward, nn.Module, tuple, dict[str, object]], object]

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
    # Two calls around every graph, only to label its preamble in a profile.
    "record_runtime_overhead": False,
    # Dynamo counts compiles over all models that share a line of code. `Rules.limit` counts for one group.
    "recompile_limit": 2**31,
    "accumulated_recompile_limit": 2**31,
}
_STEP_SETTINGS = {
    # A counter on the LightningModule becomes an input at its second value.
    "allow_unspec_int_on_nn_module": True,
    # Traced, numpy.random would draw from torch's generator.
    "trace_numpy": False,
}
# An older torch finds no cached graph while coverage is being measured, and would compile each block again.
_MODES_FAIL_GUARDS = torch.__version__ < "2.13"
_serial = itertools.count()
# For this call alone. Dynamo's own verdict would stick to the code, for every later model too.
_EAGER, _EAGER_WITH_CALLEES = (
    ConvertFrameReturn(frame_exec_strategy=_FrameExecStrategy(_FrameAction.SKIP, callees), apply_to_code=False)
    for callees in (_FrameAction.DEFAULT, _FrameAction.SKIP)
)


@dataclass
class Rules:
    """How one group's frames are compiled."""

    limit: int  # compiles of one frame, before further variants run eagerly
    value_limit: int  # the same, for those that a changing Python value causes
    is_step: bool = False
    counters: tuple[str, ...] = ()  # patterns of the integers that change with every batch
    opaque: frozenset[types.CodeType] = frozenset()  # functions to call, and not to trace
    untraceable: Mapping[types.CodeType, str] = field(default_factory=dict)  # functions to run eagerly, and why
    capture_custom_functions: bool = True  # once captured, their backward cannot be differentiated
    cache: Callable[[], AbstractContextManager[None]] = nullcontext


class FrameCompiler:
    """`entry(forward, module, args, kwargs)` runs compiled, and `history` tells what Dynamo did for it."""

    def __init__(self, backend: Callable[..., object], options: Mapping[str, object], rules: Rules) -> None:
        self.rules = rules
        self.history = History()
        self._declined: dict[tuple[types.CodeType, bool], ConvertFrameReturn] = {}
        self._compiled: defaultdict[types.CodeType, list[ConvertFrameReturn]] = defaultdict(list)
        self._sizes_seen: defaultdict[pgo.CodeId, pgo.CodeState] = defaultdict(pgo.CodeState)

        known = inspect.signature(torch._dynamo.eval_frame._optimize).parameters  # noqa: SLF001
        given = {"isolate_recompiles": True, **options, "nopython": options.get("fullgraph", False)}
        context = torch._dynamo.optimize(backend, **{name: value for name, value in given.items() if name in known})  # noqa: SLF001
        if hasattr(context, "callback"):  # it has none where the user has disabled Dynamo
            # Dynamo follows this name to tell backends apart.
            self._torchdynamo_orig_backend = cast("Callable[..., ConvertFrameReturn]", context.callback)
            context.callback = self
        name = f"lit_jit_entry_{next(_serial)}"
        code = enter.__code__.replace(co_name=name, co_qualname=name)
        self.entry: Entry = context(types.FunctionType(code, enter.__globals__, name))

    def forgive(self) -> None:
        """The call's inputs were at fault, so the frames that failed on them get another try."""
        self.history.collect()
        self._declined.clear()

    def __call__(self, frame: "DynamoFrameType", cache_entry: object, frame_state: object) -> ConvertFrameReturn:
        code = frame.f_code
        if self._is_off_limits(code):
            return _EAGER_WITH_CALLEES
        # A frame that cannot be traced for evaluation may well be traced for training.
        key = (code, torch.is_grad_enabled())
        if key in self._declined:
            return self._declined[key]
        if internals.obstacle(tree_leaves(dict(frame.f_locals))):
            return _EAGER
        if known := self._known_graph(frame):
            return known
        history = self.history
        if code in self.rules.untraceable:
            history.add_break(f"{code.co_name} runs eagerly, since {self.rules.untraceable[code]}", code)
            return self._declined.setdefault(key, _EAGER_WITH_CALLEES)
        if history.compiles[code] >= self.rules.limit or history.value_compiles[code] >= self.rules.value_limit:
            history.add_limit(code)
            return self._declined.setdefault(key, _EAGER_WITH_CALLEES)
        with convert_frame.compile_lock, self._settings(), history.watch(code) as attempt:
            result = self._torchdynamo_orig_backend(frame, cache_entry, frame_state)
        if attempt.was_made and result.guarded_code is None:
            # The modules that a step calls have graphs of their own to fall back on.
            is_whole = self.rules.is_step and attempt.failed
            return self._declined.setdefault(key, _EAGER_WITH_CALLEES if is_whole else _EAGER)
        if _MODES_FAIL_GUARDS and result.guarded_code:
            self._compiled[code].append(result)
        return result

    def _known_graph(self, frame: "DynamoFrameType") -> ConvertFrameReturn | None:
        """Checks the guards without our dispatch mode, which makes them fail before torch 2.13.

        Remove this with torch 2.12. Upstream tracks that kind of failure in
        https://github.com/pytorch/pytorch/issues/144787.
        """
        if not _MODES_FAIL_GUARDS or not torch._C._len_torch_dispatch_stack():  # noqa: SLF001
            return None
        values = dict(frame.f_locals)
        with without_modes():
            for known in self._compiled[frame.f_code]:
                if known.guarded_code.guard_manager.check(values):  # type: ignore[union-attr]
                    return known
        return None

    def _is_off_limits(self, code: types.CodeType) -> bool:
        if places.is_ours(code.co_filename):
            return True
        return self.rules.is_step and (
            internals.in_backward() or places.lies_in(code.co_filename, *places.AROUND_A_STEP)
        )

    def _settings(self) -> ExitStack:
        rules = self.rules
        settings = _SETTINGS | (_STEP_SETTINGS if rules.is_step else {})
        config = torch._dynamo.config  # noqa: SLF001
        stack = ExitStack()
        # Where an older torch lacks one, what it guards against shows in the report as a break or a fallback.
        stack.enter_context(config.patch({name: value for name, value in settings.items() if hasattr(config, name)}))
        stack.enter_context(rules.cache())
        if not torch.compiler.config.job_id:  # with one, the user keeps these sizes between runs
            stack.enter_context(patch.object(pgo, "_CODE_STATE", self._sizes_seen))
        if rules.is_step:
            sources = ",".join(filter(None, [torch.compiler.config.dynamic_sources, *rules.counters]))
            stack.enter_context(torch.compiler.config.patch(dynamic_sources=sources))  # type: ignore[attr-defined]
        opaque = rules.opaque.union(rules.untraceable, () if rules.capture_custom_functions else _custom_forwards())
        if rules.is_step or opaque:
            check = functools.partial(self._check_inlining, trace_rules.check_verbose, opaque)
            stack.enter_context(patch.object(trace_rules, "check_verbose", check))
        return stack

    def _check_inlining(
        self,
        check: Callable[..., trace_rules.SkipResult],
        opaque: frozenset[types.CodeType],
        function: object,
        *args: object,
        **kwargs: object,
    ) -> trace_rules.SkipResult:
        if hasattr(function, "get_code"):
            code = function.get_code()
            if code in opaque or (self.rules.is_step and places.lies_in(code.co_filename, places.STATEFUL)):
                return trace_rules.SkipResult(True, UNTRACED)
        return check(function, *args, **kwargs)


def _custom_forwards(base: type[torch.autograd.Function] = torch.autograd.Function) -> frozenset[types.CodeType]:
    found: set[types.CodeType] = set()
    for kind in base.__subclasses__():
        forward = getattr(kind, "forward", None)
        found |= _custom_forwards(kind)
        if isinstance(forward, types.FunctionType) and not places.lies_in(
            forward.__code__.co_filename, "torch/_functorch"
        ):
            found.add(forward.__code__)
    return frozenset(found)
