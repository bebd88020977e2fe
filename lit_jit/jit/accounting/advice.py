"""For each large part of a fit, the setting that would shorten it."""

from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lit_jit.jit.accounting import timesheet as kinds
from lit_jit.jit.accounting.timesheet import PARTS, Kind, Timesheet
from lit_jit.jit.accounting.watcher import Watcher
from lit_jit.jit.compat import loops
from lit_jit.jit.feeding.machine import cores_for_each_rank
from lit_jit.jit.report import JitReport

_LARGE = 0.1  # of the fit
_LARGE_FOR_THE_INEVITABLE = 0.25
_LEAST_SECONDS = 1
_STALL = 4  # times the mean wait
_WORTH_A_LINE = 1.1
_WORKERS = "loader workers"
_FIXED = {
    kinds.STARTING_UP: "Most of that is starting up, as in setup() and configure_optimizers(), which comes only once.",
    kinds.MOVING_BATCHES: "Most of that is moving batches to the device. Give the DataLoader pin_memory=True, and look "
    "at any batch transfer hook.",
    kinds.PREPARING_DATA: "Most of that is prepare_data() and setup(). Keep their result on disk for the next run.",
    kinds.VALIDATION: "Validate less often, with check_val_every_n_epoch or val_check_interval, or on less, with "
    "limit_val_batches.",
    kinds.VALIDATION_DATA: "Most of that is waiting for its DataLoader. Give that more num_workers, or validate less "
    "often, with check_val_every_n_epoch or val_check_interval.",
    kinds.PROGRESS_BAR: "Most of that is the progress bar. Draw it less often, with TQDMProgressBar(refresh_rate=20).",
    kinds.COMPILING: "With JitConfig(cache_dir=...), the next run reuses most of that work.",
    kinds.LOOP: "Most of that is Lightning's own work around each step. A larger batch_size needs fewer steps.",
}


