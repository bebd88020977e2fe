"""Measures, on a real training step, which of its FLOPs run in compiled graphs and where the others run.

Only the forward pass is watched. A product's backward takes a known multiple of its forward, and counts if the loss
depends on it.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn

from lit_jit.jit.compat import internals
from lit_jit.jit.compat.internals import in_custom_function, newest_node_number, without_modes
from lit_jit.jit.measure.fake_run import ancestors
from lit_jit.jit.measure.flops import Flops, FlopWatcher
from lit_jit.jit.runtime.backward.replay import Call

Chain = tuple[nn.Module, ...]  # the modules that were being called, outermost first


@dataclass
class Work:
    """A share of the step that ran eagerly."""

    chain: Chain
    share: float
    cause: str | None = None  # where it had a graph, and could not use it


@dataclass
class _Record:
    flops: Flops
    chain: Chain
    node: int | None  # the sequence number of its autograd node; None if it surely has a backward
    compiled: bool
    call: Call | None = None


class Meter:
    """Collects the FLOPs of one training step: each amount with the modules it ran in, and whether it ran compiled."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._known = set(root.modules())
        self._theirs = {module for module in self._known if internals.compiled_by_user(module)}
        self._records: list[_Record] = []
        self._compiled_inputs: set[int] = set()
        self._behind_losses: set[int] | None = None
        self._pauses = 0
        self._error: Exception | None = None  # it waits for the end of the step, which it must not interrupt

    def watching(self) -> FlopWatcher:
        return FlopWatcher(self._add_eager)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            with without_modes():
                yield
        finally:
            self._pauses -= 1

    def add_graph(self, flops: Flops, inputs: Sequence[object], call: Call | None, compiled: bool) -> None:
        """Called right after the graph has run, and under `paused`."""
        if self._pauses == 1:
            self._compiled_inputs.update(map(id, inputs if compiled else ()))
            self._add(flops, compiled, call)

    def add_loss(self, loss: Tensor) -> None:
        nodes = ancestors([getattr(loss, "grad_fn", None)])
        self._behind_losses = (self._behind_losses or set()) | {node._sequence_nr() for node in nodes}  # noqa: SLF001

    def saw_nothing(self) -> bool:
        return not self._records

    def flops_per_compiled_call(self) -> list[int]:
        return [self._amount(record) for record in self._records if record.call is not None]

    def eager_work(self) -> list[Work]:
        if self._error:
            raise self._error
        amounts = [self._amount(record) for record in self._records]
        total = sum(amounts)
        if not total:
            return self._eager_parameters()
        work = []
        for record, amount in zip(self._records, amounts, strict=True):
            cause = record.call.eager_because if record.call else None
            if cause or not record.compiled:
                work.append(Work(record.chain, amount / total, cause))
        return work

    def _add_eager(self, flops: Flops) -> None:
        self._add(flops, compiled=False)

    def _add(self, flops: Flops, compiled: bool, call: Call | None = None) -> None:
        try:
            self._record(flops, compiled, call)
        except Exception as error:
            self._error = error

    def _record(self, flops: Flops, compiled: bool, call: Call | None) -> None:
        if internals.in_backward():  # an activation checkpoint's repeat too
            return
        node: int | None = call.node if call and call.outputs else newest_node_number()
        if in_custom_function():  # such as a reentrant checkpoint, which has a backward of its own
            flops = Flops(flops.forward, 2 * flops.forward)
            node = None if compiled else node  # compiling has used up numbers since that function's
        chain = self._chain(sys._getframe())  # noqa: SLF001
        compiled = compiled or not self._theirs.isdisjoint(chain)
        self._records.append(_Record(flops, chain, node, compiled, call))

    def _chain(self, frame: FrameType | None) -> Chain:
        """Read from the stack, because hooks on all modules would make Dynamo compile again."""
        chain = []
        while frame is not None:
            if frame.f_code is nn.Module._wrapped_call_impl.__code__:  # noqa: SLF001
                module = frame.f_locals["self"]
                if module in self._known and module is not self._root:
                    chain.append(module)
            frame = frame.f_back
        return tuple(reversed(chain))

    def _amount(self, record: _Record) -> int:
        # A step that calls `loss.backward()` itself shows us no loss.
        has_backward = self._behind_losses is None or record.node is None or record.node in self._behind_losses
        return record.flops.forward + has_backward * record.flops.backward

    def _eager_parameters(self) -> list[Work]:
        sizes = {name: p for name, p in self._root.named_parameters() if not nn.parameter.is_lazy(p)}
        total = sum(parameter.numel() for parameter in sizes.values())
        if not total:
            return [] if self._compiled_inputs else [Work((), 1.0)]
        work = []
        for name, parameter in sizes.items():
            steps = name.split(".")[:-1]
            paths = [".".join(steps[:depth]) for depth in range(1, len(steps) + 1)]
            chain = tuple(map(self._root.get_submodule, paths))
            if id(parameter) not in self._compiled_inputs and self._theirs.isdisjoint(chain):
                work.append(Work(chain, parameter.numel() / total))
        return work
