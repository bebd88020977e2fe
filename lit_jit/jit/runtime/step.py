"""Compiles `training_step` and its like, which Lightning calls as methods and not as modules.

A step's bookkeeping stays out of its graph: `self.log`, and lists that collect its outputs.
"""

import inspect
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.fx import GraphModule

from lit_jit.jit.checks.verify import verify_graph
from lit_jit.jit.compat import internals
from lit_jit.jit.compat.entry import Forward, call_function
from lit_jit.jit.compat.history import UNTRACED, FrameLeftEager
from lit_jit.jit.config import JitConfig
from lit_jit.jit.measure.user_code import StepCode, read_step
from lit_jit.jit.runtime.graph import CompiledGraph, returns_an_intermediate
from lit_jit.jit.runtime.group import Group
from lit_jit.jit.runtime.policy import Trouble
from lit_jit.jit.runtime.tracker import Tracker
from lit_jit.swap import replaced

STEPS = ("training_step", "validation_step", "test_step", "predict_step")

# Recompiles that Python values may cause in one frame. A few branches on `batch_idx` stay below this.
_VALUE_LIMIT = 5
_VALUE_LIMIT_WIDENED = 3  # nobody asked for this compile, so it gives way sooner
# Where Lightning keeps `global_step` and `current_epoch`, as Dynamo names the way there.
_PROGRESS = r".*_trainer\b.*_progress\b.*"
_PLAIN = (Tensor, int, float)  # torch 2.9 cannot trace a union of them
_READ_WHAT_WAS_LOGGED = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


class StepGroup(Group):
    """The group of one step method.

    Whatever part of the step cannot be traced runs eagerly, and the modules that it calls run their own graphs.
    """

    _REPLAY = Trouble.STEP_REPLAY

    def __init__(self, config: JitConfig, module: LightningModule, name: str, tracker: Tracker, widened: bool) -> None:
        super().__init__(config, type(module).__name__, name, tracker, widened)
        self.name = name
        # Selected modules that the step traces as part of itself. Dynamo keeps this group, but must not keep them.
        self.inside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._bookkeeping = Bookkeeping(read_step(module, name))
        self.rules.is_step = True
        self.rules.untraceable = tracker.code.untraceable
        self.rules.value_limit = _VALUE_LIMIT_WIDENED if widened else _VALUE_LIMIT
        if self._backend.takes_counters:
            self.rules.counters = (_PROGRESS, *_batch_index_names(getattr(module, name)))

    def keep_apart(self, modules: Sequence[nn.Module]) -> None:
        """Have the step call these, so that they run their own graphs."""
        forwards = (getattr(type(module).forward, "__code__", None) for module in modules)
        self.rules.opaque = frozenset(code for code in forwards if code is not None)

    def run_step(self, step: Callable[..., object], module: LightningModule, args: tuple, kwargs: dict) -> object:
        # The hooks of a selected module run eagerly, and may hold on to its activations.
        hooked = self.widened and (internals.has_global_hooks() or any(map(internals.has_hooks, self.inside)))
        if self.eager or hooked or internals.stands_aside() or internals.obstacle():
            return step(*args, **kwargs)
        self.counts.add_call(self.name)
        self.checker.begin(self.name)
        try:
            with self._bookkeeping.deferred(module):
                if isinstance(step, types.MethodType) and step.__self__ is module:
                    return self.run(step.__func__, module, args, kwargs)
                return self.run(call_function, module, (step, *args), kwargs)
        finally:
            self.checker.end()

    def accepts(self, graph: CompiledGraph, inputs: Sequence[object]) -> bool:
        return not self.config.verify or verify_graph(self, graph, inputs)

    def _compile(self, graph: GraphModule, inputs: list[object]) -> Forward:
        if self.tracker.code.takes_gradients and returns_an_intermediate(graph):
            self.note("a part of it runs eagerly, because the step may take a gradient by an activation inside it")
            raise FrameLeftEager
        return super()._compile(graph, inputs)

    def _without_graph(self, graph: GraphModule) -> Forward:
        raise FrameLeftEager

    def _had_no_graph(self) -> None:
        # A step may have nothing to do, or nothing but calls of modules with their own graphs.
        if self.report.graph_breaks and not self.rules.opaque:
            super()._had_no_graph()


def _batch_index_names(step: Callable[..., object]) -> list[str]:
    """Dynamo's names for the step's second argument: in our entry, and in the step's own frames."""
    names = list(inspect.signature(step).parameters)
    if len(names) < 2:
        return []
    return [re.escape(name) + "$" for name in ("L['args'][1]", f"L['{names[1]}']")]