@dataclass
class Advisor:
    """Within a part, the advice is for the activity that took longest."""

    trainer: Trainer
    report: JitReport
    sheet: Timesheet
    watcher: Watcher
    cpu_seconds: float  # of this process

    def on_each_part(self) -> list[str | None]:
        return [self.on_part(part) for part in PARTS]

    def on_part(self, part: str) -> str | None:
        seconds = self.sheet.parts[part]
        activities = {kind: each.seconds for kind, each in self.sheet.activities.items() if kind.part == part}
        kind = max(activities, key=activities.__getitem__, default=kinds.LOOP)
        large = _LARGE_FOR_THE_INEVITABLE if kind in (kinds.OPTIMIZER, kinds.LOOP) else _LARGE
        if seconds < max(large * self.sheet.total, _LEAST_SECONDS) or not (advice := self._on(kind)):
            return None
        return f"{part}: {seconds / self.sheet.total:.0%} of the time. {advice}"

    def _on(self, kind: Kind) -> str | None:
        has_our_workers = _WORKERS in (self.report.plan or "")
        if kind == kinds.VALIDATION_DATA and has_our_workers:
            return _FIXED[kinds.VALIDATION]
        if kind in _FIXED:
            return _FIXED[kind]
        if kind.part == "step" or kind == kinds.OWN_WORK:
            return None
        if kind.part == "checkpoints":
            return (
                f"{self.sheet[kinds.SAVING].count} checkpoint(s) were written. Raise ModelCheckpoint's "
                "every_n_train_steps or every_n_epochs, or set its save_weights_only."
            )
        if kind == kinds.STARTING_EPOCHS:
            return f"Most of that is the start of each epoch. {self._on_starting_epochs()}"
        if kind == kinds.FETCHING and not all(map(_is_indexed, loops.training_loaders(self.trainer))):
            return (
                "The run waits for its data. Prepare it beforehand. More num_workers help an iterable data set only "
                "if it divides itself among them, by get_worker_info()."
            )
        if kind == kinds.FETCHING and has_our_workers:
            return "The run still waits for its data. Prepare the data beforehand, or give it more cores."
        if kind == kinds.FETCHING:
            return f"{self._on_waiting()} {self._on_our_workers()}".strip()
        if kind == kinds.LOGGERS:
            return f"Most of that is the logger. Raise log_every_n_steps from {loops.logging_interval(self.trainer)}."
        if kind == kinds.READING_METRICS:
            return self._on_reading()
        if kind == kinds.OPTIMIZER:
            return self._on_the_optimizer()
        return f"Most of that is {kind.name}. Do its work less often."

    def _on_starting_epochs(self) -> str:
        loaders = loops.training_loaders(self.trainer)
        if any(getattr(each, "num_workers", 0) and not getattr(each, "persistent_workers", True) for each in loaders):
            return "Give the DataLoader persistent_workers=True."
        return "Build the data set and its sampler once, in setup(), or train in longer epochs."

    def _on_waiting(self) -> str:
        waits = self.sheet[kinds.FETCHING]
        workers = f"more num_workers (it has {loops.users_workers(self.trainer)})"
        stall = _STALL * waits.seconds / waits.count
        if sum(seconds for most, seconds in self.watcher.waits_by_length.items() if most > stall) > waits.seconds / 2:
            stalls = f"The run waits for its data loader in bursts, of up to {self.watcher.longest_wait:.2g} s."
            return f"{stalls} Give the DataLoader a higher prefetch_factor, and {workers}."
        return f"The run waits for its data loader. Give the DataLoader {workers}, or prepare the data beforehand."

    def _on_our_workers(self) -> str:
        """Workers hide the wait, unless the cores have no time for them."""
        reason = self.report.not_tried.get(_WORKERS, "")
        if reason and "allow=" not in reason:
            return f"The callback's own workers are not in use, since {reason}."
        total = self.sheet.total
        least = max(total - self.sheet[kinds.FETCHING].seconds, self.cpu_seconds / cores_for_each_rank(self.trainer))
        if total < _WORTH_A_LINE * least:
            return ""
        setting = f"allow=[{_WORKERS!r}]" if reason else f"tune=True with allow=[{_WORKERS!r}]"
        return f"{setting} could make the fit up to {total / max(least, 1e-9):.1f} times as fast."

    def _on_reading(self) -> str:
        names = ", ".join(map(repr, loops.read_each_step(self.trainer))) or "a metric"
        return (
            f"prog_bar=True reads {names} from the device at every step, and waits for it. "
            "Log with prog_bar=False, or with on_step=False."
        )

    def _on_the_optimizer(self) -> str | None:
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        if self.report.plan is None and any("fused" in group and not group["fused"] for group in groups):
            return "Give the optimizer fused=True, or the callback tune=True."
        return "A larger batch_size or accumulate_grad_batches needs fewer updates."


def _is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def slow_rank(trainer: Trainer, sheet: Timesheet) -> str | None:
    """Compares what each rank does by itself. A forward pass may hold a wait for the others, so it is asked last."""
    shared = (kinds.LOOP, kinds.STARTING_UP)
    hooks = [each for kind, each in sheet.activities.items() if kind.part == "other" and kind not in shared]
    own = {
        "data": sheet.parts["data"],
        "logging": sheet.parts["logging"],
        "callbacks and hooks": sum(each.seconds for each in hooks),
        "its optimizer": sheet.parts["optimizer"],
        "its forward pass": sheet[kinds.FORWARD].seconds,
    }
    figures = torch.tensor(list(own.values()), dtype=torch.float32, device=trainer.strategy.root_device)
    by_rank = trainer.strategy.all_gather(figures).cpu()
    excess = by_rank.amax(0) - by_rank.amin(0)
    for cause in (int(excess[:-1].argmax()), len(own) - 1):
        if excess[cause] >= max(_LARGE * sheet.total, _LEAST_SECONDS):
            return (
                f"ranks: The others wait for rank {int(by_rank[:, cause].argmax())}, which spent "
                f"{excess[cause]:.1f} s longer on {list(own)[cause]} than the quickest. "
                "Their wait counts as step or other."
            )
    return None
