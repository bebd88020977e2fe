"""LoRA, through PEFT. A `PeftModel` passes its base's attributes on, so it serves wherever a `PreTrainedModel` does."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from lit_jit.lm.errors import ModelError


@dataclass
class LoRA:
    """`target_modules` are layer names as PEFT takes them; `frozen_bf16` halves the frozen base's memory."""

    rank: int = 16
    alpha: float = 32
    target_modules: str | Sequence[str] = "all-linear"
    dropout: float = 0.0
    frozen_bf16: bool = False

    def __post_init__(self) -> None:
        if self.rank < 1 or not 0 <= self.dropout < 1:
            raise ModelError(
                f"LoRA has rank={self.rank} and dropout={self.dropout}. Use a rank from 1, and dropout below 1."
            )


def add_adapters(model: PreTrainedModel, lora: LoRA) -> PreTrainedModel:
    import peft
    from transformers.pytorch_utils import Conv1D

    if not isinstance(lora, LoRA):
        raise ModelError(
            f"peft is a {type(lora).__name__}. Give lit_jit.LoRA(...), or wrap the model with PEFT yourself."
        )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules if isinstance(lora.target_modules, str) else list(lora.target_modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise ModelError(f"LoRA does not fit this model: {error} Set target_modules.") from None


def has_adapters(model: PreTrainedModel) -> bool:
    return hasattr(type(model), "get_base_model")


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if has_adapters(model) else model
