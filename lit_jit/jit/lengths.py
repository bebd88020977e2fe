"""Foresees from one batch that its length will vary. Dynamo finds out at the second length, and compiles twice."""

from collections.abc import Mapping

from torch import Tensor

# Collators round the longest row up to a multiple of 8 or 16. More padding than that on every row is a fixed length.
_ROUNDING = 16
# A fixed length is usually a multiple of this, and truncation fills several rows. A miss only costs the second compile.
_ROUND = 64


def varying_length(batch: object) -> int | None:
    """The width of a batch that is padded to its longest row."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not mask.numel():
        return None
    lengths = mask.count_nonzero(1).tolist()
    width = mask.shape[1]
    if width % _ROUND == 0 or lengths.count(width) > 1:
        return None
    return width if min(lengths) < width < max(lengths) + _ROUNDING else None
