"""The interface between the callback and a compiler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch.fx import GraphModule

from lit_jit.jit.config import JitConfig
from lit_jit.jit.report import ModuleReport
from lit_jit.jit.runtime.tracker import GroupCounts

Value = TypeVar("Value")


class Sink(Protocol):
    """Where a backend tells what happened."""

    report: ModuleReport
    counts: GroupCounts

    def failed(self, error: BaseException) -> None:
        """Record a failure that came after `compile` returned, and that the backend ran eagerly."""

    def dump_path(self, suffix: str) -> Path | None:
        """Where to write a readable form of the graph being compiled, or None without `dump_dir`."""


class Backend(ABC):
    """Turns Dynamo's graphs into callables, for one group of equal modules."""

    name: str
    dynamo_options: dict  # for torch.compile, such as `dynamic`
    generalises = False  # whether it is known to take a size that varies, and the user has left that to Dynamo
    takes_counters = True  # whether one graph can serve every value of an integer such as `batch_idx`

    def __init__(self, config: JitConfig, sink: Sink) -> None:
        self.config = config
        self.sink = sink

    @classmethod  # noqa: B027
    def check(cls, config: JitConfig) -> None:
        """Raise JitConfigError for options that cannot work."""

    def redraws(self, inputs: list) -> bool:
        """Whether its code for a graph with these inputs may draw other random numbers than eager code."""
        return True

    @abstractmethod
    def compile(self, graph: GraphModule, inputs: list) -> Callable:
        """A callable that computes `graph` and supports autograd. Raise if that cannot be built."""


def with_strides(value: Value, traced: Value) -> Value | torch.Tensor:
    """`value` laid out as it was when traced, since the code after it was compiled for those strides."""
    if not isinstance(value, torch.Tensor) or not isinstance(traced, torch.Tensor):
        return value
    if value.stride() == traced.stride() or value.shape != traced.shape or 0 in traced.stride():
        return value
    return value.new_empty_strided(traced.shape, traced.stride()).copy_(value)
