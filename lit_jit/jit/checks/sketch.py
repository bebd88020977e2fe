"""A few thousand numbers that stand for a tensor, so that a check need not keep the results of its runs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_jit.tolerances import distance

_WIDTH = 251  # a prime, so that one channel's values spread over all columns
_SUMS = 8  # in a single one, an error that all rows share could cancel
_WHOLE = 2**14
_ROWS_AT_ONCE = 4096
_HUGE = 1e15  # such as a mask's lowest float, whose square would overflow


class Sketch(NamedTuple):
    """A small tensor's values, or a large one's rows added up with random signs, which keeps norms and distances."""

    shape: torch.Size
    values: Tensor
    norm: float
    not_finite: int  # such elements count as 0 in the values

    def apart(self, other: "Sketch", size: float) -> float:
        return distance(self.values, other.values, size)


def sketch_of(tensor: Tensor) -> Sketch:
    flat = tensor.detach().to_dense().reshape(-1)
    values = _folded(flat)
    norm = float(values.norm())
    if math.isfinite(norm) and norm < _HUGE:
        return Sketch(tensor.shape, values, norm, 0)
    finite = _widened(flat).nan_to_num(0, 0, 0)
    values = _folded(finite if finite.is_complex() else finite.clamp_(-_HUGE, _HUGE))
    return Sketch(tensor.shape, values, float(values.norm()), int((~flat.isfinite()).count_nonzero()))


def _folded(flat: Tensor) -> Tensor:
    if len(flat) <= _WHOLE:
        return _widened(flat).clone()
    rows = len(flat) // _WIDTH
    rest = _widened(flat[rows * _WIDTH :])
    generator = torch.Generator().manual_seed(0)
    signs = (2 * torch.randint(2, (rows, _SUMS), generator=generator, device="cpu").to(rest) - 1) / math.sqrt(_SUMS)
    parts = zip(signs.split(_ROWS_AT_ONCE), flat[: rows * _WIDTH].view(rows, _WIDTH).split(_ROWS_AT_ONCE), strict=True)
    return torch.cat([torch.stack([some.T @ _widened(part) for some, part in parts]).sum(0).flatten(), rest])


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 or tensor.is_complex() else tensor.float()
