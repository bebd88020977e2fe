"""The general datamodule: any `datasets` table, as padded tensors for the user's own `training_step`."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.utils.data import DataLoader
from typing_extensions import override

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.order import OrderedDataModule, refuse_changes
from lit_jit.data.source import SPLIT_NAMES, load_from_hub, load_saved, table_digest

_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".txt": "text"}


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
        path_or_dataset: Any,
        split: str | Sequence[str] | None = None,
        collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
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
        **load_dataset_kwargs: Any,
    ) -> None:
        super().__init__()
        if micro_batch_size < 1:
            raise DataError(f"micro_batch_size is {micro_batch_size}. Give a whole number from 1 up.")
        if not isinstance(pad_token_id, int):
            raise DataError(f"pad_token_id is {pad_token_id!r}. For a tokenizer with no pad token, give its EOS id.")
        self.collate_fn, self.seq_length, self.micro_batch_size = collate_fn, seq_length, micro_batch_size
        self.num_workers, self.pin_memory, self.persistent_workers = num_workers, pin_memory, persistent_workers
        self.pad_token_id, self.pad_seq_len_divisible = pad_token_id, pad_seq_len_divisible
        self.use_dist_sampler = use_dist_sampler
        self._roles = dict.fromkeys(train_aliases, "train") | dict.fromkeys(val_aliases, "val")
        self._roles |= dict.fromkeys(test_aliases, "test") | {role: role for role in SPLIT_NAMES}
        self._splits: dict[str, datasets.Dataset] = {}
        self._warned = False
        self._checksum: tuple[Any, Any] = (None, None)
        for name, dataset in _load(path_or_dataset, split, load_dataset_kwargs):
            role = self._role(name)
            if role in self._splits:
                raise DataError(
                    f"Two splits would both be the {role} data. Choose one with split=, or join them with '+'."
                )
            self._splits[role] = dataset

    @classmethod
    def from_dict(cls, dataset_dict: Mapping[str, Any], split: str = "train", **options: Any) -> "HFDatasetDataModule":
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

    def map(self, function: Callable[..., Any], split_names: str | Sequence[str] | None = None, **kwargs: Any) -> None:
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
    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | ({"settings": self._settings()} if state["batches_done"] else {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._resume_at and "settings" in state_dict:  # mid-epoch, the rest must fit the batches that are done
            refuse_changes(state_dict["settings"], self._settings())

    def _settings(self) -> dict[str, Any]:
        if self._checksum[0] is not self.train:
            self._checksum = (self.train, table_digest(self.train)[:16])
        settings = {"micro_batch_size": self.micro_batch_size, "use_dist_sampler": self.use_dist_sampler}
        return settings | {"devices": self._place[1], "the checksum of the training data": self._checksum[1]}

    def _role(self, name: str) -> str:
        bare = re.split(r"[\[+]", name)[0].strip()
        if bare not in self._roles:
            raise DataError(
                f"The split {bare!r} is none of {', '.join(self._roles)}. "
                "Leave it out with split=, or add it to train_aliases, val_aliases or test_aliases."
            )
        return self._roles[bare]

    def _loader_for(self, role: str) -> DataLoader:
        dataset = self._splits[role]
        self._check_lengths(dataset, role)
        training = role == "train"
        shuffle = training and self.use_dist_sampler
        plan = partial(_deal, count=len(dataset), size=self.micro_batch_size, place=self._place, shuffle=shuffle)
        collate = partial(_pad, pad_id=self.pad_token_id, multiple=self.pad_seq_len_divisible or 1)
        if self.collate_fn:
            collate = partial(_by_rows, collate=self.collate_fn)
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        options = {"num_workers": self.num_workers, "pin_memory": self.pin_memory and on_gpu}
        options["persistent_workers"] = self.persistent_workers and self.num_workers > 0
        return self._loader(dataset, plan, training, collate, **options)

    def _check_lengths(self, dataset: datasets.Dataset, role: str) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc

        lists = [
            field.name
            for field in dataset.data.schema
            if pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
        ]
        tables = dataset.with_format("arrow", columns=lists).iter(10_000) if lists and not self._warned else ()
        longest = max((pc.max(pc.list_value_length(t[name])).as_py() or 0 for t in tables for name in lists), default=0)
        if longest > self.seq_length:
            self._warned = True
            rank_zero_warn(
                f"A {role} row has {longest} tokens, more than seq_length={self.seq_length}. "
                "Long rows are kept whole; shorten them in map(), or raise seq_length."
            )


def _load(source: Any, split: str | Sequence[str] | None, options: dict[str, Any]) -> list[tuple[str, Any]]:
    names = [split] if isinstance(split, str) else list(split or [])
    if options.get("streaming"):
        raise DataError("Streaming data sets are not supported. Leave out streaming=True.")
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not (path / "state.json").exists() and not (path / "dataset_dict.json").exists():
            loaded = _load_dataset(source, options | {"split": names or None})
            return list(zip(names, loaded, strict=True)) if names else list(loaded.items())
        source = load_saved(path)
    elif options:
        raise DataError(f"{', '.join(options)} is for load_dataset, but the data is loaded already. Remove it.")
    if isinstance(source, datasets.Dataset):
        if len(names) > 1:
            raise DataError("One Dataset is one split. Give a DatasetDict for several.")
        names = names or ["train"]
        source = {re.split(r"[\[+]", names[0])[0]: source}
    if not isinstance(source, Mapping) or not all(isinstance(item, datasets.Dataset) for item in source.values()):
        raise DataError(f"The data is a {type(source).__name__}. Give a path, a hub id, a Dataset or a DatasetDict.")
    return [(name, _slice(source, name)) for name in names] if names else list(source.items())


def _load_dataset(source: Any, options: dict[str, Any]) -> Any:
    path = Path(source)
    if not path.exists() and "data_files" not in options and "data_dir" not in options:
        return load_from_hub(source, **options)
    if path.is_file():
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix not in _BUILDERS:
            raise DataError(f"{path} has an unknown format. Use one of {', '.join(_BUILDERS)}.")
        # `datasets` knows a file by its date, which an edit can leave unchanged.
        defaults = {"download_mode": "force_redownload"} | ({"sep": "\t"} if suffix == ".tsv" else {})
        source, options = _BUILDERS[suffix], defaults | {"data_files": glob.escape(str(path))} | options
    try:
        return datasets.load_dataset(str(source), **options)
    except FileNotFoundError as error:
        raise MissingSourceError(f"{path}: {error}. Check the path.") from None
    except (ValueError, StopIteration, datasets.exceptions.DatasetsError) as error:
        raise DataError(f"{path} did not load: {error.__cause__ or error}. Check the file and split=.") from None


def _slice(splits: Mapping[str, datasets.Dataset], spec: str) -> datasets.Dataset:
    """`"train[:100]+test[:10%]"`, which `datasets` applies only while loading."""
    try:
        parts = datasets.ReadInstruction.from_spec(spec).to_absolute({name: len(d) for name, d in splits.items()})
    except ValueError as error:
        raise DataError(f"split={spec!r} does not fit this data: {error}") from None
    return datasets.concatenate_datasets([splits[part.splitname].select(range(part.from_, part.to)) for part in parts])


def _deal(epoch: int, *, count: int, size: int, place: tuple[int, int], shuffle: bool) -> list[list[int]]:
    """Every rank gets as many batches, none empty, and every row is used once."""
    rank, ranks = place
    if count < ranks:
        raise DataError(f"A split has {count} row(s) for {ranks} devices. Add rows, or use fewer devices.")
    order = np.random.default_rng(epoch).permutation(count) if shuffle else np.arange(count)
    cuts = [cut for cut in range(size * ranks, count, size * ranks) if count - cut >= ranks]
    return [np.array_split(rows, ranks)[rank].tolist() for rows in np.split(order, cuts)]


def _by_rows(columns: dict[str, Any], collate: Callable[[list[dict[str, Any]]], Any]) -> Any:
    return collate([dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)])


def _pad(columns: dict[str, Any], pad_id: int, multiple: int) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, values in columns.items():
        try:
            rows = [torch.as_tensor(value) for value in values]
        except (TypeError, ValueError, RuntimeError):  # text and records stay as they are
            batch[name] = list(values)
            continue
        if rows[0].dim() == 0:
            batch[name] = torch.stack(rows)
            continue
        dtype = next((row.dtype for row in rows if row.numel()), torch.long)
        zero = "mask" in name or name in ("position_ids", "token_type_ids") or dtype.is_floating_point
        fill = -100 if name == "labels" else 0 if zero else pad_id
        width = -(-max(map(len, rows)) // multiple) * multiple if rows[0].dim() == 1 else max(map(len, rows))
        batch[name] = torch.full((len(rows), width, *rows[0].shape[1:]), fill, dtype=dtype)
        for target, row in zip(batch[name], rows, strict=True):
            target[: len(row)] = row
    return batch
