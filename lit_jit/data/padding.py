"""Collates the columns of a `datasets` batch for `HFDatasetDataModule`."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Columns = dict[str, list]
Collated = TypeVar("Collated")
_IGNORED_LABEL = -100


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
