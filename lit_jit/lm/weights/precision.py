"""The type in which each weight is kept, down to frozen weights in 4 bits through bitsandbytes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import filterfalse

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_jit.errors import import_extra
from lit_jit.heap import release_freed_memory
from lit_jit.lm.errors import ModelError
from lit_jit.lm.lora import LoRA, has_adapters
from lit_jit.lm.weights.lora_targets import is_router
from lit_jit.optim import rounds_at_random
from lit_jit.swap import replaced

# Finds this rank's device, while a recipe builds its model before its Trainer.
planned_device: ContextVar[Callable[[], torch.device] | None] = ContextVar("planned_device", default=None)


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


class Fp16Stay:
    """Fits a frozen bf16 base to fp16 autocast, under which operators such as `cat` and `index_put` refuse bf16."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._layers = {layer: layer.compute_dtype for layer in model.modules() if is_quantized_layer(layer)}
        for layer in self._layers:
            layer.compute_dtype = torch.float16  # or a compiler is promised bf16, and gets fp16
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        self._experts = [weight for weight in frozen if weight.dim() == 3 and weight.dtype == torch.bfloat16]
        for weight in self._experts:
            weight.data = weight.data.half()  # they compute in their own type, whatever autocast says
        embedding = model.get_input_embeddings()
        is_narrow = any(weight.dtype == torch.bfloat16 for weight in embedding.parameters())
        self._hook = embedding.register_forward_hook(_widened_under_autocast) if is_narrow else None

    def end(self) -> None:
        for layer, dtype in self._layers.items():
            layer.compute_dtype = dtype
        for weight in self._experts:
            weight.data = weight.data.bfloat16()
        if self._hook:
            self._hook.remove()


def _widened_under_autocast(embedding: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    return output.float() if torch.is_autocast_enabled(output.device.type) else output


def is_packed(weight: Tensor) -> bool:
    return type(weight).__name__ in ("Params4bit", "Int8Params")


def count_of(weight: Tensor) -> int:
    """Of its values, however they are packed."""
    state = getattr(weight, "quant_state", None)
    return torch.Size(state.shape).numel() if state else weight.numel()


def is_quantized_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def is_quantized(model: nn.Module) -> bool:
    return any(map(is_quantized_layer, model.modules()))


def check_has_adapters(model: nn.Module) -> None:
    if is_quantized(model) and not any(weight.requires_grad for weight in model.parameters()):
        raise ModelError("A quantized model trains adapters only. Give peft=lit_jit.LoRA(), or --lora.")


def stored_kind(config: PretrainedConfig, allowed: Collection[str]) -> str | None:
    """How the checkpoint is quantized already, if it is."""
    stored = getattr(config, "quantization_config", None)
    if stored is None:
        return None
    method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method", "bitsandbytes")
    method = getattr(method, "value", method)
    if method not in allowed:
        fix = "Use a bitsandbytes checkpoint, or the unquantized one with quantize='nf4'."
        if method == "mxfp4":
            fix = "Give CausalLM its name or folder, from which it is dequantized."
        raise ModelError(
            f"This checkpoint is quantized with {method}, which cannot be trained through and merged. {fix}"
        )
    if method == "bitsandbytes":
        import_extra("bitsandbytes", "A quantized checkpoint", ModelError)
    return method


def quantize_layers(model: PreTrainedModel, device: torch.device, spared: Collection[nn.Module] = ()) -> None:
    """One layer at a time, so that a model whose weights are mapped from its files is never whole in memory."""
    bnb = import_extra("bitsandbytes", "quantize='nf4'", ModelError)
    spared = {*spared, model.get_output_embeddings()}
    kinds = (nn.Linear, Conv1D)
    names = [name for name, layer in model.named_modules() if type(layer) in kinds and layer not in spared]
    for name in filterfalse(is_router, names):  # they are small, and their ties decide which experts run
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
    states = [getattr(weight, "quant_state", None) for weight in model.parameters() if weight.is_cpu]
    odd_widths = [state.shape[-1] for state in states if state and state.shape[-1] % state.blocksize]
    if odd_widths and _misreads_odd_widths():
        rank_zero_warn(
            f"On this CPU, your bitsandbytes gives wrong values for this model's layers of width {odd_widths[0]}, so "
            "the model will compute wrongly. Run: pip install 'bitsandbytes>=0.51'"
        )


def _misreads_odd_widths() -> bool:
    """With AVX-512, bitsandbytes 0.50 takes the wrong scales in rows that are no whole number of blocks."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    values = torch.arange(1.0, 5.0, device="cpu").repeat_interleave(64).reshape(16, 16)  # exact in 4 bits
    return not torch.allclose(dequantize_4bit(*quantize_4bit(values, blocksize=64, quant_type="nf4")), values)


def bring_scales_along(model: PreTrainedModel) -> None:
    """After the model has moved. An 8-bit layer keeps its values and scales where torch does not look."""
    for layer in filter(_has_8_bits, model.modules()):
        for holder in (layer.weight, layer.state):
            if holder.CB is not None:
                holder.CB = layer.weight.data
            if holder.SCB is not None:
                holder.SCB = holder.SCB.to(layer.weight.device)


def _has_8_bits(layer: nn.Module) -> bool:
    return is_quantized_layer(layer) and hasattr(layer, "state")


def working_device() -> torch.device:
    """Quantizing is far quicker on a GPU, but one that the Trainer will not use may be someone else's."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if find := planned_device.get():
        return find()
    if torch.get_default_device().type == "cuda":  # under `trainer.init_module()`
        return torch.get_default_device()
    if torch.cuda.device_count() == 1:
        return torch.device("cuda", 0)
    rank_zero_info(
        "The quantized weights are prepared on the CPU, since the Trainer's GPU is not known yet. "
        "To use that GPU, run a recipe or, without FSDP2, make the CausalLM inside `with trainer.init_module():`."
    )
    return torch.device("cpu")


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
    return dequantized(layer) if _has_8_bits(layer) else layer.weight
