"""One compile, shared by equal modules, and the record of what it did."""

import inspect
import re
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import nn
from torch.fx import GraphModule

from lit_jit.jit import advice, dynamo
from lit_jit.jit.backends import make_backend
from lit_jit.jit.cache import CodeCache
from lit_jit.jit.config import JitConfig
from lit_jit.jit.encoder_layer import mend_encoder_layers
from lit_jit.jit.errors import CompileError, brief
from lit_jit.jit.frames import FrameCompiler, Rules
from lit_jit.jit.graph import CompiledGraph, with_copied_outputs
from lit_jit.jit.report import ModuleReport
from lit_jit.jit.tracker import Tracker

Forward = Callable[..., object]

# Compiles of one frame before further variants run eagerly.
_LIMIT = 64
# A short last batch in train and in eval mode, with and without input gradients, stays below this.
_STORM = 8


def own_forward(module: nn.Module) -> Forward:
    """The module's forward as a function of the module, so that equal modules pass Dynamo the same one."""
    return _instance_forward if "forward" in vars(module) else type(module).forward


def _instance_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return module.forward(*args, **kwargs)


def call_function(module: nn.Module, function: Forward, /, *args: object, **kwargs: object) -> object:
    """A forward for code that is no method of the module."""
    return function(*args, **kwargs)


