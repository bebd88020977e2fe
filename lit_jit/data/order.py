"""One global order of batches, sliced by rank and resumable mid-epoch. Both datamodules stand on it."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.errors import DataError
from lit_jit.lightning_internals import data_position

Key = TypeVar("Key", contravariant=True)  # says which examples make up one batch
Item = TypeVar("Item", covariant=True)
Collated = TypeVar("Collated")


class _Fetches(Protocol[Key, Item]):
    def __getitem__(self, key: Key, /) -> Item: ...


@dataclass
class _ResumePoint:
    """Shared with the sampler, which takes the position when the first resumed epoch begins."""

    position: tuple[int, int] | None = None  # the epoch, and its batches that are done


class OrderedDataModule(LightningDataModule):
    """A datamodule whose loaders follow one global order, and whose state is its place in that order."""

    def __init__(self) -> None:
        super().__init__()
        self._resume_point = _ResumePoint()

    @property
    def _trainer_rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _trainer_ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def _trainer_device_type(self) -> str:
        return self.trainer.strategy.root_device.type if self.trainer else "cpu"

    @property
    def _prefetches(self) -> bool:
        """On a CPU a worker would only take a core from the step. A forked one needs nothing of the user's script."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        return self._trainer_device_type != "cpu" and can_fork

    @override
    def setup(self, stage: str | None = None) -> None:
        if stage == "fit" and self.trainer is not None:
            self._resume_point.position = None  # of an earlier run

    @override
    def state_dict(self) -> dict:
        # The Trainer's counts, not the loader's, which runs ahead when it prefetches.
        epoch, done = data_position(self.trainer) if self.trainer else (0, 0)
        return formats.DATA_STATE.stamped({"epoch": epoch, "batches_done": done})

    @override
    def load_state_dict(self, state_dict: dict) -> None:
        formats.DATA_STATE.upgrade(state_dict, "The datamodule's state in this checkpoint", DataError)
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._resume_point.position = (state_dict["epoch"], state_dict["batches_done"])

    def _loader(
        self,
        dataset: _Fetches[Key, Item],
        keys_of_epoch: Callable[[int], Sequence[Key]],
        collate: Callable[[Item], Collated],
        *,
        training: bool,
        pin_memory: bool = True,
        num_workers: int = 0,
        persistent_workers: bool = False,
        context: str | None = None,
    ) -> DataLoader:
        if getattr(self.trainer, "overfit_batches", 0):  # Lightning then insists on its own sampler
            fetch = partial(_fetch, dataset, collate)
            return DataLoader(keys_of_epoch(0), batch_size=None, collate_fn=fetch)  # type: ignore[arg-type]
        return ResumableLoader(
            dataset,  # type: ignore[arg-type]
            batch_size=None,
            sampler=_EpochOrder(keys_of_epoch, self._resume_point if training else _ResumePoint()),
            collate_fn=collate,  # type: ignore[arg-type]
            generator=torch.Generator(),  # or the loader would draw on the random state that dropout uses
            pin_memory=pin_memory and self._trainer_device_type == "cuda",
            num_workers=num_workers,
            persistent_workers=persistent_workers and num_workers > 0,
            multiprocessing_context=context,
        )


def refuse_changes(saved: formats.Settings, now: formats.Settings) -> None:
    changed = [f"{key} was {old!r} and is {now.get(key)!r}" for key, old in saved.items() if now.get(key) != old]
    if changed:
        raise DataError(f"This checkpoint cannot be resumed: {'; '.join(changed)}. Restore that, or start a new run.")


def _fetch(dataset: _Fetches[Key, Item], collate: Callable[[Item], Collated], key: Key) -> Collated:
    return collate(dataset[key])


class _EpochOrder(DistributedSampler, Generic[Item]):
    """A DistributedSampler by class only: Lightning would shard any other sampler a second time."""

    def __init__(self, keys_of_epoch: Callable[[int], Sequence[Item]], resume: _ResumePoint) -> None:
        self._keys_of_epoch = keys_of_epoch
        self._resume_point = resume
        self._count = len(keys_of_epoch(0))
        self.epoch = 0
        self.shuffle = False
        self.drop_last = False

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        # A generator, so the position is read at the first batch: Lightning may call iter() before it restores.
        epoch, done = self._resume_point.position or (self.epoch, 0)
        self._resume_point.position = None
        yield from self._keys_of_epoch(epoch)[done:]


class ResumableLoader(DataLoader):
    """Has the two methods by which Lightning knows a resumable loader.

    The position is the datamodule's to keep, because Lightning loses a loader's own state once a scheduler has asked
    for the number of steps.
    """

    def __iter__(self) -> Iterator:  # type: ignore[override]
        # A generator, because workers would ask the sampler at once, before the position is restored.
        yield from super().__iter__()

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass
