"""Decides which plan each batch runs under: a named one, a remembered one, or whichever the search asks for."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import Tensor

from lit_jit.formats import PLAN_KEY
from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.engine.base import Engine
from lit_jit.jit.measure.sizes import batches_left
from lit_jit.jit.report import JitReport
from lit_jit.jit.tuning import plan_store
from lit_jit.jit.tuning.live import LiveSearch
from lit_jit.jit.tuning.options import all_options
from lit_jit.jit.tuning.plan_store import StoredPlan
from lit_jit.jit.tuning.plans import Plan
from lit_jit.jit.tuning.runner import PlanRunner
from lit_jit.jit.tuning.search import NO_ROOM, UNPAID, Search

_MUCH_LONGER = 4  # times as long as a run that was too short for some trials. Such a run searches again.
_ENDLESS = 10**12  # batches. JSON has no infinity.
_MOSTLY = 0.5
_SEARCHING = "JitTransform: timing plans on the run's own steps. Some of these steps may wait for the compiler."
_REMEMBERED = "from cache_dir, since deterministic=True rules out timing"
_DETERMINISTIC = (
    "JitTransform: deterministic=True rules out timing, and no plan is remembered for this run, so it uses the fixed "
    "defaults. Tune once without deterministic=True and with a cache_dir, or give tune= the name of a plan."
)


class Tuner(Engine):
    """The engine for `tune`. It settles on one plan for the run, and shows that plan's compilation in the report."""

    def __init__(
        self, configs: Sequence[JitConfig], report: JitReport, rank: int, name: str | None, skip: Collection[str]
    ) -> None:
        self._users_configs = configs
        self._configs = [config for config in configs if backend_name(config)]
        self._report = report
        self._rank = rank
        self._runner = PlanRunner(self._configs, rank)
        self._named = Plan.named(name) if name else None
        self._skip = skip
        self._live: LiveSearch | None = None
        self._choice: StoredPlan | None = None
        self._has_begun = False  # whether this fit has had its first training batch
        self._origin: str | None = None  # of a choice that was made elsewhere, until it has been announced
        self._file: Path | None = None
        self._run_length = 0.0
        self._notes: list[str] = []
        self._compiled_steps_before: int | None = None  # while a batch runs

    @property
    def runs_custom_ops(self) -> bool:
        return self._runner.compilation.runs_custom_ops

    def save(self, checkpoint: dict) -> None:
        if not self._live:
            self._runner.compilation.save(checkpoint)
        if self._choice:
            checkpoint[PLAN_KEY] = self._choice.stored()

    def load(self, checkpoint: dict, trainer: Trainer) -> None:
        self._take_named(trainer)
        choice = self._unless_skipped(StoredPlan.read(checkpoint.get(PLAN_KEY)))
        if self._named is None and choice and choice.device == trainer.strategy.root_device.type:
            self._settle(dataclasses.replace(choice, short_run=None), trainer, origin="from the checkpoint")
        (self._runner.compilation if self._choice else self._runner.fixed_defaults).load(checkpoint, trainer)

    def start_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_named(trainer)
        if self._live:
            return
        if not self._choice and trainer.state.fn != "fit":
            self._runner.use_fixed_defaults(pl_module)
        elif not self._choice and not self._has_begun:
            self._runner.switch(Plan(), pl_module)
        self._runner.compilation.start_stage(trainer, pl_module)

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: object) -> None:
        if trainer.training and not self._has_begun:
            self._has_begun = True
            self._run_length = min(batches_left(trainer) + 1, _ENDLESS)
            if not self._serves(self._choice):
                self._begin(trainer, batch)
        if self._origin:
            rank_zero_info(f"JitTransform: using the plan '{self._report.plan}', {self._origin}.")
            self._origin = None
        if self._live:
            self._live.start_batch(trainer, batch)
        else:
            self._runner.start_batch(trainer, pl_module, batch)
        self._compiled_steps_before = self._runner.compilation.report.compiled_steps

    def add_loss(self, loss: Tensor) -> None:
        self._runner.compilation.add_loss(loss)

    def end_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._compiled_steps_before is None:  # Lightning ends a batch that is None without having started it
            return
        is_over = False
        if self._live:
            is_over = self._live.end_batch(trainer)
            self._report.trials = self._live.search.trials(is_final=False)
        else:
            self._runner.end_batch(trainer, pl_module)
            for option, fault in self._runner.runtime_faults().items():
                self._runner.compilation.tracker.policy.warn(
                    fault, f"the plan runs without '{option.name}', since {fault}."
                )
        self._report.steps += trainer.training
        self._report.compiled_steps += self._runner.compilation.report.compiled_steps - self._compiled_steps_before
        self._compiled_steps_before = None
        if is_over:
            self._conclude(trainer)
        self._mirror()

    def release(self) -> None:
        if self._live:
            self._live.release()
        self._runner.release()

    def end_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._live:
            self._conclude(trainer)
        self._runner.compilation.end_stage(trainer, pl_module)
        self._mirror()

    def let_go(self) -> None:
        self._runner.let_go()
        self._has_begun = False
        self._live = None

    def _take_named(self, trainer: Trainer) -> None:
        if self._named is not None and not self._choice:
            self._settle(
                StoredPlan(self._named.name, None, trainer.strategy.root_device.type), trainer, origin="as given"
            )

    def _unless_skipped(self, choice: StoredPlan | None) -> StoredPlan | None:
        options = Plan.named(choice.plan).options if choice else ()
        return None if any(option.name in self._skip for option in options) else choice

    def _serves(self, choice: StoredPlan | None) -> bool:
        if choice is None or choice.short_run is None or not _may_time():
            return choice is not None
        return self._run_length <= _MUCH_LONGER * choice.short_run

    def _begin(self, trainer: Trainer, batch: object) -> None:
        if self._choice:  # of an earlier and much shorter fit
            self._choice = self._report.plan = self._report.speedup = None
            self._runner = PlanRunner(self._configs, self._rank)
        # A selector that matches nothing must stop the run now, and not at its trial.
        self._runner.use_fixed_defaults(trainer.lightning_module)
        self._runner.compilation.selection.refresh(trainer, trainer.lightning_module)
        self._file = None
        with self._runner.compilation.tracker.policy.at_the_cost_of("remembering its plan"):
            self._file = plan_store.choice_file(trainer, self._users_configs, self._skip, batch)
        found = plan_store.recall(self._file) if self._file and trainer.is_global_zero else None
        choice = trainer.strategy.broadcast(found) if any(config.cache_dir for config in self._users_configs) else None
        if choice and self._serves(choice):
            self._settle(choice, trainer, origin="from cache_dir" if _may_time() else _REMEMBERED)
        elif _may_time():
            rank_zero_info(_SEARCHING)
            self._live = LiveSearch(trainer, self._runner, self._configs, self._skip, batch)
        else:
            rank_zero_info(_DETERMINISTIC)
            self._runner.compilation.start_stage(trainer, trainer.lightning_module)

    def _conclude(self, trainer: Trainer) -> None:
        assert self._live is not None
        search = self._live.search
        waiting_share = self._live.stopwatch.waiting_share
        first_step = self._live.first_step
        self._live = None
        short_run = self._run_length if UNPAID in search.not_tried.values() else None
        if not search.is_complete:  # it may have been stopped long before its planned end
            short_run = (search.steps + 1) * trainer.accumulate_grad_batches
        choice = StoredPlan(search.best.name, search.speedup, trainer.strategy.root_device.type, short_run)
        self._settle(choice, trainer, origin=None)
        self._report.trials = search.trials(is_final=True)
        # Options that the search never reached have no entry of its own.
        tried = {option.name for trial in self._report.trials for option in Plan.named(trial["name"]).options}
        left_out = [option.name for option in all_options() if option.name not in tried]
        self._report.not_tried = {name: search.not_tried.get(name, "the run ended first") for name in left_out}
        self._notes = _notes(search, compiles=bool(self._configs))
        rank_zero_info(_announcement(search, first_step, trainer.global_step))
        if waiting_share > _MOSTLY:
            self._notes.append(_waiting(waiting_share))
            rank_zero_info(f"JitTransform: {self._notes[-1]}")
        if self._file and trainer.is_global_zero:
            plan_store.remember(self._file, choice)

    def _settle(self, choice: StoredPlan, trainer: Trainer, origin: str | None) -> None:
        self._choice = choice
        self._origin = origin
        self._runner.switch(Plan.named(choice.plan), trainer.lightning_module)
        self._runner.keep_only_current()
        self._report.plan = choice.plan
        self._report.speedup = choice.speedup

    def _mirror(self) -> None:
        """The report describes the plan in use."""
        current = self._runner.compilation.report
        self._report.modules = current.modules
        self._report.coverage = current.coverage
        self._report.left_eager = current.left_eager
        self._report.notes = current.notes + self._notes


