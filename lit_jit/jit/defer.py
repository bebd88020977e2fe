"""Keeps a step's bookkeeping out of its graph: `self.log`, and lists that collect its outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_jit.jit.frames import UNTRACED
from lit_jit.jit.step_code import StepCode
from lit_jit.jit.swap import replaced

_READ_WHAT_WAS_LOGGED = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


class _Log:
    """Stands in for `self.log`. Traced, it only notes its arguments, so the graph goes on, even in a loop."""

    def __init__(self) -> None:
        self.waiting: list[tuple[tuple, dict]] = []
        self.alone = True
        self.module: LightningModule | None = None

    def log(self, name: str, value: object, *args: object, **kwargs: object) -> None:
        # A metric is read when it is logged, and ranks must meet in a collective at the same point.
        can_wait = isinstance(value, Tensor | int | float) and (self.alone or not kwargs.get("sync_dist"))
        if torch.compiler.is_dynamo_compiling() and can_wait and not args:
            copy = value.detach().clone() if isinstance(value, Tensor) else value
            self.waiting.append(((name, copy), kwargs))
        else:
            self._log_now((name, value, *args), kwargs)

    @torch.compiler.disable(reason=UNTRACED)
    def _log_now(self, args: tuple, kwargs: dict[str, object]) -> None:
        self.waiting.append((args, kwargs))
        self.flush()

    def flush(self) -> None:
        assert self.module is not None
        while self.waiting:
            args, kwargs = self.waiting.pop(0)
            type(self.module).log(self.module, *args, **kwargs)


class Bookkeeping:
    def __init__(self, code: StepCode) -> None:
        self._code = code
        self._log = _Log()
        self._stand_in = self._log.log  # one object, since Dynamo checks its identity

    @contextmanager
    def deferred(self, module: LightningModule) -> Iterator[None]:
        with ExitStack() as stack:
            if self._can_defer_logging(module):
                self._log.module = module
                self._log.alone = module.trainer.world_size == 1
                stack.callback(self._finish_logging)
                stack.enter_context(replaced(module, "log", self._stand_in))
            # Under manual optimization other hooks run inside the step, and they may read these lists.
            if module.automatic_optimization or not module.training:
                for name in self._code.names:
                    collected = vars(module).get(name)
                    if type(collected) is list and self._code.only_appends_to(name):
                        # Dynamo compiles for a list's length, so the step gets an empty one.
                        added: list[object] = []
                        stack.callback(collected.extend, added)
                        stack.enter_context(replaced(module, name, added))
            yield

    def _can_defer_logging(self, module: LightningModule) -> bool:
        is_lightnings = "log" not in vars(module) and type(module).log.__module__.endswith(".core.module")
        return is_lightnings and self._code.names.isdisjoint(_READ_WHAT_WAS_LOGGED)

    def _finish_logging(self) -> None:
        try:
            self._log.flush()
        finally:
            self._log.waiting.clear()
            self._log.module = None
