"""One compile, shared by equal modules, and the record of what it did."""

import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_jit.jit import dynamo
from lit_jit.jit.backends import make_backend
from lit_jit.jit.cache import CodeCache
from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import CompileError, brief
from lit_jit.jit.report import ModuleReport

# Compiles of one frame before further variants run eagerly.
_LIMIT = 64
# A short last batch in train and in eval mode, with and without input gradients, stays below this.
_STORM = 8


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's forward as a function of the module, so that equal modules pass Dynamo the same one."""
    return _instance_forward if "forward" in vars(module) else type(module).forward


def _instance_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


class Group:
    """Runs the forward of any of its modules through one compiled function."""

    def __init__(self, config: JitConfig, kind: str, name: str, warned: set[str], rank: int = 0) -> None:
        self.config = config
        self.eager = False
        self.varying_length: int | None = None  # of the current batch, if later ones are likely to differ
        self._warned = warned  # shared by a callback's groups: one cause, one warning
        self._stem = f"{name}.rank{rank}" if rank else name
        self._backend = make_backend(config, self)
        self.report = ModuleReport(kind, self._backend.name)
        self._cache = CodeCache.open(config.cache_dir) if config.cache_dir else None
        self._graph_runs = 0
        self._failures: list[str] = []
        self._entry = self._new_entry()

    def run(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        forward = own_forward(module)
        if self.eager:
            self.report.eager_calls += 1
            return forward(module, *args, **kwargs)
        length = self.varying_length if self._backend.generalises else None
        runs = self._graph_runs
        try:
            with (
                self._cache.active() if self._cache else nullcontext(),
                dynamo.varying(length, (args, kwargs)) if length else nullcontext(),
                dynamo.watch(_LIMIT) as events,
            ):
                output = self._entry(forward, module, args, kwargs)
        except dynamo.TracingError as error:
            # As with fullgraph=True. Starting again is only safe while nothing has run.
            if runs != self._graph_runs:
                raise
            failure = brief(error)
        except Exception:
            # The user's own error. Dynamo has given up on the frame it was tracing, which good inputs do not deserve.
            if events.traced:
                self._entry = self._new_entry()
            self._failures.clear()
            raise
        else:
            self._record(events, module, ran_compiled=runs != self._graph_runs)
            return output
        output = forward(module, *args, **kwargs)
        self.report.eager_calls += 1
        self.give_up(failure)
        return output

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on, or stop, as `on_error` says."""
        self._fall_back(reason)
        self.eager = True

    # What backends call.

    def failed(self, error: BaseException) -> None:
        self._failures.append(f"{self._backend.name} failed: {brief(error)}")

    def dump_path(self, suffix: str) -> Path | None:
        if self.config.dump_dir is None:
            return None
        Path(self.config.dump_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.config.dump_dir, f"{self._stem}.graph{self.report.graphs}.{suffix}")

    def _new_entry(self) -> Callable[..., Any]:
        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            return self._compile(graph, inputs)

        return dynamo.compile_entry(backend, self._backend.dynamo_options)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Failures are caught here because running the module again would repeat its side effects."""
        if path := self.dump_path("fx.py"):
            path.write_text(graph.print_readable(print_output=False), encoding="utf-8")
        try:
            with dynamo.eager_backward_lowering():
                compiled = self._backend.compile(graph, inputs)
        except dynamo.RestartTracing:
            raise
        except Exception as error:
            self.failed(error)
            return graph.forward
        self.report.graphs += 1

        def counted(*args: Any) -> Any:
            self._graph_runs += 1
            return compiled(*args)

        return counted

    def _record(self, events: dynamo.Events, module: nn.Module, ran_compiled: bool) -> None:
        report = self.report
        report.compile_seconds += events.seconds
        report.graph_breaks += [text for text in dict.fromkeys(events.breaks) if text not in report.graph_breaks]
        report.recompiles += [_name_inputs(text, module) for text in events.recompiles]
        if events.traced and self._cache:
            self._cache.publish()
        if events.recompiles and len(report.recompiles) >= _STORM * (1 + len(report.graph_breaks)):
            self._warn(
                "storm",
                f"{report.label} has recompiled {len(report.recompiles)} times, last because {report.recompiles[-1]}. "
                "Keep that input to a few values: pad it to a fixed size or a few buckets, or pass a number as a "
                f"tensor. After {_LIMIT} variants, new ones run eagerly.",
            )
        failures, self._failures = self._failures + events.failures, []
        report.eager_calls += not ran_compiled
        for failure in failures:
            self._fall_back(failure)
        if not ran_compiled and not report.fallbacks:
            # Not an error, so it never stops the run: the compiler declined, or there is nothing to compile.
            reason = report.graph_breaks[-1] if report.graph_breaks else "Dynamo found no tensor operation to capture"
            report.fallbacks.append(f"no graph: {reason}")
            self._warn(reason, f"{report.label} has no graph and runs eagerly: {reason}.")

    def _fall_back(self, reason: str) -> None:
        if reason not in self.report.fallbacks:
            self.report.fallbacks.append(reason)
        if self.config.on_error == "raise":
            raise CompileError(
                f"Compiling {self.report.label} failed: {reason}. "
                "Select other modules or another backend, or set on_error='eager' to run this part uncompiled."
            )
        cause = "storm" if reason.startswith("too many") else reason[:40]
        self._warn(cause, f"{self.report.label} runs eagerly: {reason}. on_error='raise' stops instead.")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"JitTransform: {message}", stacklevel=2)


def _name_inputs(reason: str, module: nn.Module) -> str:
    """Dynamo says `args[0]`; the user knows it by its name in `forward`."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    reason = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", reason)
    return re.sub(r"\bargs\[(\d+)\]", lambda m: names[int(m[1])] if int(m[1]) < len(names) else m[0], reason)
