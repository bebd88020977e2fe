"""The private names of Lightning's loops that accounting and feeding use.

`support.py` does not ask for them. Where one has moved, only that feature ends.
"""

# ruff: noqa: SLF001

import math
from collections.abc import Iterator
from typing import NamedTuple

from lightning.pytorch import Trainer


def is_idle_profiler(profiler: object) -> bool:
    """Each of Lightning's two packages has such a class."""
    return type(profiler).__module__.endswith(".profilers.base") and type(profiler).__name__ == "PassThroughProfiler"


def logger_connector(trainer: Trainer) -> object:
    return trainer._logger_connector


def logging_interval(trainer: Trainer) -> int:
    return trainer.log_every_n_steps  # type: ignore[attr-defined]


def read_each_step(trainer: Trainer) -> list[str]:
    """The training metrics that Lightning turns into Python numbers after every batch."""
    logged = [result.meta for result in trainer.fit_loop.epoch_loop._results.values()]
    return [meta.name for meta in logged if meta.prog_bar and meta.on_step]


def training_loaders(trainer: Trainer) -> list[object]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def users_workers(trainer: Trainer) -> int:
    """Of the training loader that has the most."""
    counts = [getattr(loader, "num_workers", 0) for loader in training_loaders(trainer)]
    return max((count for count in counts if isinstance(count, int)), default=0)


class Slot(NamedTuple):
    """Where the loop holds the iterator of one loader. Another iterator may be put there."""

    number: int  # the loader's, among those of its stage
    loader: object
    iterators: list[Iterator]
    position: int
    batches_left: float  # the most that the loop will still ask of it


def slots(trainer: Trainer) -> list[Slot]:
    """Of the loop that is in a batch: training, or validation within a fit."""
    loop = trainer.fit_loop if trainer.training else trainer.fit_loop.epoch_loop.val_loop
    fetcher = loop._data_fetcher
    assert fetcher is not None
    combined = fetcher.combined_loader
    state = combined._iterator
    assert state is not None
    left = math.inf if fetcher.length is None else fetcher.length - fetcher.fetched
    if combined._mode != "sequential":
        return [Slot(n, loader, state.iterators, n, left) for n, loader in enumerate(combined.flattened)]
    if not state.iterators:  # the loop looks one batch ahead where it knows no length
        return []
    number: int = state._iterator_idx  # type: ignore[attr-defined]
    left = min(left, state.limits[number] - state._idx) if state.limits else left
    return [Slot(number, combined.flattened[number], state.iterators, 0, left)]
