"""The attention kernel of one run: chosen, checked on the device, and replaced if it fails."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from lit_jit.data.batch import Batch
from lit_jit.errors import reason_of
from lit_jit.lm.attention.choice import PLAIN, choose_kernel, sdpa_backends
from lit_jit.lm.attention.function import rehearse
from lit_jit.lm.attention.tree import Tree

_FALLBACKS = {"flex": "sdpa", "tiled": "sdpa", "sdpa": PLAIN}
_DROPOUTS = ("attention_dropout", "attn_pdrop")
_PARTS = ("output", "query gradient", "key gradient", "value gradient")
_HALF_TOLERANCE = 0.03  # as shares of a part's size
_FP32_TOLERANCE = 0.005  # TF32 included


def checks_on(device: torch.device) -> bool:
    """The tests cover a CPU's kernels. Those of other devices depend on the card and its libraries."""
    return device.type != "cpu"


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    device = model.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return next(weight.dtype for weight in model.parameters() if weight.is_floating_point())


@dataclass
class Kernels:
    setting: str  # the user's
    failed: set[str] = field(default_factory=set)
    _checked: set[tuple] = field(default_factory=set)

    def choose(self, batch: Batch, trial: str | None, trainer: Trainer | None) -> str:
        ids = batch["input_ids"]
        kernel = "sdpa"  # padded rows go through the model's own attention
        if "ends" in batch:
            kernel = trial or choose_kernel(self.setting, ids.device, ids.shape[1], trainer)
        while kernel in self.failed:
            kernel = _FALLBACKS[kernel]
        return kernel

    def check(self, model: PreTrainedModel, batch: Batch, windows: set[int], trainer: Trainer | None) -> None:
        """Compares the chosen kernel with the plain formula in fp32, on the batch's first row."""
        dtype = compute_dtype(model)
        key = (model.device, dtype, batch["input_ids"].shape[1] if "ends" in batch else None)
        if key in self._checked or not checks_on(model.device):
            return
        self._checked.add(key)
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None)
        if not heads:  # a model with no attention
            return
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        while (kernel := self.choose(batch, None, trainer)) != PLAIN:
            faults = (_fault(batch, kernel, window, head_dim, dtype) for window in sorted(windows or {0}))
            fault = next(filter(None, faults), None)
            if fault is None:
                return
            self.failed.add(kernel)
            rank_zero_warn(
                f"The {kernel} attention kernel failed its check on {model.device} in {dtype}: {fault}. "
                f"This run uses {_FALLBACKS[kernel]} attention, which may be slower."
            )


def backends_for(batch: Batch, kernel: str) -> AbstractContextManager:
    return sdpa_backends(kernel, batch["input_ids"].shape[1] if "ends" in batch else None)


def tree_for(model: PreTrainedModel, batch: Batch, kernel: str, windows: set[int]) -> Tree:
    config = model.config.get_text_config()
    has_dropout = model.training and any(getattr(config, name, 0) for name in _DROPOUTS)
    has_cap = bool(getattr(config, "attn_logit_softcapping", None))
    tree = Tree(batch["ends"], batch["position_ids"], kernel)
    tree.make_masks(windows, compute_dtype(model), needs_dense=has_dropout or (has_cap and kernel == "tiled"))
    return tree


def _fault(batch: Batch, kernel: str, window: int, head_dim: int, dtype: torch.dtype) -> str | None:
    ids = batch["input_ids"][:1]
    slots = torch.arange(ids.shape[1], device=ids.device)[None]
    ends = batch["ends"][:1] if "ends" in batch else torch.full_like(slots, ids.shape[1])
    positions = batch["position_ids"][:1] if "ends" in batch else slots
    tried = Tree(ends, positions, kernel)
    with torch.autocast(ids.device.type, enabled=False):
        try:
            with backends_for(batch, kernel):
                tried.make_masks([window], dtype, needs_dense=False)
                found = rehearse(tried, window, head_dim, dtype)
        except Exception as error:  # a compiler's or a driver's
            return f"it raised {reason_of(error)[:200]}"
        with sdpa_backends(PLAIN, None):
            expected = rehearse(Tree(ends, positions, PLAIN), window, head_dim)
    tolerance = _FP32_TOLERANCE if dtype.itemsize >= 4 else _HALF_TOLERANCE
    for part, actual, right in zip(_PARTS, found, expected, strict=True):
        if not (gap := _gap(actual, right)) <= tolerance:
            return f"its {part} is off by {gap:.1g} of its size"
    return None


def _gap(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-6))