def intercept(trainer: Trainer, name: str, group: StepGroup | None, tracker: Tracker) -> ExitStack:
    """Until the result is closed, the step runs through `group` and under the tracker's meter, if they exist.

    The module is changed only while its step runs, so that other callbacks copy and save it as it is.
    """
    module = trainer.lightning_module
    run_in_strategy = getattr(trainer.strategy, name)
    step = getattr(module, name)

    def run(*args: object, **kwargs: object) -> object:
        with ExitStack() as stack:
            stack.enter_context(replaced(module, name, step))
            if tracker.meter is not None:
                stack.enter_context(tracker.meter.watching())
            return group.run_step(step, module, args, kwargs) if group else step(*args, **kwargs)

    def around(*args: object, **kwargs: object) -> object:
        with replaced(module, name, run):
            return run_in_strategy(*args, **kwargs)

    stack = ExitStack()
    stack.enter_context(replaced(trainer.strategy, name, around))
    return stack


class _Entry:
    """Entries form a chain. Appending to a list would make Dynamo compile for the values that it holds already."""

    def __init__(self, previous: "_Entry | None", name: str, value: Tensor | float, options: dict) -> None:
        self.previous = previous
        self.name = name
        self.value = value
        self.options = options


class _Log:
    """Stands in for `self.log`. Traced, it only notes its arguments, so the graph goes on, even in a loop."""

    def __init__(self) -> None:
        self.last: _Entry | None = None
        self.alone = True
        self.module: LightningModule | None = None

    def log(self, name: str, value: Tensor | float, *args: object, **kwargs: object) -> None:
        # A metric is read when it is logged, and ranks must meet in a collective at the same point.
        can_wait = isinstance(value, _PLAIN) and (self.alone or not kwargs.get("sync_dist"))
        if torch.compiler.is_dynamo_compiling() and can_wait and not args:
            copy = value.detach().clone() if isinstance(value, Tensor) else value
            self.last = _Entry(self.last, name, copy, kwargs)
        else:
            self._log_now((name, value, *args), kwargs)

    @torch.compiler.disable(reason=UNTRACED)
    def _log_now(self, args: tuple, kwargs: dict) -> None:
        self.flush()
        self._pass_on(args, kwargs)

    def flush(self) -> None:
        entries = []
        while self.last is not None:
            entries.append(self.last)
            self.last = self.last.previous
        for entry in reversed(entries):
            self._pass_on((entry.name, entry.value), entry.options)

    def _pass_on(self, args: tuple, kwargs: dict) -> None:
        assert self.module is not None
        type(self.module).log(self.module, *args, **kwargs)


class Bookkeeping:
    def __init__(self, code: StepCode) -> None:
        self._code = code
        self._appended_to = [name for name in code.names if code.only_appends_to(name)]
        self._log = _Log()
        self._stand_in = self._log.log  # one object, since Dynamo checks its identity

    @contextmanager
    def deferred(self, module: LightningModule) -> Iterator[None]:
        # Under manual optimization other hooks run inside the step. They log too, and may read these lists.
        if module.trainer.training and not module.automatic_optimization:
            yield
            return
        with ExitStack() as stack:
            if self._can_defer_logging(module):
                self._log.module = module
                self._log.alone = module.trainer.world_size == 1
                stack.callback(self._finish_logging)
                stack.enter_context(replaced(module, "log", self._stand_in))
            for name in self._appended_to:
                if type(vars(module).get(name)) is list and _has_one_owner(vars(module), name):
                    # Dynamo compiles for a list's length, so the step gets an empty one.
                    added: list[object] = []
                    stack.callback(vars(module)[name].extend, added)
                    stack.enter_context(replaced(module, name, added))
            yield

    def _can_defer_logging(self, module: LightningModule) -> bool:
        is_lightnings = "log" not in vars(module) and type(module).log.__module__.endswith(".core.module")
        return is_lightnings and self._code.names.isdisjoint(_READ_WHAT_WAS_LOGGED)

    def _finish_logging(self) -> None:
        try:
            self._log.flush()
        finally:
            self._log.module = None


def _has_one_owner(attributes: dict[str, object], name: str) -> bool:
    """If not, the step might read the list by another name."""
    unshared: dict[str, object] = {name: []}
    return sys.getrefcount(attributes[name]) == sys.getrefcount(unshared[name])
