"""Stands between Dynamo and each Python frame that it is about to compile, through Dynamo's private names.

Dynamo calls here only when no cached graph fits. So our settings and records cost a steady step nothing, and what
Dynamo would remember for the whole process (frames to skip, counts of compiles, varying sizes) stays with one group.
"""

import functools
import inspect
import itertools
import logging
import re
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast
from unittest.mock import patch

import torch
from torch import nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import convert_frame, pgo, trace_rules, utils
from torch._dynamo.types import ConvertFrameReturn
from torch.utils._pytree import tree_leaves

from lit_jit.jit import dynamo
from lit_jit.jit.advice import is_about_shapes
from lit_jit.jit.errors import brief

if TYPE_CHECKING:
    from torch._dynamo.types import DynamoFrameType

Entry = Callable[[Callable[..., object], nn.Module, tuple, dict[str, object]], object]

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
_SOFT_FAILURES = ("Unsupported", "UserError", "SkipFrame")
# Code that keeps counters or writes files. Traced as part of a step, it would compile again for every batch.
_STATEFUL = r"torchmetrics|torch/optim|torch/utils/tensorboard|wandb|{lightning}/(loggers|core/optimizer)"
# Traced where a step only reads from it, but never compiled on its own.
_BOOKKEEPING = r"{lightning}(?!/demos)|lightning/fabric|lightning_(fabric|utilities)"
# Ours, but for the files that hold the way into a compiled call.
_OURS = r"lit_jit/jit/(?!frames|group)\w+"
UNTRACED = "a call that stays outside the graph (a metric, an optimizer, a logger or a separate module)"
_serial = itertools.count()


class FrameLeftEager(Exception):
    """A backend raises this to have the whole frame run eagerly. Telling why is up to the backend."""


@dataclass
class Rules:
    """How one group's frames are compiled."""

    limit: int  # compiles of one frame, before further variants run eagerly
    value_limit: int  # the same, for those that a changing Python value causes
    is_step: bool = False
    counters: tuple[str, ...] = ()  # patterns of the integers that change with every batch
    opaque: frozenset[types.CodeType] = frozenset()  # functions to call, and not to trace
    capture_custom_functions: bool = True  # once captured, their backward cannot be differentiated
    cache: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass
class Events:
    """What Dynamo did since they were last collected."""

    seconds: float = 0.0
    breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    limits_hit: list[str] = field(default_factory=list)  # the last recompile's cause, for each


