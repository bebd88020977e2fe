"""What the model layer needs of transformers and torch beyond their public interface: private names, and a config's
lengths.

`tests/lm/` fails when one of the names moves.
"""

# ruff: noqa: SLF001

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel


def set_attention(model: PreTrainedModel, name: str) -> None:
    """The public `set_attn_implementation` walks the whole model and reads its source, which is too slow for a step."""
    model.config._attn_implementation = name


@contextmanager
def attention_set_to(model: PreTrainedModel, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    set_attention(model, name)
    try:
        yield
    finally:
        set_attention(model, before)


@contextmanager
def without_scaling_by_slot(model: PreTrainedModel) -> Iterator[None]:
    """Llama 4 scales a query by its index, not its position. That only starts at `floor_scale`, as the probe knows."""
    is_scaled = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
    layers = [layer for layer in model.modules() if vars(layer).get("attn_temperature_tuning")] if is_scaled else []
    for layer in layers:
        layer.attn_temperature_tuning = False
    try:
        yield
    finally:
        for layer in layers:
            layer.attn_temperature_tuning = True


def takes_attention_functions(model: PreTrainedModel) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def build_from_config(kind: type[PreTrainedModel], config: PretrainedConfig) -> PreTrainedModel:
    """`AutoModel.from_config` would not know a class of the user's own."""
    return kind._from_config(config, dtype=torch.float32)


def let_only_rows_vary(tensor: Tensor) -> None:
    """One graph serves any number of rows, and each length of row gets its own."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    torch._dynamo.mark_static(tensor, 1)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """In a few kernels, and not one for each tensor."""
    torch._foreach_mul_(tensors, factor)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def enable_checkpointing(model: PreTrainedModel) -> None:
    """The older name warns in new releases of transformers, and the newer is missing in old ones."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def is_checkpointed(model: PreTrainedModel) -> bool:
    is_on = getattr(model, "is_activation_checkpointing", None)
    return model.is_gradient_checkpointing if is_on is None else is_on


def was_loaded(model: PreTrainedModel) -> bool:
    """By `from_pretrained`. A model from `from_config` has its config's name too."""
    return bool(model.name_or_path) and "_weight_conversions" in vars(model)


def forget_mxfp4(model: PreTrainedModel) -> None:
    """`save_pretrained` of transformers 5.17 tries to undo the dequantizing, and writes no experts."""
    conversions = vars(model).get("_weight_conversions", [])  # later releases drop the list themselves
    conversions[:] = [each for each in conversions if "proj_blocks" not in "".join(each.source_patterns)]


def has_built_in_adapter(model: PreTrainedModel) -> bool:
    """From transformers' own `add_adapter`, or from `from_pretrained` on an adapter's folder."""
    return model._hf_peft_config_loaded


def max_length(config: PretrainedConfig) -> int | None:
    for name in ("max_position_embeddings", "max_seq_len"):
        limit = getattr(config.get_text_config(), name, None)
        if isinstance(limit, int) and limit > 0:
            return limit
    return None


def rotary_thresholds(config: PretrainedConfig) -> tuple[int, ...]:
    """Longrope switches every position's frequencies once the longest in the batch passes these."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    tables = [table for table in (parameters, *parameters.values()) if isinstance(table, dict)]
    longrope = [table for table in tables if table.get("rope_type") == "longrope"]
    return tuple({table["original_max_position_embeddings"] for table in longrope})


def stop_tokens(config: GenerationConfig | None) -> list[int]:
    stops = getattr(config, "eos_token_id", None)
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
