"""The general datamodule: any `datasets` table, as padded tensors for the user's own `training_step`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.errors import DataError
from lit_jit.data.order import OrderedDataModule, refuse_changes
from lit_jit.data.sources.split import SPLIT_NAMES, table_digest
from lit_jit.data.sources.tables import TableSource, bare_name, load_tables

Columns = dict[str, list]
Collated = TypeVar("Collated")
_IGNORED_LABEL = -100


class HFDatasetDataModule(OrderedDataModule):
    """Batches are dicts of right-padded tensors: `labels` with -100, masks with 0, the rest with `pad_token_id`.

    Args:
        path_or_dataset: A hub id, a path, a `Dataset` or a `DatasetDict`.
        split: One split or a list of them, such as `"train[:100]"`.
        collate_fn: Takes a list of rows, in place of the padding.
        seq_length: Longer rows are kept, with one warning.
        use_dist_sampler: Reshuffle the training rows each epoch, as a DistributedSampler does. Sharding is always on.
        pad_seq_len_divisible: Pad to a multiple of this, to give the compiler fewer shapes.
    """

    def __init__(
        self,
        path_or_dataset: TableSource,
        split: str | Sequence[str] | None = None,
        collate_fn: Callable | None = None,
        num_workers: int = 0,
        pin_memory: bool = True,
        persistent_workers: bool = True,
        seq_length: int = 1024,
        micro_batch_size: int = 2,
        pad_token_id: int = 0,
        use_dist_sampler: bool = False,
        train_aliases: Sequence[str] = SPLIT_NAMES["train"],
        test_aliases: Sequence[str] = SPLIT_NAMES["test"],
        val_aliases: Sequence[str] = SPLIT_NAMES["val"],
        pad_seq_len_divisible: int | None = None,
        **load_dataset_kwargs: object,
    ) -> None:
        super().__init__()
        if micro_batch_size < 1:
            raise DataError(f"micro_batch_size is {micro_batch_size}. Give a whole number from 1 up.")
        if not isinstance(pad_token_id, int):
            raise DataError(f"pad_token_id is {pad_token_id!r}. For a tokenizer with no pad token, give its EOS id.")
        self.collate_fn = collate_fn
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.persistent_workers = persistent_workers
        self.seq_length = seq_length
        self.micro_batch_size = micro_batch_size
        self.pad_token_id = pad_token_id
        self.pad_seq_len_divisible = pad_seq_len_divisible
        self.use_dist_sampler = use_dist_sampler
        aliases = {"train": train_aliases, "val": val_aliases, "test": test_aliases}
        self._roles = {name: role for role, names in aliases.items() for name in names}
        self._roles |= {role: role for role in aliases}
        self._splits: dict[str, datasets.Dataset] = {}
        self._has_warned = False
        self._checksummed: datasets.Dataset | None = None
        self._checksum = ""
        for name, dataset in load_tables(path_or_dataset, split, load_dataset_kwargs):
            role = self._role(name)
            if role in self._splits:
                raise DataError(
                    f"Two splits would both be the {role} data. Choose one with split=, or join them with '+'."
                )
            self._splits[role] = dataset

    @classmethod
    def from_dict(
        cls,
        dataset_dict: Mapping[str, Sequence],
        split: str = "train",
        **options: Any,  # noqa: ANN401  (the constructor's)
    ) -> "HFDatasetDataModule":
        """From a dict of columns."""
        return cls(datasets.Dataset.from_dict(dataset_dict), split, **options)

    @property
    def train(self) -> datasets.Dataset | None:
        return self._splits.get("train")

    @property
    def val(self) -> datasets.Dataset | None:
        return self._splits.get("val")

    @property
    def test(self) -> datasets.Dataset | None:
        return self._splits.get("test")

    def map(self, function: Callable, split_names: str | Sequence[str] | None = None, **kwargs: object) -> None:
        """`Dataset.map`, in place, on each split or on the named ones."""
        names = [split_names] if isinstance(split_names, str) else split_names
        roles = self._splits if names is None else [self._role(name) for name in names]
        self._splits |= {role: self._splits[role].map(function, **kwargs) for role in roles if role in self._splits}

    @override
    def train_dataloader(self) -> DataLoader:
        if not self.train:
            raise DataError("The train split is empty or absent. Check split=, or name the split in train_aliases.")
        return self._loader_for("train")

    @override
    def val_dataloader(self) -> DataLoader | list:
        return self._loader_for("val") if self.val else []

    @override
    def test_dataloader(self) -> DataLoader | list:
        return self._loader_for("test") if self.test else []

    @override
    def state_dict(self) -> dict:
        state = super().state_dict()
        if state["batches_done"]:  # mid-epoch, the rest must fit the batches that are done
            state["settings"] = self._settings()
        return state

    @override
    def load_state_dict(self, state_dict: dict) -> None:
        super().load_state_dict(state_dict)
        if self._resume_point.position and "settings" in state_dict:
            refuse_changes(state_dict["settings"], self._settings())

    def _settings(self) -> formats.Settings:
        if self._checksummed is not self.train:
            self._checksummed = self.train
            self._checksum = table_digest(self.train)[:16]
        return {
            "micro_batch_size": self.micro_batch_size,
            "use_dist_sampler": self.use_dist_sampler,
            "devices": self._trainer_ranks,
            formats.DATA_CHECKSUM_KEY: self._checksum,
        }

    def _role(self, name: str) -> str:
        bare = bare_name(name)
        if bare not in self._roles:
            raise DataError(
                f"The split {bare!r} is none of {', '.join(self._roles)}. "
                "Leave it out with split=, or add it to train_aliases, val_aliases or test_aliases."
            )
        return self._roles[bare]

    def _loader_for(self, role: str) -> DataLoader:
        dataset = self._splits[role]
        self._warn_of_long_rows(dataset, role)
        training = role == "train"
        rows_of_epoch = partial(
            deal,
            count=len(dataset),
            batch_size=self.micro_batch_size,
            rank=self._trainer_rank,
            ranks=self._trainer_ranks,
            shuffle=training and self.use_dist_sampler,
        )
        collate = partial(pad_columns, pad_id=self.pad_token_id, multiple=self.pad_seq_len_divisible or 1)
        if self.collate_fn:
            collate = partial(collate_rows, collate=self.collate_fn)
        return self._loader(
            dataset,
            rows_of_epoch,
            collate,
            training=training,
            pin_memory=self.pin_memory,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
        )

    def _warn_of_long_rows(self, dataset: datasets.Dataset, role: str) -> None:
        if self._has_warned:
            return
        longest = _longest_list(dataset)
        if longest > self.seq_length:
            self._has_warned = True
            rank_zero_warn(
                f"A {role} row has {longest} tokens, more than seq_length={self.seq_length}. "
                "Long rows are kept whole; shorten them in map(), or raise seq_length."
            )


def deal(epoch: int, *, count: int, batch_size: int, rank: int, ranks: int, shuffle: bool) -> list[list[int]]:
    """Every rank gets as many batches, none empty, and every row is used once."""
    if count < ranks:
        raise DataError(f"A split has {count} row(s) for {ranks} devices. Add rows, or use fewer devices.")
    order = np.random.default_rng(epoch).permutation(count) if shuffle else np.arange(count)
    step_size = batch_size * ranks
    cuts = [cut for cut in range(step_size, count, step_size) if count - cut >= ranks]
    return [np.array_split(rows, ranks)[rank].tolist() for rows in np.split(order, cuts)]


def _longest_list(dataset: datasets.Dataset) -> int:
    names = [field.name for field in dataset.data.schema if isinstance(field.type, pa.ListType | pa.LargeListType)]
    if not names:
        return 0
    longest = 0
    for table in dataset.with_format("arrow", columns=names).iter(10_000):
        for name in names:
            longest = max(longest, pc.max(pc.list_value_length(table[name])).as_py() or 0)
    return longest


def collate_rows(columns: Columns, collate: Callable[[list[dict]], Collated]) -> Collated:
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return collate(rows)


def pad_columns(columns: Columns, pad_id: int, multiple: int) -> dict[str, Tensor | list]:
    return {name: _pad(name, values, pad_id, multiple) for name, values in columns.items()}


def _pad(name: str, values: list, pad_id: int, multiple: int) -> Tensor | list:
    try:
        rows = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError):  # text and records stay as they are
        return list(values)
    if rows[0].dim() == 0:
        return torch.stack(rows)
    dtype = next((row.dtype for row in rows if row.numel()), torch.long)
    length = max(map(len, rows))
    if rows[0].dim() == 1:
        length = math.ceil(length / multiple) * multiple
    padded = torch.full((len(rows), length, *rows[0].shape[1:]), _filler(name, dtype, pad_id), dtype=dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _filler(name: str, dtype: torch.dtype, pad_id: int) -> int:
    if name == "labels":
        return _IGNORED_LABEL
    if "mask" in name or name in ("position_ids", "token_type_ids") or dtype.is_floating_point:
        return 0
    return pad_id