def _enter(forward: Callable[..., object], module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
    return forward(module, *args, **kwargs)


class FrameCompiler:
    """`entry(forward, module, args, kwargs)` runs compiled, and `events` is set once Dynamo has traced something.

    Entering through a function of ours makes Dynamo trace stock `torch.nn` layers, which it skips as outermost frames.
    """

    def __init__(self, backend: Callable[..., object], options: Mapping[str, object], rules: Rules) -> None:
        self.rules = rules
        self.events: Events | None = None
        self._declined: dict[tuple[types.CodeType, bool], ConvertFrameReturn] = {}
        self._compiles: Counter[types.CodeType] = Counter()
        self._value_compiles: Counter[types.CodeType] = Counter()
        self._last_cause: dict[types.CodeType, str] = {}
        self._sizes_seen: defaultdict[pgo.CodeId, pgo.CodeState] = defaultdict(pgo.CodeState)

        known = inspect.signature(torch._dynamo.eval_frame._optimize).parameters
        given = {"isolate_recompiles": True, **options, "nopython": options.get("fullgraph", False)}
        context = torch._dynamo.optimize(backend, **{name: value for name, value in given.items() if name in known})
        if hasattr(context, "callback"):  # it has none where the user has disabled Dynamo
            # Dynamo follows this name to tell backends apart.
            self._torchdynamo_orig_backend = cast("Callable[..., ConvertFrameReturn]", context.callback)
            context.callback = self
        name = f"lit_jit_entry_{next(_serial)}"
        code = _enter.__code__.replace(co_name=name, co_qualname=name)
        self.entry: Entry = context(types.FunctionType(code, globals(), name))

    def collect(self) -> Events:
        events = self.events or Events()
        self.events = None
        return events

    def forgive(self) -> None:
        """The call's inputs were at fault, so the frames that failed on them get another try."""
        self.events = None
        self._declined.clear()

    def __call__(self, frame: "DynamoFrameType", cache_entry: object, frame_state: object) -> ConvertFrameReturn:
        code = frame.f_code
        if self._is_off_limits(code):
            return _run_eagerly(with_callees=True)
        # A frame that cannot be traced for evaluation may well be traced for training.
        key = (code, torch.is_grad_enabled())
        if key in self._declined:
            return self._declined[key]
        if dynamo.obstacle(tree_leaves(dict(frame.f_locals))):
            return _run_eagerly()
        if self._compiles[code] >= self.rules.limit or self._value_compiles[code] >= self.rules.value_limit:
            self._pending().limits_hit.append(self._last_cause.get(code, "unknown cause"))
            return self._declined.setdefault(key, _run_eagerly(with_callees=True))
        with convert_frame.compile_lock, self._settings(), self._watch(code) as attempts:
            result = self._torchdynamo_orig_backend(frame, cache_entry, frame_state)
        if attempts and result.guarded_code is None:
            # The modules that a step calls have graphs of their own to fall back on.
            failed = self.rules.is_step and any(map(_is_failure, attempts))
            return self._declined.setdefault(key, _run_eagerly(with_callees=failed))
        return result

    def _is_off_limits(self, code: types.CodeType) -> bool:
        if not self.rules.is_step:
            return _lies_in(_OURS, code.co_filename)
        return dynamo.in_backward() or _lies_in(f"{_OURS}|{_STATEFUL}|{_BOOKKEEPING}", code.co_filename)

    def _pending(self) -> Events:
        self.events = self.events or Events()
        return self.events

    def _settings(self) -> ExitStack:
        rules = self.rules
        settings = _SETTINGS | (_STEP_SETTINGS if rules.is_step else {})
        stack = ExitStack()
        stack.enter_context(torch._dynamo.config.patch(settings))
        stack.enter_context(rules.cache())
        if not torch.compiler.config.job_id:  # with one, the user keeps these sizes between runs
            stack.enter_context(patch.object(pgo, "_CODE_STATE", self._sizes_seen))
        if rules.is_step:
            sources = ",".join(filter(None, [torch.compiler.config.dynamic_sources, *rules.counters]))
            stack.enter_context(torch.compiler.config.patch(dynamic_sources=sources))  # type: ignore[attr-defined]
        opaque = rules.opaque if rules.capture_custom_functions else rules.opaque | _custom_forwards()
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
            if code in opaque or (self.rules.is_step and _lies_in(_STATEFUL, code.co_filename)):
                return trace_rules.SkipResult(True, UNTRACED)
        return check(function, *args, **kwargs)

    @contextmanager
    def _watch(self, code: types.CodeType) -> Iterator[list[utils.CompilationMetrics]]:
        """Yields a list that afterwards holds Dynamo's attempts at the frame. It makes none at torch's own files."""
        attempts: list[utils.CompilationMetrics] = []
        newest = utils.get_compilation_metrics()[-1:]
        known_breaks = len(utils.graph_break_reasons)
        log = logging.getLogger("torch._dynamo.convert_frame")
        log.addFilter(_not_about_failing)
        try:
            yield attempts
        finally:
            log.removeFilter(_not_about_failing)
            # The metrics are a short ring buffer, so new records are found by identity and not by count.
            for record in reversed(utils.get_compilation_metrics()):
                if newest and record is newest[0]:
                    break
                if record.is_forward and record.co_name == code.co_name:
                    attempts.append(record)
                    self._read(record, code)
            for reason in utils.graph_break_reasons[known_breaks:]:
                stack = [(frame.filename, frame.lineno) for frame in reason.user_stack]
                self._pending().breaks.append(_located(reason.reason, stack))

    def _read(self, record: utils.CompilationMetrics, code: types.CodeType) -> None:
        events = self._pending()
        events.seconds += (record.duration_us or 0) / 1e6
        where = [(record.fail_user_frame_filename, record.fail_user_frame_lineno)]
        if FrameLeftEager.__name__ in (record.fail_reason or ""):
            return
        if record.fail_type:
            found = events.failures if _is_failure(record) else events.breaks
            found.append(_located(record.fail_reason, where))
            return
        if self._compiles[code]:
            cause = re.sub(r"^[\d/_]+: ", "", brief(record.recompile_reason).partition("  #")[0]).strip()
            self._last_cause[code] = cause
            self._value_compiles[code] += not is_about_shapes(cause)
            if record.graph_op_count:
                events.recompiles.append(cause)
        self._compiles[code] += 1


def _custom_forwards(base: type[torch.autograd.Function] = torch.autograd.Function) -> frozenset[types.CodeType]:
    found: set[types.CodeType] = set()
    for kind in base.__subclasses__():
        forward = getattr(kind, "forward", None)
        found |= _custom_forwards(kind)
        if isinstance(forward, types.FunctionType) and not _lies_in("torch/_functorch", forward.__code__.co_filename):
            found.add(forward.__code__)
    return frozenset(found)


def _is_failure(record: utils.CompilationMetrics) -> bool:
    """As opposed to code that Dynamo declines to trace."""
    return record.fail_type is not None and not any(name in record.fail_type for name in _SOFT_FAILURES)


def _run_eagerly(with_callees: bool = False) -> ConvertFrameReturn:
    """For this call alone. Dynamo's own verdict would stick to the code, for every later model too."""
    callees = _FrameAction.SKIP if with_callees else _FrameAction.DEFAULT
    return ConvertFrameReturn(frame_exec_strategy=_FrameExecStrategy(_FrameAction.SKIP, callees), apply_to_code=False)


@functools.cache
def _lies_in(packages: str, filename: str) -> bool:
    pattern = packages.format(lightning="(lightning/pytorch|pytorch_lightning)")
    # Anchored at the folder that holds the package, since a user's own folder may have any of these names.
    roots = (Path(torch.__file__).parents[1], Path(__file__).parents[2], *_package_roots())
    path = Path(filename)
    inside = (path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root))
    return any(re.match(rf"({pattern})[/.]", name) for name in inside)


def _package_roots() -> list[Path]:
    import lightning
    import pytorch_lightning
    import torchmetrics

    return [Path(inspect.getfile(package)).parents[1] for package in (lightning, pytorch_lightning, torchmetrics)]


def _not_about_failing(record: logging.LogRecord) -> bool:
    """Drops the pages that Dynamo logs about failures which the report gives in a line."""
    return record.levelno != logging.WARNING or "WON'T CONVERT" not in record.getMessage()


def _located(reason: object, stack: Sequence[tuple[str | None, int | None]]) -> str:
    """The reason, at the innermost line that is the user's."""
    libraries = f"torch|lit_jit/jit|{_STATEFUL}|{_BOOKKEEPING}"
    places = [f"{file}:{line}" for file, line in stack if file and not _lies_in(libraries, file)]
    text = UNTRACED if UNTRACED in str(reason) else str(reason).strip().partition("\n")[0]
    return f"{text} at {places[-1]}" if places else text
