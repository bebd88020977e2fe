"""The private names of transformers and torch that the model layer needs. `tests/lm/` fails when one moves."""

# ruff: noqa: SLF001

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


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


def takes_attention_functions(model: PreTrainedModel) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def block_class_names(model: PreTrainedModel) -> Collection[str]:
    return model._no_split_modules or ()


def build_from_config(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """`AutoModel.from_config` would not know a class of the user's own."""
    return kind._from_config(config, dtype=torch.float32)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """In a few kernels, and not one for each tensor."""
    torch._foreach_mul_(tensors, factor)
