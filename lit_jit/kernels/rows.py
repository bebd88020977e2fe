"""`table[rows]` and its backward pass, a whole row at a time. torch's general indexing moves single numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_jit.kernels.override import Kernel, Override

Indices = Sequence[Tensor | None]

_LEAST_ELEMENTS = 2**14
_LEAST_WIDTH = 8
_TYPES = (torch.float32, torch.float64)  # `index_add_` adds 16-bit numbers in another precision


def fast_rows() -> Override:
    return Override({"index.Tensor": _pick, "_index_put_impl_": _put})


def _rows(table: Tensor, indices: Indices) -> Tensor | None:
    """None for any other kind of indexing, and for rows that are negative or missing."""
    rows = indices[0] if len(indices) == 1 else None
    if rows is None or rows.dtype != torch.int64 or not rows.is_contiguous() or not rows.dim():
        return None
    if table.dtype not in _TYPES or not table.numel() or not table.dim() or not table.is_contiguous():
        return None
    width = table.numel() // len(table)
    if width < _LEAST_WIDTH or width * rows.numel() < _LEAST_ELEMENTS:
        return None
    lowest, highest = rows.aminmax()
    return rows if int(lowest) >= 0 and int(highest) < len(table) else None


def _pick(original: Kernel, table: Tensor, indices: Indices) -> Tensor:
    rows = _rows(table, indices)
    if rows is None:
        return original(table, indices)
    picked = table.new_empty(*rows.shape, *table.shape[1:])
    torch.index_select(table, 0, rows.view(-1), out=picked.flatten(0, rows.dim() - 1))
    return picked


def _put(
    original: Kernel, table: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    rows = _rows(table, indices) if accumulate and values.dtype == table.dtype else None
    is_apart = values.untyped_storage().data_ptr() != table.untyped_storage().data_ptr()
    if rows is None or not is_apart or values.shape != rows.shape + table.shape[1:]:
        return original(table, indices, values, accumulate, unsafe)
    return table.index_add_(0, rows.view(-1), values.flatten(0, rows.dim() - 1))
