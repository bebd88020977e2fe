"""Keeps a step's bookkeeping out of its graph: `self.log`, and lists that collect its outputs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_jit.jit.history import UNTRACED
from lit_jit.jit.step_code import StepCode
from lit_jit.swap import replaced

_PLAIN = (Tensor, int, float)  # torch 2.9 cannot trace a union of them
_READ_WHAT_WAS_LOGGED = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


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
