"""Builds a batch of a TensorDataset, or of a Subset of one, with one indexing of each tensor."""

import itertools
import time
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from lit_jit.jit.compat.loaders import Handover, fetcher_of, stacks_tensors

_COMPARED = 3  # batches
clock = time.perf_counter


def why_not_batched(loader: DataLoader) -> str | None:
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset:
        return "the data set is no plain TensorDataset, or Subset of one"
    if loader.batch_sampler is None or not stacks_tensors(loader.collate_fn):
        return "the DataLoader has a collate_fn of its own, or no batch_size"
    if not all(map(_is_plain, dataset.tensors)):
        return "the data set's tensors are sparse, of a subclass, or need gradients"
    return None


def _is_plain(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad


def _indexed(dataset: object, keys: list) -> list[Tensor]:
    """The data set is read afresh for each batch, so that any change to it shows."""
    while type(dataset) is Subset:
        indices = dataset.indices
        is_array = isinstance(indices, Tensor | np.ndarray)
        keys = indices[keys].tolist() if is_array else [indices[key] for key in keys]  # type: ignore[call-overload]
        dataset = dataset.dataset
    assert type(dataset) is TensorDataset
    rows = torch.from_numpy(np.array(keys))
    return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]


class BatchedFetch:
    """Serves one position among a stage's loaders. Each pass's first batch is the user's own.

    The first few batches of a data set are built both ways and compared, layout included.

    Attributes:
        why_not: Once it is set, the user's own iterator has the rest.
    """

    def __init__(self) -> None:
        self.why_not: str | None = None
        self.saved_seconds = 0.0
        self._dataset: object = None
        self._plain_seconds: list[float] = []

    def batches(self, loader: DataLoader, own: Iterator) -> Iterator[object]:
        if loader.dataset is not self._dataset:
            self._dataset = loader.dataset
            self._plain_seconds = []
        return self._batches(loader, own, Handover(own))

    def _batches(self, loader: DataLoader, own: Iterator, handover: Handover) -> Iterator[object]:
        """The sampler is read at the moments at which the user's own iterator would read it: once for each batch."""
        pending: deque = deque()
        while True:
            pending.extend(itertools.islice(handover.keys, 1))
            if handover.backlog:
                yield next(own)
                continue
            batch = self._fetch(loader, pending[0]) if pending and not self.why_not else None
            if batch is None:
                break
            pending.popleft()
            yield [tensor.pin_memory() for tensor in batch] if handover.pins else batch
        handover.give_back(pending)
        yield from own

    def _fetch(self, loader: DataLoader, keys: list) -> list[Tensor] | None:
        start = clock()
        try:
            batch = _indexed(loader.dataset, keys)
        except Exception:  # such as a negative index, or one for which the user's own loader has the error
            return None
        if len(self._plain_seconds) < _COMPARED:
            plain_start = clock()
            plain = fetcher_of(loader)(keys)
            self._plain_seconds.append(clock() - plain_start)
            if not all(map(_is_same, batch, plain)):  # type: ignore[call-overload]
                self.why_not = "one indexing lays the batch out otherwise"
                return None
        self.saved_seconds += min(self._plain_seconds) / max(loader.num_workers, 1) - (clock() - start)
        return batch


def _is_same(ours: Tensor, plain: Tensor) -> bool:
    if (ours.shape, ours.stride(), ours.dtype) != (plain.shape, plain.stride(), plain.dtype):
        return False
    return bool(((ours == plain) | (ours != ours)).all())  # NaN is the same as NaN here
