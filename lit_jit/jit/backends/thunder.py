"""Lightning Thunder, with the two mends that 0.2.6 needs on current torch."""

import functools
import itertools
import time
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NoReturn
from unittest.mock import patch

import torch
from torch import nn
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils._pytree import tree_map

from lit_jit.jit.backends.base import Backend, Sink, with_strides
from lit_jit.jit.backends.pieces import changes_an_input, compile_in_pieces, writes_through_data
from lit_jit.jit.config import JitConfig
from lit_jit.jit.dynamo import outside_checkpoints
from lit_jit.jit.errors import JitConfigError, MissingBackendError, brief

_REMOVED_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


@functools.cache
def import_thunder() -> types.ModuleType:
    """Thunder's import lists tensor methods that torch has since removed. Lend it stand-ins for that long."""

    def stand_in(name: str) -> Callable:
        def method(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(f"torch has removed Tensor.{name}")

        method.__name__ = name
        return method

    with ExitStack() as stack:
        for name in _REMOVED_METHODS:
            if not hasattr(torch.Tensor, name):
                stack.enter_context(patch.object(torch.Tensor, name, stand_in(name), create=True))
        if not hasattr(torch.autograd.Function.apply, "__func__"):
            apply = types.MethodType(stand_in("apply"), torch.autograd.Function)
            stack.enter_context(patch.object(torch.autograd.Function, "apply", apply))
        try:
            import thunder
            import thunder.dynamo
        except Exception as error:
            raise MissingBackendError(
                f"Thunder does not import on torch {torch.__version__} ({brief(error)}). "
                "Run: pip install lightning-thunder==0.2.6 torch==2.13.0"
            ) from error
    return thunder


class ThunderBackend(Backend):
    name = "thunder"
    # Thunder compiles for every shape whatever Dynamo does. Static graphs bring those compiles into the open.
    dynamo_options = {"dynamic": False}

    def __init__(self, config: JitConfig, sink: Sink) -> None:
        super().__init__(config, sink)
        self._operators = {"thunder": 0, "inductor": 0}

    @classmethod
    def check(cls, config: JitConfig) -> None:
        try:
            import_thunder().jit(lambda: None, **config.thunder_kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise JitConfigError(f"Thunder refuses thunder_kwargs={config.thunder_kwargs}: {brief(error)}") from None

    def compile(self, graph: GraphModule, inputs: list) -> Callable:
        if any(map(writes_through_data, graph.graph.nodes)):
            raise NotImplementedError("it would lose a write through `.data`; use `with torch.no_grad():` there")
        numbers = itertools.count()
        with outside_checkpoints():  # Thunder tries operators out, and they save tensors
            return compile_in_pieces(graph, lambda piece: self._compile_piece(piece, inputs, numbers))

    def _compile_piece(self, graph: GraphModule, inputs: list, numbers: Iterator[int]) -> nn.Module:
        options = dict(self.config.thunder_kwargs)
        if self.config.profile_thunder and any(getattr(value, "is_cuda", False) for value in inputs):
            from thunder.dev_utils.nvtx_profile_transform import NvtxProfileTransform

            options["transforms"] = [*options.get("transforms", []), NvtxProfileTransform()]
        compiler = import_thunder().dynamo.ThunderCompiler(**options)
        with _use_lazy_graph_module(False):  # Thunder reads the generated code of the modules that it splits off
            split = compiler(graph, inputs)
        info = compiler.subgraph_infos[-1]
        for source, compiled in info.submodule_to_compiled_functions.items():
            executor = "thunder" if compiled.compiler.name == "THUNDER" else "inductor"
            self._operators[executor] += sum(node.op.startswith("call") for node in source.graph.nodes)
            if executor == "thunder":
                calls = {node for node in source.graph.nodes if node.op != "placeholder"}
                if torch.is_grad_enabled() and any(changes_an_input(node, calls) for node in calls):
                    raise NotImplementedError("it would lose the gradient of an in-place operator")
                name = next(name for name, child in split.named_children() if child is compiled.compiled_fn)
                setattr(split, name, _Region(f"thunder_{next(numbers)}", compiled.compiled_fn, source, self))
        share = self._operators["inductor"] / max(sum(self._operators.values()), 1)
        self.sink.report.details["share_of_operators_handed_to_inductor"] = round(share, 3)
        if reasons := [brief(reason.info) for reason in info.split_reasons]:
            self.sink.report.details["first_reason_for_inductor"] = reasons[0]
        return split


class _Region(nn.Module):
    """One part of a graph that Thunder runs. Thunder compiles it at its first call, not in `compile`."""

    def __init__(self, name: str, jitted: Callable, source: GraphModule, backend: Backend) -> None:
        super().__init__()
        self.jitted = jitted
        self.source = source
        self.sink = backend.sink
        self.profile = backend.config.profile_thunder
        self.label = f"graph{self.sink.report.graphs}.{name}"
        self.dump = self.sink.dump_path(f"{name}.py")
        self.compiles = 0
        self.failed = False
        self.traced = tree_map(lambda node: node.meta.get("example_value"), source.graph.output_node().args[0])

    def forward(self, *args: object) -> object:
        if not self.compiles:
            self._compile(args)
        if self.failed:
            return self.source(*args)
        output = self._profiled(args) if self.profile else self.jitted(*args)
        if (misses := import_thunder().cache_misses(self.jitted)) > self.compiles:
            self.compiles = misses
            shapes = [tuple(value.shape) for value in args if type(value) is torch.Tensor]
            self.sink.report.recompiles.append(f"Thunder compiled again, for inputs of shape {shapes}")
        if isinstance(output, tuple) and isinstance(self.traced, tuple):
            return tuple(map(with_strides, output, self.traced))
        return with_strides(output, self.traced)

    def _compile(self, args: tuple) -> None:
        """Compile without running, so that a failure repeats no side effect."""
        thunder = import_thunder()
        start = time.perf_counter()
        self.compiles = 1
        try:
            entry, *_ = thunder.compile_data(self.jitted).get_computation_and_inputs(*args)
        except Exception as error:
            self.failed = True
            self.sink.failed(error)
        else:
            if self.dump:
                traces = [*entry.computation_traces[-1:], *(entry.backward_traces or [])[-1:]]
                self.dump.write_text("\n\n".join(map(str, traces)), encoding="utf-8")
        self.sink.report.compile_seconds += time.perf_counter() - start

    def _profiled(self, args: tuple) -> object:
        start = time.perf_counter()
        with torch.profiler.record_function(f"thunder::{self.label}"):
            output = self.jitted(*args)
        seconds = self.sink.report.details.setdefault("forward_host_seconds", {})
        seconds[self.label] = round(seconds.get(self.label, 0.0) + time.perf_counter() - start, 6)
        return output
