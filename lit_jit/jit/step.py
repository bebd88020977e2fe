"""Compiles `training_step` and its like, which Lightning calls as methods and not as modules."""

import inspect
import re
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.fx import GraphModule

from lit_jit.jit import dynamo
from lit_jit.jit.config import JitConfig
from lit_jit.jit.defer import Bookkeeping
from lit_jit.jit.graph import CompiledGraph, returns_an_intermediate
from lit_jit.jit.group import Forward, Group, call_function
from lit_jit.jit.history import FrameLeftEager
from lit_jit.jit.step_code import read_step
from lit_jit.jit.tracker import Tracker
from lit_jit.jit.verify import verify_graph
from lit_jit.swap import replaced

STEPS = ("training_step", "validation_step", "test_step", "predict_step")

# Recompiles that Python values may cause in one frame. A few branches on `batch_idx` stay below this.
_VALUE_LIMIT = 5
_VALUE_LIMIT_WIDENED = 3  # nobody asked for this compile, so it gives way sooner
# Where Lightning keeps `global_step` and `current_epoch`, as Dynamo names the way there.
_PROGRESS = r".*_trainer\b.*_progress\b.*"


class StepGroup(Group):
    """Whatever part of the step cannot be traced runs eagerly, and the modules that it calls run their own graphs."""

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
        hooked = self.widened and (dynamo.has_global_hooks() or any(map(dynamo.has_hooks, self.inside)))
        if self.eager or hooked or dynamo.stands_aside() or dynamo.obstacle():
            return step(*args, **kwargs)
        self.count_call(self.name)
        with self._bookkeeping.deferred(module):
            if isinstance(step, types.MethodType) and step.__self__ is module:
                return self.run(step.__func__, module, args, kwargs)
            return self.run(call_function, module, (step, *args), kwargs)

    def accepts(self, graph: CompiledGraph, inputs: Sequence[object]) -> bool:
        return super().accepts(graph, inputs) and (not self.config.verify or verify_graph(self, graph, inputs))

    def ran_eagerly(self, reason: str, advice: str) -> None:
        if not self.widened:
            super().ran_eagerly(reason, advice)
            return
        # Its modules by themselves may not have this trouble. A checkpoint's repeat must still find the graph.
        self.tracker.odd_calls += 1
        self.tracker.after_batch(lambda: self.give_up(reason))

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
