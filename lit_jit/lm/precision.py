"""The type in which each weight is kept."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import nn
from transformers import PreTrainedModel

from lit_jit.lm.errors import ModelError
from lit_jit.lm.lora import LoRA, has_adapters
from lit_jit.lm.quantize import is_packed
from lit_jit.optim import rounds_at_random


@dataclass(frozen=True)
class WeightTypes:
    """By default trained weights are fp32, because bf16 rounds small updates away. Adapters always are."""

    trains_bf16: bool = False
    frozen_bf16: bool = False
    is_pending: bool = False  # the weights are still mapped from their files, in the type that those have

    @staticmethod
    def of(quantize: str | None, dtype: str | None) -> "WeightTypes":
        if quantize not in (None, "nf4"):
            raise ModelError(f"quantize is {quantize!r}. Use 'nf4', or None.")
        if dtype not in (None, "fp32", "bf16"):
            raise ModelError(f"dtype is {dtype!r}. Use 'bf16', or None for fp32.")
        return WeightTypes(trains_bf16=dtype == "bf16", frozen_bf16=dtype == "bf16" or quantize is not None)

    def for_lora(self, lora: LoRA | None) -> "WeightTypes":
        return dataclasses.replace(self, frozen_bf16=self.frozen_bf16 or getattr(lora, "frozen_bf16", False))

    def final(self, weight: nn.Parameter, model: PreTrainedModel) -> torch.dtype:
        if is_packed(weight) or not weight.is_floating_point():
            return weight.dtype
        is_narrow = (self.trains_bf16 and not has_adapters(model)) if weight.requires_grad else self.frozen_bf16
        if is_narrow:
            return torch.bfloat16
        widens = weight.dtype.itemsize < 4 and (weight.requires_grad or self.is_pending)
        return torch.float32 if widens else weight.dtype

    def apply(self, model: PreTrainedModel, unmaps: bool) -> None:
        """With `unmaps`, no weight is left in a mapped file, whose pages the system may drop and read again."""
        for weight in model.parameters():
            dtype = self.final(weight, model)
            if dtype != weight.dtype or (unmaps and weight.is_cpu and not is_packed(weight)):
                weight.data = weight.data.to(dtype, copy=True)


def check_updates(model: PreTrainedModel, trainer: Trainer) -> None:
    is_narrow = any(weight.requires_grad and weight.dtype.itemsize < 4 for weight in model.parameters())
    if is_narrow and not all(map(rounds_at_random, trainer.optimizers)):
        rank_zero_warn(
            f"The trained weights have 16 bits (precision={trainer.precision!r}), so small updates round to nothing "
            "and are lost. Use precision='bf16-mixed', or dtype='bf16' with AdamW from lit_jit.optim, which rounds "
            "stochastically."
        )


@contextmanager
def seen_as_fp32(model: PreTrainedModel) -> Iterator[None]:
    """While adapters are added to pending weights. PEFT would round their start to the type of the files."""
    head = model.get_output_embeddings()  # its rows may be copied, for `train_tokens`
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and layer is not head]
    hidden = {layer.weight: layer.weight.data for layer in layers}
    for weight in hidden:
        weight.data = torch.zeros(()).expand(weight.shape)
    try:
        yield
    finally:
        for weight, values in hidden.items():
            weight.data = values
    for layer in model.modules():
        for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():  # DoRA starts at the rows' norms
            if layer.weight in hidden:
                magnitude.weight.data = layer.weight.detach().float().norm(dim=1)
