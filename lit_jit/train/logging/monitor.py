"""Counts and times training, logs the figures, and stops a run whose loss is no longer finite."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from typing_extensions import override

from lit_jit import formats
from lit_jit.jit.callback import JitTransform
from lit_jit.lightning_internals import at_step_boundary, callbacks_of, logger_step, logs_this_step, unwritten_metrics
from lit_jit.train.errors import NotFiniteError
from lit_jit.train.memory import peak_memory

_WARM_UP_STEPS = 2
_IN_PROGRESS_BAR = {
    "train_loss": "loss",
    "lr": "lr",
    "grad_norm": "grad",
    "examples_per_second": "ex/s",
    "tokens_per_second": "tok/s",
    "tokens_trained": "tokens",
    "peak_memory_gb": "GB",
}


@dataclass
class Counts:
    """Checkpoints hold these fields' names. The steady ones leave out the warm-up and any step that compiled."""

    examples: float = 0.0
    tokens: float = 0.0
    steady_examples: float = 0.0
    seconds: float = 0.0
    steady_seconds: float = 0.0
    steps: float = 0.0

    @property
    def examples_per_second(self) -> float | None:
        if self.steady_seconds:
            return self.steady_examples / self.steady_seconds
        return self.examples / self.seconds if self.seconds else None


class Monitor(Callback):
    """Reads the device only on steps that are logged or saved. Every rank takes part in `totals`."""

    def __init__(self) -> None:
        self._totals = Counts()
        self._totals_when_logged = Counts()
        self._unshared: Counts | None = None  # this rank's examples and tokens since the last `totals`
        self._bad_losses: Tensor | float = 0.0
        self._latest: dict[str, Tensor | float] = {}
        self._clock_start = 0.0
        self._seconds_before_step = 0.0
        self._examples_in_step = 0
        self._steps_in_this_process = 0
        self._compile_seconds = 0.0

    @property
    @override
    def state_key(self) -> str:
        return formats.MONITOR_KEY

    @override
    def state_dict(self) -> dict[str, float]:
        return dataclasses.asdict(self._totals)

    @override
    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._totals = Counts(**state_dict)
        self._totals_when_logged = Counts(**state_dict)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seconds_before_step = self._totals.seconds
        self.restart_clock()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.restart_clock()

    on_validation_end = on_train_epoch_start

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._latest["lr"] = optimizer.param_groups[0]["lr"]

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        examples, tokens = _size(batch)
        unshared = self._unshared = self._unshared or Counts()
        unshared.examples += examples
        unshared.tokens += tokens
        self._examples_in_step += examples
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, Tensor):
            self._bad_losses = self._bad_losses + (~loss.detach().isfinite()).sum()
            self._latest["train_loss"] = loss.detach().mean() * trainer.accumulate_grad_batches
        self._totals.seconds += time.perf_counter() - self._clock_start
        self.restart_clock()
        if not at_step_boundary(trainer):
            return
        self._end_step(trainer, unshared)
        # On one CPU there is no device to wait for, so a bad loss stops the run at once.
        if logs_this_step(trainer) or (pl_module.device.type == "cpu" and trainer.world_size == 1):
            self.totals(trainer)
        if logs_this_step(trainer):
            self._log(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.totals(trainer)

    def restart_clock(self) -> None:
        """Validation and checkpoints are not training time."""
        self._clock_start = time.perf_counter()

    def totals(self, trainer: Trainer) -> Counts:
        """Over all ranks. Raises if any of them has seen a loss that is not finite."""
        unshared = self._unshared
        if unshared is None:
            return self._totals
        self._unshared = None
        start = time.perf_counter()
        own = [unshared.examples, unshared.tokens, unshared.steady_examples, float(self._bad_losses)]
        summed = trainer.strategy.reduce(torch.tensor(own, device=trainer.strategy.root_device), reduce_op="sum")
        examples, tokens, steady_examples, bad_losses = summed.tolist()
        self._totals.examples += examples
        self._totals.tokens += tokens
        self._totals.steady_examples += steady_examples
        self._totals.seconds += time.perf_counter() - start  # a GPU runs behind the host, and has only now caught up
        self.restart_clock()
        if bad_losses:
            raise NotFiniteError(f"The loss was not finite at or before step {trainer.global_step}")
        return self._totals

    def _end_step(self, trainer: Trainer, unshared: Counts) -> None:
        transforms = [callback for callback in callbacks_of(trainer) if isinstance(callback, JitTransform)]
        compile_seconds = sum(transform.report.compile_seconds for transform in transforms)
        self._steps_in_this_process += 1
        self._totals.steps += 1
        if self._steps_in_this_process > _WARM_UP_STEPS and compile_seconds == self._compile_seconds:
            unshared.steady_examples += self._examples_in_step
            self._totals.steady_seconds += self._totals.seconds - self._seconds_before_step
        self._compile_seconds = compile_seconds
        self._examples_in_step = 0
        self._seconds_before_step = self._totals.seconds

    def _log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = _progress(self._totals, self._totals_when_logged)
        self._totals_when_logged = dataclasses.replace(self._totals)
        modules_own = unwritten_metrics(trainer)
        values |= {name: float(value) for name, value in self._latest.items() if name not in modules_own}
        values["peak_memory_gb"] = peak_memory(pl_module.device) / 1e9
        for logger in trainer.loggers:
            logger.log_metrics(values, logger_step(trainer))
        for name, value in (values | modules_own).items():
            if name in _IN_PROGRESS_BAR:
                trainer.progress_bar_metrics[_IN_PROGRESS_BAR[name]] = f"{float(value):.3g}"  # type: ignore[assignment]


def _progress(now: Counts, before: Counts) -> dict[str, float]:
    seconds = now.seconds - before.seconds
    values = {
        "steps_per_second": (now.steps - before.steps) / seconds,
        "examples_per_second": (now.examples - before.examples) / seconds,
    }
    if now.tokens:
        values["tokens_per_second"] = (now.tokens - before.tokens) / seconds
    values["examples_trained"] = now.examples
    if now.tokens:
        values["tokens_trained"] = now.tokens
    return values


def _size(batch: object) -> tuple[int, int]:
    """Examples, and real tokens where the batch tells them."""
    if isinstance(batch, dict) and type(batch.get("examples")) is int:
        return batch["examples"], batch.get("tokens", 0)
    first = next(iter(batch.values()), None) if isinstance(batch, Mapping) else None
    try:
        return extract_batch_size(first if isinstance(first, Tensor) else batch), 0  # type: ignore[arg-type]
    except Exception:  # Lightning cannot size every batch
        return 0, 0
