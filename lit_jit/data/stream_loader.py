"""The loader of a stream, which remembers the place after each of its latest batches."""

from collections import deque
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lit_jit.data.batch import Batch
from lit_jit.data.errors import DataError
from lit_jit.data.order import ResumableLoader
from lit_jit.data.stream import Place, StreamBatches

_MOST_AHEAD = 8  # batches that Lightning may have fetched before it trains on them


class Places:
    """The datamodule keeps this, because Lightning may ask for a new loader in each epoch."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, resumed: Place | None = None) -> None:
        self._resumed = resumed
        self._latest: deque[Place] = deque([resumed] if resumed else [], _MOST_AHEAD)

    def start_of(self, epoch: int) -> Place:
        """Lightning may start a loader several times, also before it has restored its own count of epochs."""
        return self._resumed if self._resumed and epoch <= self._resumed.epoch else Place(epoch)

    def add(self, place: Place) -> None:
        self._latest.append(place)

    def after(self, epoch: int, batches: int) -> Place:
        known = (place for place in self._latest if (place.epoch, place.batches_done) == (epoch, batches))
        return next(known, Place(epoch))


def check_same_on_ranks(checksum: str, trainer: Trainer) -> None:
    """Ranks with streams of their own would end at different steps, and wait for each other for ever."""
    checksums = [checksum] * trainer.world_size
    if trainer.world_size > 1 and torch.distributed.is_initialized():  # `finetune` also asks before they start
        torch.distributed.all_gather_object(checksums, checksum)
    if len(set(checksums)) > 1:
        raise DataError(
            "The ranks read different streams. Give each the same one, with a fixed seed and without "
            "split_dataset_by_node. lit_jit deals its examples out."
        )


def _as_is(item: tuple[Batch, Place]) -> tuple[Batch, Place]:
    return item


class StreamLoader(ResumableLoader):
    def __init__(self, batches: StreamBatches, places: Places, trainer: Trainer | None, prefetches: bool) -> None:
        super().__init__(
            batches,
            batch_size=None,
            collate_fn=_as_is,  # type: ignore[arg-type]
            generator=torch.Generator(),  # or the loader would draw on the random state that dropout uses
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            num_workers=int(prefetches),
            multiprocessing_context="fork" if prefetches else None,
        )
        self._batches = batches
        self._places = places
        self._owner = trainer

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self._batches.start = self._places.start_of(self._owner.current_epoch if self._owner else 0)
        for batch, place in DataLoader.__iter__(self):
            self._places.add(place)
            yield batch
