"""Frozen weights in 4 bits, through bitsandbytes."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_jit.extras import import_extra
from lit_jit.heap import release_freed_memory
from lit_jit.lm.errors import ModelError
from lit_jit.swap import replaced

_ROUTERS = ("gate", "router")  # of a mixture: small, and their ties decide which experts run


def is_packed(weight: Tensor) -> bool:
    return type(weight).__name__ in ("Params4bit", "Int8Params")


def is_quantized_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def is_quantized(model: nn.Module) -> bool:
    return any(map(is_quantized_layer, model.modules()))


def check_has_adapters(model: nn.Module) -> None:
    if is_quantized(model) and not any(weight.requires_grad for weight in model.parameters()):
        raise ModelError("A quantized model trains adapters only. Give peft=lit_jit.LoRA(), or --lora.")


def check_stored_kind(config: PretrainedConfig) -> bool:
    """Whether the checkpoint is quantized already. Only a kind that can be trained through and undone passes."""
    stored = getattr(config, "quantization_config", None)
    if stored is None:
        return False
    method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise ModelError(
            f"This checkpoint is quantized with {getattr(method, 'value', method)}, which cannot be trained through "
            "and merged. Use a bitsandbytes checkpoint, or the unquantized one with quantize='nf4'."
        )
    import_extra("bitsandbytes", "A quantized checkpoint", ModelError)
    return True


def quantize_layers(model: PreTrainedModel) -> None:
    """One layer at a time, so that a model whose weights are mapped from its files is never whole in memory."""
    bnb = import_extra("bitsandbytes", "quantize='nf4'", ModelError)
    device = working_device()
    head = model.get_output_embeddings()
    kinds = (nn.Linear, Conv1D)
    names = [name for name, layer in model.named_modules() if type(layer) in kinds and layer is not head]
    for name in (name for name in names if name.rpartition(".")[2] not in _ROUTERS):
        layer = model.get_submodule(name)
        weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach()
        options = {"quant_type": "nf4", "compress_statistics": True}
        packed = bnb.nn.Linear4bit(weight.shape[1], weight.shape[0], bias=False, device="meta", **options)
        values = weight.to(torch.bfloat16).contiguous()
        packed.weight = bnb.nn.Params4bit(values, requires_grad=False, module=packed, **options).to(device)
        packed.bias = layer.bias
        model.set_submodule(name, packed)
    release_freed_memory()
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this


def settle(model: PreTrainedModel) -> None:
    """For a model with quantized layers, wherever they came from."""
    has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    for layer in filter(is_quantized_layer, model.modules()):
        layer.compute_dtype = torch.bfloat16 if has_bf16 else torch.float16
        layer.quant_state = getattr(layer.weight, "quant_state", None)
        layer.compute_type_is_set = True
        layer.support_avx512bf16_for_cpu = False  # or validation would repack the weights into a form with no backward


def working_device() -> torch.device:
    """Quantizing is far quicker on a GPU. This rank's is where the Trainer would move the weights anyway."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return torch.device("cuda", rank % torch.cuda.device_count())


def dequantized(layer: nn.Module) -> Tensor:
    """The values that the layer computes with, as [outputs, inputs]."""
    from peft.utils.integrations import dequantize_module_weight

    return dequantize_module_weight(layer)


def traceable_dora(model: nn.Module) -> AbstractContextManager:
    """DoRA reads each base weight through a function of PEFT's that a compiler cannot follow."""
    if not getattr(getattr(model, "active_peft_config", None), "use_dora", False):
        return nullcontext()
    from peft.tuners.lora import dora

    return replaced(dora, "dequantize_module_weight", _weight_of)


def _weight_of(layer: nn.Linear) -> Tensor:
    if getattr(layer, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight, layer.quant_state)
    return dequantized(layer) if hasattr(layer, "state") else layer.weight  # 8-bit layers have a state
