"""Counts and times training, logs the figures, and stops a run whose loss is no longer finite."""

import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from typing_extensions import override

from lit_jit.jit.callback import JitTransform
from lit_jit.train import loop_state
from lit_jit.train.errors import NotFiniteError

# Left out of the steady rate, along with any step that compiled.
_WARM_UP_STEPS = 2


class Monitor(Callback):
    """Reads the device only on steps that are logged or saved. Every rank takes part in `totals`."""

    def __init__(self) -> None:
        names = ("examples", "tokens", "steady_examples")
        self._local = dict.fromkeys(names, 0.0)  # this rank's, since the last `totals`
        self._totals = dict.fromkeys((*names, "seconds", "steady_seconds", "steps"), 0.0)
        self._logged = dict(self._totals)
        self._since, self._step_examples, self._step_start = 0.0, 0, 0.0
        self._steps_here, self._compiles, self._dirty = 0, 0.0, False
        self._bad: Tensor | float = 0.0
        self._last: dict[str, Any] = {}

    @override
    def state_dict(self) -> dict[str, float]:
        return dict(self._totals)

    @override
    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._totals, self._logged = dict(state_dict), dict(state_dict)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step_start = self._totals["seconds"]
        self.restart_clock()

    def restart_clock(self, *args: Any, **kwargs: Any) -> None:
        """Validation and checkpoints are not training time."""
        self._since = time.perf_counter()

    on_train_epoch_start = on_validation_end = restart_clock

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._last["lr"] = optimizer.param_groups[0]["lr"]

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        examples, tokens = _size(batch)
        self._local["examples"] += examples
        self._local["tokens"] += tokens
        self._step_examples += examples
        if isinstance(outputs, Mapping) and isinstance(loss := outputs.get("loss"), Tensor):
            self._bad = self._bad + (~loss.detach().isfinite()).sum()
            self._last["train_loss"] = loss.detach().mean() * trainer.accumulate_grad_batches
        self._totals["seconds"] += time.perf_counter() - self._since
        self.restart_clock()
        self._dirty = True
        if not loop_state.at_step_boundary(trainer):
            return
        self._end_step(trainer)
        # On one CPU there is no device to wait for, so a bad loss stops the run at once.
        if loop_state.logs_this_step(trainer) or (pl_module.device.type == "cpu" and trainer.world_size == 1):
            self.totals(trainer)
        if loop_state.logs_this_step(trainer):
            self._log(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.totals(trainer)

    def totals(self, trainer: Any) -> dict[str, float]:
        """Over all ranks. Raises if any of them has seen a loss that is not finite."""
        if self._dirty:
            start, self._dirty = time.perf_counter(), False
            values = torch.tensor([*self._local.values(), float(self._bad)], device=trainer.strategy.root_device)
            *sums, bad = trainer.strategy.reduce(values, reduce_op="sum").tolist()
            for name, value in zip(list(self._local), sums, strict=True):
                self._totals[name] += value
                self._local[name] = 0.0
            # A GPU runs behind the host, and has only now caught up.
            waited = time.perf_counter() - start
            self._totals["seconds"] += waited
            self.restart_clock()
            if bad:
                raise NotFiniteError(f"The loss was not finite at or before step {trainer.global_step}")
        return self._totals

    def _end_step(self, trainer: Any) -> None:
        compiles = sum(c.report.compile_seconds for c in trainer.callbacks if isinstance(c, JitTransform))
        self._steps_here += 1
        self._totals["steps"] += 1
        if self._steps_here > _WARM_UP_STEPS and compiles == self._compiles:
            self._local["steady_examples"] += self._step_examples
            self._totals["steady_seconds"] += self._totals["seconds"] - self._step_start
        self._compiles, self._step_examples, self._step_start = compiles, 0, self._totals["seconds"]

    def _log(self, trainer: Any, pl_module: Any) -> None:
        now, before, self._logged = self._totals, self._logged, dict(self._totals)
        counted = ("steps", "examples", "tokens") if now["tokens"] else ("steps", "examples")
        values = {
            f"{name}_per_second": (now[name] - before[name]) / (now["seconds"] - before["seconds"]) for name in counted
        }
        values |= {f"{name}_trained": now[name] for name in counted[1:]}
        own = loop_state.unwritten_metrics(trainer)
        values |= {name: float(value) for name, value in self._last.items() if name not in own}
        values["peak_memory_gb"] = peak_memory(pl_module.device) / 1e9
        for logger in trainer.loggers:
            logger.log_metrics(values, loop_state.logger_step(trainer))
        shown = {"lr": "lr", "grad_norm": "grad", "examples_per_second": "ex/s", "tokens_per_second": "tok/s"}
        shown |= {"tokens_trained": "tokens", "peak_memory_gb": "GB", "train_loss": "loss"}
        trainer.progress_bar_metrics.update(
            {shown[k]: f"{float(v):.3g}" for k, v in (values | own).items() if k in shown}
        )


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, else resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _size(batch: Any) -> tuple[int, int]:
    """Examples, and real tokens where the batch tells them."""
    if isinstance(batch, dict) and type(batch.get("examples")) is int:
        return batch["examples"], batch.get("tokens", 0)
    first = next(iter(batch.values()), None) if isinstance(batch, Mapping) else None
    try:
        return extract_batch_size(first if isinstance(first, Tensor) else batch), 0
    except Exception:  # Lightning cannot size every batch
        return 0, 0
