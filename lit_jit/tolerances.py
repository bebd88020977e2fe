"""How far a result may lie from its reference. Every check in the package uses this measure and this table."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    """The largest `distance` that passes, in full precision and where 16 bits or TF32 round the results."""

    full: float
    rounded: float

    def of(self, is_rounded: bool) -> float:
        return self.rounded if is_rounded else self.full


COMPILED = Tolerance(2e-3, 3e-2)  # compiled code, another layout or a fused update, against the eager one
MATMUL = 1e-4  # one library's fp32 product against another's
KERNEL = Tolerance(5e-3, 3e-2)  # one attention kernel against another. The first leaves room for TF32.
PACKING = Tolerance(1e-4, 5e-2)  # the logits of packed rows against those of separate examples
EXPORT = Tolerance(1e-3, 2e-2)  # an export's logits against the model's, which in 16 bits rounds some constants
ROUNDED_EXPORT = 0.1  # the same, where the export rounds the weights


def distance(actual: Tensor, expected: Tensor, size: float | None = None) -> float:
    """The norm of the difference, as a share of `size` or else of the expected norm. It is infinite for a NaN."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    size = float(expected.detach().to(wide).norm()) if size is None else size
    share = (actual.detach().to(wide) - expected.detach().to(wide)).norm() / max(size, 1e-30)
    return float(share.nan_to_num(torch.inf, torch.inf))


def rounds_fp32(device: torch.device, convolutions: bool = False) -> bool:
    """Whether torch is set to compute fp32 in fewer bits.

    `fp32_precision` reflects the older switches too. Those raise once someone has used this one.
    """
    backends = torch.backends
    if device.type == "cuda":
        settings = [backends.cuda.matmul, *([backends.cudnn.conv] if convolutions else [])]  # type: ignore[attr-defined]
        return any(setting.fp32_precision == "tf32" for setting in settings)
    settings = [backends.mkldnn.matmul, *([backends.mkldnn.conv] if convolutions else [])]  # type: ignore[attr-defined]
    return device.type == "cpu" and any(setting.fp32_precision == "bf16" for setting in settings)
