"""Feeds the search with the batches of a real run."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer

from lit_jit.jit.config import JitConfig
from lit_jit.jit.random_state import RandomState
from lit_jit.jit.tuning.budget import guess_compile_seconds
from lit_jit.jit.tuning.plans import Plan
from lit_jit.jit.tuning.runner import Runner
from lit_jit.jit.tuning.search import Search, Steps
from lit_jit.jit.tuning.stopwatch import Stopwatch
from lit_jit.jit.tuning.traits import Trait, traits_of


class LiveSearch:
    """Its first step is eager and untimed, and shows what the run is like."""

    def __init__(self, trainer: Trainer, runner: Runner, configs: Sequence[JitConfig], batch: object) -> None:
        self.search = Search()
        self.stopwatch = Stopwatch()
        self._runner = runner
        self._configs = configs
        self._plan = Plan()
        self._steps: Steps | None = None
        self._first_batch = batch
        self._random = RandomState([trainer.strategy.root_device])
        self._seed = torch.initial_seed()

    def start_batch(self, trainer: Trainer, batch: object) -> None:
        pl_module = trainer.lightning_module
        if not trainer.training:  # validation must not compile for a plan that may yet lose
            self.stopwatch.forget_departure()
            self._runner.switch(Plan(), pl_module)
            self._runner.start_batch(trainer, pl_module, batch)
            return
        self.stopwatch.arrive()
        self._runner.switch(self._plan, pl_module)
        self._runner.start_batch(trainer, pl_module, batch)
        self.stopwatch.start(trainer, batch)

    def end_batch(self, trainer: Trainer) -> bool:
        """Returns whether the search is over."""
        has_sample = trainer.training and self.stopwatch.stop(trainer)
        self._runner.end_batch(trainer, trainer.lightning_module)
        if not trainer.training:
            return False
        is_over = has_sample and self._advance(trainer)
        self.stopwatch.depart()
        return is_over

    def _advance(self, trainer: Trainer) -> bool:
        runner = self._runner
        compile_seconds = runner.compilation.report.compile_seconds
        sample = self.stopwatch.take(trainer, runner.was_steady(), compile_seconds, runner.fault())
        if self._steps is None:
            traits = traits_of(trainer, self._configs, self._first_batch, self._random, self._seed)
            guesses = guess_compile_seconds(trainer.lightning_module, self._configs)
            value, guesses = trainer.strategy.broadcast((traits.value, guesses))
            self._first_batch = None
            self._steps = self.search.run(Trait(value), guesses)
            self._plan = next(self._steps)
            return False
        try:
            self._plan = self._steps.send(sample)
        except StopIteration:
            return True
        return False