class Group:
    """Runs the forward of any of its modules through one compiled function.

    A `widened` group is one that "@auto" added. Whatever goes wrong in it is a note, and it withdraws.
    """

    def __init__(self, config: JitConfig, kind: str, name: str, tracker: Tracker, widened: bool = False) -> None:
        self.config = config
        self.tracker = tracker
        self.widened = widened
        self.eager = False
        self.graph_runs = 0
        self.varying_length: int | None = None  # of the current batch, if later ones are likely to differ
        self._stem = f"{name}.rank{tracker.rank}" if tracker.rank else name
        self._backend = make_backend(config, self)
        self.report = ModuleReport(kind, self._backend.name)
        self._cache = CodeCache.open(config.cache_dir) if config.cache_dir else None
        self.failures: list[str] = []
        self._graphs: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()

        options = dict(self._backend.dynamo_options)
        if widened:
            options.pop("fullgraph", None)
        limit = options.pop("recompile_limit", None) or _LIMIT
        self.rules = Rules(limit, limit, cache=self.caching)
        self.rules.capture_custom_functions = not widened and not tracker.code.may_differentiate_twice
        if widened:
            self.rules.untraceable = tracker.code.untraceable

        def backend(graph: GraphModule, inputs: list[object]) -> Forward:
            return self._compile(graph, inputs)

        self._frames = FrameCompiler(backend, options, self.rules)

    def run(self, forward: Forward, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        if self.eager:
            self.report.eager_calls += 1
            return forward(module, *args, **kwargs)
        runs = self.graph_runs
        try:
            if self.varying_length and self._backend.generalises:
                with dynamo.varying(self.varying_length, (args, kwargs)):
                    output = self._frames.entry(forward, module, args, kwargs)
            else:
                output = self._frames.entry(forward, module, args, kwargs)
        except dynamo.TracingError as error:
            # As with fullgraph=True. Starting again is only safe while nothing has run.
            if runs != self.graph_runs:
                raise
            failure = self.failures[0] if self.failures else brief(error)
        except Exception:
            # The user's own error. The frames that were being traced deserve another try on good inputs.
            self._frames.forgive()
            self.failures.clear()
            raise
        else:
            if runs == self.graph_runs or self._frames.history.events or self.failures:
                self._record(forward, module, ran_compiled=runs != self.graph_runs)
            return output
        self._frames.forgive()
        self.failures.clear()
        output = forward(module, *args, **kwargs)
        self.report.eager_calls += 1
        self.give_up(failure)
        return output

    def count_call(self, name: str) -> None:
        self.report.calls[name] = self.report.calls.get(name, 0) + 1

    def count_odd_call(self, name: str, obstacle: str) -> None:
        """For a call that cannot be compiled. The next one can."""
        if self.tracker.waiting is None:  # outside the Trainer's batches, as in the model summary
            return
        self.tracker.odd_calls += 1
        self.note(f"some calls ran eagerly: those {obstacle}")
        if name in self.report.calls:  # such a call alone earns a module no line in the report
            self.count_call(name)
            self.report.eager_calls += 1

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on, or stop, as `on_error` says."""
        self._fall_back(reason)
        self.eager = True

    def discard_code(self) -> None:
        """Dynamo would keep it to the end of the process, and with it any memory that it has reserved."""
        for graph in self._graphs:
            graph.discard_code()

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    # What backends and graphs call.

    def failed(self, error: BaseException) -> None:
        self.failures.append(f"{self._backend.name} failed: {brief(error)}")

    def dump_path(self, suffix: str) -> Path | None:
        if self.config.dump_dir is None:
            return None
        Path(self.config.dump_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.config.dump_dir, f"{self._stem}.graph{self.report.graphs}.{suffix}")

    def caching(self) -> AbstractContextManager[None]:
        return self._cache.active() if self._cache else nullcontext()

    def accepts(self, graph: CompiledGraph, inputs: Sequence[object]) -> bool:
        if self.tracker.check is None:
            return True
        start = time.perf_counter() - self.report.compile_seconds  # a backend may add its own share meanwhile
        fault = self.tracker.check(graph.source, graph.compiled, inputs)
        self.report.compile_seconds = time.perf_counter() - start
        if fault:
            self.give_up(fault)
        return not fault

    def ran_eagerly(self, reason: str, advice: str) -> None:
        self.tracker.odd_calls += 1
        if self.widened:
            self.note(f"some calls ran eagerly, since {reason}")
        else:
            self._note_fallback(reason)
        self.tracker.warn(reason, f"{self.report.label} runs eagerly where {reason}. {advice}")

    def _compile(self, graph: GraphModule, inputs: list[object]) -> Forward:
        """Failures are caught here because running the module again would repeat its side effects."""
        if path := self.dump_path("fx.py"):
            path.write_text(graph.print_readable(print_output=False), encoding="utf-8")
        try:
            mend_encoder_layers(graph)
            if self.tracker.rewrite:
                self.tracker.rewrite(graph)
            with dynamo.eager_backward_lowering():
                function = self._backend.compile(graph, inputs)
        except dynamo.RestartTracing:
            raise
        except Exception as error:
            self.failed(error)
            return self._without_graph(graph)
        self.report.graphs += 1
        compiled = CompiledGraph(
            graph, with_copied_outputs(function) if self.tracker.copies_outputs else function, self
        )
        self._graphs.add(compiled)
        return compiled.run

    def _without_graph(self, graph: GraphModule) -> Forward:
        return graph.forward

    def _record(self, forward: Forward, module: nn.Module, ran_compiled: bool) -> None:
        report = self.report
        events = self._frames.history.collect()
        self.tracker.include(report)
        report.eager_calls += not ran_compiled
        report.compile_seconds += events.seconds
        report.graph_breaks += [text for text in dict.fromkeys(events.breaks) if text not in report.graph_breaks]
        report.recompiles += [_name_inputs(text, forward) for text in events.recompiles]
        if events.seconds and self._cache:
            self._cache.publish()
        if events.recompiles and len(report.recompiles) >= _STORM * (1 + len(report.graph_breaks)):
            self._warn_of_storm()

        failures = self.failures + events.failures
        self.failures = []
        for cause in events.limits_hit:
            failures.append(f"too many recompiles ({_name_inputs(cause, forward)}). {advice.about_recompile(cause)}")
        for failure in failures:
            self._fall_back(failure.removesuffix("."))
        if not ran_compiled and not self.graph_runs and not report.fallbacks and not self.eager:
            self._had_no_graph()

    def _warn_of_storm(self) -> None:
        cause = self.report.recompiles[-1]
        if self.widened and not advice.is_about_shapes(cause):
            self._withdraw(f"it keeps recompiling ({cause})")
            return
        self.tracker.warn(
            "storm",
            f"{self.report.label} has recompiled {len(self.report.recompiles)} times, last because {cause}. "
            f"{advice.about_recompile(cause)} After {self.rules.limit} variants, new ones run eagerly.",
        )

    def _had_no_graph(self) -> None:
        """Not an error, so it never stops the run: the compiler declined, or there is nothing to compile."""
        report = self.report
        reason = report.graph_breaks[-1] if report.graph_breaks else "Dynamo found no tensor operation to capture"
        if self.widened:
            self._withdraw(f"no graph: {reason}")
            return
        report.fallbacks.append(f"no graph: {reason}")
        self.tracker.warn(reason, f"{report.label} has no graph and runs eagerly: {reason}.")

    def _fall_back(self, reason: str) -> None:
        if self._note_fallback(reason):
            cause = "storm" if reason.startswith("too many") else reason[:40]
            self.tracker.warn(cause, f"{self.report.label} runs eagerly: {reason}. on_error='raise' stops instead.")

    def _note_fallback(self, reason: str) -> bool:
        """Whether it calls for a warning."""
        if reason not in self.tracker.faults:
            self.tracker.faults.append(reason)
        if self.widened:
            self._withdraw(reason)
            return False
        if reason not in self.report.fallbacks:
            self.report.fallbacks.append(reason)
        if self.config.on_error == "raise" and not self.tracker.on_trial:
            raise CompileError(
                f"Compiling {self.report.label} failed: {reason}. "
                "Select other modules or another backend, or set on_error='eager' to run this part uncompiled."
            )
        return True

    def _withdraw(self, reason: str) -> None:
        if not self.eager:
            self.eager = True
            self.note(f"'@auto' no longer compiles this: {reason}")


def _name_inputs(reason: str, forward: Forward) -> str:
    """Dynamo says `args[0]`; the user knows it by its name in `forward`."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def name_of(match: re.Match[str]) -> str:
        index = int(match[1])
        return names[index] if index < len(names) else match[0]

    reason = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", reason)
    return re.sub(r"\bargs\[(\d+)\]", name_of, reason)
