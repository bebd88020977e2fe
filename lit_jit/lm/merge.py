"""The trained model as plain weights, one layer at a time: gathered, dequantized, and with its adapter merged."""

import copy
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_jit.heap import release_freed_memory
from lit_jit.lm import quantize, sharding
from lit_jit.lm.internals import build_from_config
from lit_jit.lm.lora import base_of, has_adapters

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer


def empty_twin(model: PreTrainedModel) -> PreTrainedModel:
    """The plain architecture, on the meta device."""
    base = base_of(model)
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        twin = build_from_config(sharding.unsharded_kind(base), config)
    twin.generation_config = base.generation_config
    return twin


def with_same_adapter(twin: PreTrainedModel, model: PreTrainedModel) -> PreTrainedModel:
    import peft

    config = copy.deepcopy(model.active_peft_config)
    with warnings.catch_warnings(action="ignore"):  # the live model has given them already
        return peft.get_peft_model(twin, config, model.active_adapter, low_cpu_mem_usage=True)


def merged_layers(model: PreTrainedModel, is_writer: bool) -> Iterator[dict[str, Tensor]]:
    """Every rank goes through all of it, and only the writer gets tensors. Tied layers each come with their own."""
    twin = empty_twin(model)
    if has_adapters(model):
        twin = base_of(with_same_adapter(twin, model))
    live = base_of(model)
    for name, layer, is_adapted in _units("", twin):
        own = [key for key in layer.state_dict() if is_adapted or "." not in key]
        values = {key: _plain_value(live, twin, f"{name}{key}") for key in own}
        if not is_writer:
            continue
        if is_adapted:
            values = _merged(layer, values, model.active_adapter)
            release_freed_memory()
        yield {f"{name}{key}": value for key, value in values.items()}


def _units(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module with an adapter, and each other one by itself."""
    is_adapted = type(module).__module__.startswith("peft.")
    yield prefix, module, is_adapted
    if not is_adapted:
        for name, child in module.named_children():
            yield from _units(f"{prefix}{name}.", child)


def _plain_value(live: PreTrainedModel, twin: PreTrainedModel, key: str) -> Tensor:
    path, _, name = key.rpartition(".")
    layer = live.get_submodule(path)
    if name == "weight" and quantize.is_quantized_layer(layer):
        weight = quantize.dequantized(layer)
        return (weight.T if isinstance(twin.get_submodule(path), Conv1D) else weight).cpu()
    return sharding.whole(getattr(layer, name)).cpu()


def _merged(empty: "BaseTunerLayer", values: dict[str, Tensor], adapter: str) -> dict[str, Tensor]:
    """By PEFT's own code, and in fp32, so that merging does not round the adapter away."""
    layer = copy.deepcopy(empty)
    wide = {
        key: value.to(torch.float32 if value.is_floating_point() else None, copy=True) for key, value in values.items()
    }
    layer.load_state_dict(wide, assign=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=[adapter]
            ).state_dict()
        layer.merge(adapter_names=[adapter])
        return layer.get_base_layer().state_dict()