def _may_time() -> bool:
    """Lightning keeps no record of `deterministic=True` but torch's own switch."""
    return not torch.are_deterministic_algorithms_enabled()


def _announcement(search: Search, first_step: int, global_step: int) -> str:
    """Every step that it names is a value of the Trainer's `global_step`."""
    line = f"JitTransform: chose '{search.best.name}' at step {global_step}"
    if search.eager_seconds is None:
        return f"{line}, since the run was too short to time anything."
    cost = search.seconds - search.steps * search.eager_seconds / search.speedup
    line += f": {search.speedup:.2f} times eager's speed. The search cost {max(cost, 0):.1f} s"
    line += f", {search.compile_seconds:.1f} s of it compiling" if search.compile_seconds else ""
    if search.speedup <= 1:
        return f"{line}."
    behind = search.seconds - search.steps * search.eager_seconds
    if behind <= 0:
        return f"{line}, and the gain has repaid that already."
    saving = search.eager_seconds * (1 - 1 / search.speedup)
    pace = (global_step - first_step) / (search.steps + 1)  # `global_step` counts the steps of all optimizers
    return f"{line}, and the gain repays that by step {global_step + math.ceil(behind / saving * pace):,}."


def _notes(search: Search, compiles: bool) -> list[str]:
    """Of the options that a longer run might have tried, and of what ruled out every compiled plan."""
    found = []
    reasons = {search.not_tried.get(option.name) for option in all_options() if option.selector}
    if compiles and len(reasons) == 1 and reasons.isdisjoint([None, UNPAID, NO_ROOM]):
        found.append(f"Nothing was compiled, since {reasons.pop()}.")
    for reason in (UNPAID, NO_ROOM):
        if names := [name for name, why in search.not_tried.items() if why == reason]:
            found.append(f"Not tried, since {reason}: {', '.join(names)}.")
    return found


def _waiting(share: float) -> str:
    return (
        f"The run waits for its data loader {share:.0%} of the time, and no plan shortens that. "
        "Give the DataLoader more num_workers, or prepare the data beforehand."
    )
