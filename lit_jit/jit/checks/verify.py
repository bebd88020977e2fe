"""`verify=True`: compares compiled code with eager on a real input, and times both, without disturbing the run."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from lit_jit.jit.checks.comparison import Comparison, Execute, Failed, aside, of_graph
from lit_jit.jit.checks.copies import Uncheckable
from lit_jit.jit.checks.graphs import comparison_for
from lit_jit.jit.compat.entry import own_forward
from lit_jit.jit.errors import CompileError, brief
from lit_jit.jit.runtime.graph import CompiledGraph
from lit_jit.jit.runtime.group import Group
from lit_jit.jit.runtime.tracker import Tracker

_MATCHES = "matches eager"


def verify_once(group: Group, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> None:
    """Check the group's first call, and its first call with gradients if that comes later."""
    report = group.report
    gradients = torch.is_grad_enabled()
    if report.verify and (report.verify["gradients"] or not gradients):
        return
    report.verify = outcome = {"gradients": gradients, "result": _MATCHES}
    if any(type(p) is not nn.Parameter for p in module.parameters()):
        outcome["result"] = "not checked, because its parameters are sharded or not yet built"
        return
    comparison = Comparison(module, args, kwargs, _eager)
    compiled = _through(group)
    mismatch = None
    with _unnoticed(group, comparison, outcome):
        found = comparison.mismatch(compiled, other_draws=False)
        if found and comparison.random:
            # Compilers may draw other random numbers than eager, so compare a second compile without dropout.
            twin = Group(dataclasses.replace(group.config, dump_dir=None), report.kind, "verify", Tracker())
            comparison.dropout = False
            found = comparison.mismatch(_through(twin), other_draws=False)
            comparison.dropout = True
            outcome["result"] = "matches eager with dropout off"
            if found and comparison.random:
                found = None
                outcome["result"] = "not checked, because it draws random numbers even in eval mode"
        mismatch = found
        if not report.graphs:
            outcome["result"] = "not checked, because it has no graph"
        elif not mismatch:
            outcome |= {"eager_seconds": comparison.seconds(_eager), "compiled_seconds": comparison.seconds(compiled)}
    if mismatch:
        outcome["result"] = mismatch
        group.give_up(f"verify found a mismatch: {mismatch}")


def verify_graph(group: Group, graph: CompiledGraph, inputs: Sequence[object]) -> bool:
    """Check one graph of a step, which cannot itself be run again without logging or stepping an optimizer twice."""
    outcome = group.report.verify or {"gradients": False, "result": _MATCHES}
    group.report.verify = outcome
    outcome["gradients"] |= torch.is_grad_enabled()
    try:
        comparison = comparison_for(graph.source, inputs)
    except Uncheckable as reason:
        outcome["result"] = f"not checked, because {reason}"
        return True
    eager = comparison.eager
    compiled = of_graph(graph.compiled)
    mismatch = None
    with _unnoticed(group, comparison, outcome):
        mismatch = comparison.mismatch(compiled, other_draws=graph.redraws or None)
        if comparison.is_rough and not mismatch:
            outcome["result"] = "not checked, because it draws other random numbers than eager"
        elif not mismatch and "calls_per_step" not in outcome:  # the graphs of its first batch make up one step
            for name, execute in (("eager_seconds", eager), ("compiled_seconds", compiled)):
                outcome[name] = outcome.get(name, 0.0) + comparison.seconds(execute)
    if mismatch:
        outcome["result"] = mismatch
        group.give_up(f"verify found a mismatch: {mismatch}")
    return not mismatch


@contextmanager
def _unnoticed(group: Group, comparison: Comparison, outcome: dict) -> Iterator[None]:
    """Whatever happens inside, the run goes on as it would without `verify`."""
    meter = group.tracker.meter
    paused = meter.paused() if meter else nullcontext()
    with group.counts.rehearsing():
        try:
            with aside(comparison.device, may_compile=True), paused:
                yield
        except Uncheckable as reason:
            outcome["result"] = f"not checked, because {reason}"
        except Exception as error:
            cause = error.__cause__ if isinstance(error, Failed) else error
            if isinstance(cause, CompileError):
                raise cause from None
            outcome["result"] = f"not checked, because it does not run on copies ({brief(error)})"


def _eager(module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
    return own_forward(module)(module, *args, **kwargs)


def _through(group: Group) -> Execute:
    return lambda module, args, kwargs: group.run(own_forward(module), module, args, kwargs)
