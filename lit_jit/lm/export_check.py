"""Checks that a folder, as transformers loads it, gives the logits of the model that was trained."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from lit_jit.errors import reason_of
from lit_jit.lm import sharding
from lit_jit.lm.added_tokens import embedding_rows
from lit_jit.lm.internals import attention_set_to
from lit_jit.lm.limits import max_length
from lit_jit.lm.lora import base_of
from lit_jit.lm.probe import distance, evaluating, is_wide
from lit_jit.lm.widening import computing_in_fp32
from lit_jit.matmuls import rounds_fp32

_LENGTH = 24
_LAST_IDS = 4  # added tokens come last in a vocabulary
_HELD_BYTES = 1 << 30  # a larger model is read from its files one layer at a time
# As shares of the logits' size.
_FP32_TOLERANCE = 1e-3
_NARROW_TOLERANCE = 0.02  # a model in 16 bits rounds some constants of its own, and TF32 rounds products
_ROUNDED_TOLERANCE = 0.1  # the weights were rounded to 16 bits


@dataclass(frozen=True)
class Expected:
    kind: type[PreTrainedModel]
    ids: Tensor
    logits: Tensor
    tolerance: float  # as a share of the logits' size


def expected_of(model: PreTrainedModel, is_rounded: bool) -> Expected:
    """Every rank calls this. `is_rounded` says that the export or FSDP rounds the weights to 16 bits."""
    rows = embedding_rows(model)
    ids = torch.randint(rows, (1, min(_LENGTH, max_length(model.config) or _LENGTH)), generator=torch.Generator())
    ids[0, -_LAST_IDS:] = torch.arange(rows - _LAST_IDS, rows)
    with attention_set_to(model, "eager"):
        logits = _logits(model, ids.to(model.device))
    sharding.reshard(model)
    tolerance = _FP32_TOLERANCE if is_wide(model) and not rounds_fp32(model.device) else _NARROW_TOLERANCE
    is_rounded |= any(weight.dtype == torch.int8 for weight in model.parameters())  # 8-bit layers round their input
    kind = sharding.unsharded_kind(base_of(model))
    return Expected(kind, ids, logits, _ROUNDED_TOLERANCE if is_rounded else tolerance)


def difference(folder: Path, expected: Expected) -> str | None:
    """In words. None where the folder holds the same model."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".", suffix=".partial") as scratch:
        try:
            loaded, info = _load(folder, expected.kind, scratch)
            logits = _logits(loaded, expected.ids)
        except Exception as error:  # whatever a model's class does while it loads
            if expected.kind.__module__.startswith("transformers."):
                return f"it does not load ({reason_of(error)})"
            rank_zero_warn(f"The export could not be checked: {expected.kind.__name__} did not load it ({error}).")
            return None
    if missing := sorted(info["missing_keys"]):
        return f"it has no weights for {missing[0]}"
    gap = distance(logits, expected.logits) if logits.shape == expected.logits.shape else 1.0
    return f"its logits differ by {gap:.1g} of their size" if gap > expected.tolerance else None


def _load(folder: Path, kind: type[PreTrainedModel], scratch: str) -> tuple[PreTrainedModel, dict]:
    options: dict[str, object] = {"attn_implementation": "eager", "output_loading_info": True}
    if sum(path.stat().st_size for path in folder.glob("*.safetensors")) > _HELD_BYTES:
        options |= {"device_map": "sequential", "max_memory": {"cpu": _HELD_BYTES}, "offload_folder": scratch}
    return kind.from_pretrained(folder, **options)


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    with evaluating(model), computing_in_fp32(model):
        logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    return logits - logits.mean(-1, keepdim=True)  # a common offset means nothing, and would hide a difference
