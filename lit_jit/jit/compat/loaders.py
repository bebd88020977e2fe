"""The private names of torch's DataLoader that feeding uses. Where one has moved, only that option ends."""

# ruff: noqa: SLF001

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, _utils, dataloader


def why_not_torchs_own(loader: object, iterator: object) -> str | None:
    """None if its batches are what its sampler's keys give."""
    kinds = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
    if not isinstance(loader, DataLoader) or type(iterator) not in kinds:
        return "the batches do not come straight from one of torch's DataLoaders"
    if isinstance(loader.dataset, IterableDataset):
        return "the data set is iterable, so it cannot be told which examples to read"
    if any(hasattr(part, "state_dict") for part in (loader, loader.sampler, loader.batch_sampler)):
        return "the loader or its sampler saves its own position"
    return None


def stacks_tensors(collate: object) -> bool:
    """Users may register another function for tensors."""
    plain = _utils.collate
    return collate is plain.default_collate and plain.default_collate_fn_map.get(Tensor) is plain.collate_tensor_fn


def fetcher_of(loader: DataLoader) -> Callable[[object], object]:
    """Turns one key of its sampler into a batch, in the calling process."""
    is_batched = loader.batch_sampler is not None
    return _utils.fetch._MapDatasetFetcher(loader.dataset, is_batched, loader.collate_fn, loader.drop_last).fetch


def seed_of(iterator: Iterator) -> int:
    """The one that it drew for its workers."""
    return int(iterator._base_seed)  # type: ignore[attr-defined]


def lookahead(iterator: Iterator) -> int:
    """How many keys it reads beyond the batch that it delivers. A sampler may draw random numbers for each."""
    if not isinstance(iterator, dataloader._MultiProcessingDataLoaderIter):
        return 0
    return (iterator._prefetch_factor or 0) * iterator._num_workers


class Handover:
    """Takes the keys that one of torch's iterators has not used yet, and can give them back.

    The user's loader has made that iterator, so it has drawn the same random numbers as in any other run.

    Attributes:
        keys: The rest of what its sampler yields.
        count: How many those are, if the sampler says.
    """

    def __init__(self, iterator: Iterator) -> None:
        assert isinstance(iterator, dataloader._BaseDataLoaderIter)
        self._iterator = iterator
        self.pins = bool(iterator._pin_memory)
        self.done = iterator._num_yielded + self.backlog
        try:
            self.count: float = len(iterator) - self.done
        except TypeError:
            self.count = math.inf
        self.keys = map(_kept, iterator._sampler_iter)
        iterator._sampler_iter = iter(())

    @property
    def backlog(self) -> int:
        """Batches that its own workers have been asked for. They come before the first of `keys`."""
        has_workers = isinstance(self._iterator, dataloader._MultiProcessingDataLoaderIter)
        return len(self._iterator._task_info) if has_workers else 0  # type: ignore[attr-defined]

    def count_as_delivered(self) -> None:
        self._iterator._num_yielded += 1

    def give_back(self, unused: Iterable[object] = ()) -> None:
        iterator = self._iterator
        iterator._sampler_iter = itertools.chain(unused, self.keys)
        for _ in range(lookahead(iterator) - self.backlog):
            iterator._try_put_index()  # type: ignore[attr-defined]


def _kept(key: object) -> object:
    """A batch sampler may use its list again."""
    return copy.copy(key) if isinstance(key, list | np.ndarray) else key


def report_deaths_at_the_next_batch(iterator: Iterator) -> None:
    """torch would raise from a signal handler, in the middle of whatever the step is doing."""
    assert isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
    if iterator._worker_pids_set:
        _utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def stop_workers(iterator: Iterator) -> None:
    assert isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
    iterator._shutdown_workers()
