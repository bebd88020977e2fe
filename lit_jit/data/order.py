"""One global order of batches, sliced by rank and resumable mid-epoch. Both datamodules stand on it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.loops.loop import _Loop
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from lit_jit.data.errors import DataError

Plan = Callable[[int], Sequence[Any]]  # epoch -> this rank's batches


def settle_resumed_loop(trainer: Any) -> None:
    """Call when training starts. Under `max_steps`, Lightning misreads a checkpoint from an epoch's end hooks: it
    enters a finished epoch again, and counts one that was cut short as finished."""
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if not loop.is_resuming or not loop.restarting or not 0 < epochs.current.started == epochs.current.processed:
        return
    finished = batches.is_last_batch or batches.current.processed >= trainer.num_training_batches
    for count in (epochs.total, epochs.current):
        count.processed = count.completed = count.processed - (not finished)
    _Loop.restarting.fset(loop, not finished)  # type: ignore[attr-defined]
    loop.update_restart_stage()


class OrderedDataModule(LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        self._resume_at: tuple[int, int] | None = None  # (epoch, batches done)

    @property
    def _place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    @override
    def setup(self, stage: str | None = None) -> None:
        if stage == "fit" and self.trainer is not None:
            self._resume_at = None  # of an earlier run

    @override
    def state_dict(self) -> dict[str, Any]:
        epoch, done = 0, 0
        if self.trainer is not None:
            # The Trainer's counts, not the loader's, which runs ahead when it prefetches.
            loop: Any = self.trainer.fit_loop
            epoch = max(loop.epoch_progress.current.started - 1, 0)
            done = loop.epoch_loop.batch_progress.current.processed
            if done and done >= self.trainer.num_training_batches:
                epoch, done = epoch + 1, 0
        return {"format_version": 1, "epoch": epoch, "batches_done": done}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._resume_at = (state_dict["epoch"], state_dict["batches_done"])

    def _loader(
        self, dataset: Any, plan: Plan, training: bool, collate: Callable[..., Any], **options: Any
    ) -> DataLoader:
        if getattr(self.trainer, "overfit_batches", 0):  # Lightning then insists on its own sampler
            return DataLoader(plan(0), batch_size=None, collate_fn=partial(_fetch, dataset, collate))  # type: ignore[arg-type]
        # Its own generator keeps the loader from drawing on the random state that dropout uses.
        sampler = _Order(plan, self if training else None)
        return _Loader(
            dataset, batch_size=None, sampler=sampler, collate_fn=collate, generator=torch.Generator(), **options
        )


def refuse_changes(saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [f"{key} was {old!r} and is {now.get(key)!r}" for key, old in saved.items() if now.get(key) != old]:
        raise DataError(f"This checkpoint cannot be resumed: {'; '.join(changed)}. Restore that, or start a new run.")


def _fetch(dataset: Any, collate: Callable[..., Any], item: Any) -> Any:
    return collate(dataset[item])


class _Order(DistributedSampler):
    """A DistributedSampler by class only: Lightning would shard any other sampler a second time."""

    def __init__(self, plan: Plan, owner: OrderedDataModule | None) -> None:
        self.plan, self.owner, self.epoch, self.shuffle, self.drop_last = plan, owner, 0, False, False
        self.count = len(plan(0))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        # A generator, so the position is read at the first batch: Lightning may call iter() before it restores.
        epoch, done = self.epoch, 0
        if self.owner is not None and self.owner._resume_at:
            (epoch, done), self.owner._resume_at = self.owner._resume_at, None
        yield from self.plan(epoch)[done:]


class _Loader(DataLoader):
    """Has the two methods by which Lightning knows a resumable loader. The position is the datamodule's to keep,
    because Lightning loses a loader's own state once a scheduler has asked for the number of steps."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
