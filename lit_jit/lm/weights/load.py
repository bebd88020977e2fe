"""Loads a model for training, and its tokenizer."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from packaging.version import Version
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, Mxfp4Config, PretrainedConfig, PreTrainedModel

from lit_jit.data.encoding.vocabulary import Tokenizer, TokenizerOrName, load_tokenizer
from lit_jit.data.errors import DataError
from lit_jit.errors import reason_of
from lit_jit.lm.errors import ModelError
from lit_jit.lm.internals import forget_mxfp4, set_attention
from lit_jit.lm.lora import base_of, check_trainable, has_adapters
from lit_jit.lm.weights import experts, multimodal, precision
from lit_jit.lm.weights.added_tokens import pin_revision, resize_for_adapter
from lit_jit.lm.weights.precision import WeightTypes

ModelOrName = str | torch.nn.Module | os.PathLike
# Version 4 keeps rotary settings elsewhere, and 5.0 does not export tied or large models rightly.
_OLDEST_TRANSFORMERS = (5, 17)
_KINDS = "Give a decoder such as Llama, Qwen or Gemma, as a name, a folder or a ...ForCausalLM."


@dataclass(frozen=True)
class LoadOptions:
    trust_remote_code: bool = False
    revision: str | None = None
    quantizes: bool = False


@dataclass(frozen=True)
class _Base:
    """The model that a name stands for, or that an adapter folder was trained on."""

    name: str
    revision: str | None

    @staticmethod
    def of(model: str | os.PathLike, revision: str | None) -> "_Base":
        path = Path(model, "adapter_config.json")
        base = _Base(os.fspath(model), revision)
        if path.is_file():
            try:
                config = json.loads(path.read_text(encoding="utf-8"))
                base = _Base(os.fspath(config["base_model_name_or_path"]), revision or config.get("revision"))
            except (ValueError, KeyError, TypeError):
                raise ModelError(f"{path} names no base model. Mend it, or pass a PeftModel that you loaded.") from None
        if revision is not None and Path(base.name).exists():
            raise ModelError(f"revision pins a model on the hub, and {base.name} is a folder. Leave revision out.")
        return base


def base_name(model: str | os.PathLike) -> str:
    """What an adapter folder was trained on. Any other name is its own base."""
    return _Base.of(model, None).name


def is_name(model: ModelOrName) -> bool:
    return isinstance(model, str | os.PathLike)


def load_model(
    given: ModelOrName, options: LoadOptions, types: WeightTypes, names_of_0_3_0: Collection[str] | None = None
) -> PreTrainedModel:
    """With `types.is_pending`, or to be quantized, the weights stay mapped from their files.

    `names_of_0_3_0` are those of the weights in a checkpoint of that release: see `lit_jit.lm.weights.origin`.
    """
    if Version(transformers.__version__).release < _OLDEST_TRANSFORMERS:
        raise ModelError(
            f"Fine-tuning needs transformers 5.17 or later, and this is {transformers.__version__}. "
            "Run: pip install --upgrade transformers peft. JitTransform works with this version too."
        )
    is_new_run = names_of_0_3_0 is None
    is_adapter = isinstance(given, str | os.PathLike) and base_name(given) != os.fspath(given)
    if isinstance(given, str | os.PathLike):
        saved_names = _adapter_names(given) if is_adapter else names_of_0_3_0
        model = _base_from_name(_Base.of(given, options.revision), options, types, saved_names, is_new_run)
    elif options.revision is not None:
        raise ModelError("revision pins a model that is given by name. Pass it to your own from_pretrained instead.")
    else:
        model = given
    if not isinstance(base_of(model), PreTrainedModel) or _has_an_encoder(model.config) or not model.can_generate():
        raise ModelError(f"{type(model).__name__} is no causal language model. {_KINDS}")
    check_trainable(model)
    _quantize(model, options.quantizes, is_new_run)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        set_attention(model, "eager")  # SDPA drops the cap without a word
    if isinstance(given, str | os.PathLike) and is_adapter:
        model = _with_adapter(model, given)
    for weight in multimodal.tower_weights(base_of(model)) if is_new_run else ():
        weight.requires_grad_(False)  # text gives them no gradient, which DDP would wait for
    return model


def _has_an_encoder(config: PretrainedConfig) -> bool:
    """transformers would load BERT as a language model that sees its answers, and Whisper as its decoder alone."""
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return bool(config.is_encoder_decoder) or (type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_causal)


def _quantize(model: PreTrainedModel, is_wanted: bool, is_new_run: bool) -> None:
    is_stored_so = precision.stored_kind(model.config, ("bitsandbytes",)) is not None
    if is_wanted and has_adapters(model) and not precision.is_quantized(model):
        raise ModelError("quantize= needs a model with no adapters yet. Give the adapter's folder in its place.")
    if is_wanted and not has_adapters(model):
        device = precision.working_device()
        if not is_stored_so and not (precision.is_quantized(model) and is_new_run):
            precision.quantize_layers(model, device, multimodal.in_towers(model) if is_new_run else ())
        if is_new_run:
            experts.quantize_experts(model, device)
    if precision.is_quantized(model):
        precision.settle(model)
        if not has_adapters(model):
            model.requires_grad_(False)


def tokenizer_for(model: ModelOrName, given: TokenizerOrName | None, options: LoadOptions) -> Tokenizer | None:
    if isinstance(given, str | os.PathLike):
        return load_tokenizer(given, options.trust_remote_code, options.revision if given == model else None)
    if given is None and isinstance(model, str | os.PathLike):
        with suppress(DataError):  # the datamodule may have one, and says so if it has not
            return tokenizer_of(model, options.trust_remote_code, options.revision)
    return given


def tokenizer_of(model: str | os.PathLike, trust_remote_code: bool, revision: str | None = None) -> Tokenizer:
    if Path(model, "tokenizer_config.json").exists():
        return load_tokenizer(model, trust_remote_code)
    base = _Base.of(model, revision)
    return load_tokenizer(base.name, trust_remote_code, base.revision)


def _base_from_name(
    base: _Base, options: LoadOptions, types: WeightTypes, saved_names: Collection[str] | None, is_new_run: bool
) -> PreTrainedModel:
    # An absolute path lets a saved adapter find its base from any folder.
    source = str(Path(base.name).resolve()) if Path(base.name).exists() else base.name
    arguments: dict = {"trust_remote_code": options.trust_remote_code, "revision": base.revision}
    with _explained(base.name + (f" at revision {base.revision}" if base.revision else "")), ExitStack() as stack:
        config = AutoConfig.from_pretrained(source, **arguments)
        if _has_an_encoder(config):
            raise ModelError(_of_another_kind(base.name, type(config).__name__.removesuffix("Config")))
        arguments["dtype"] = torch.bfloat16 if types.frozen_bf16 else torch.float32
        if types.is_pending or options.quantizes:
            arguments["dtype"] = "auto"
        stored = precision.stored_kind(config, ("bitsandbytes", "mxfp4"))
        if stored == "bitsandbytes":
            arguments |= {"dtype": torch.bfloat16, "device_map": {"": precision.working_device()}}
        elif stored == "mxfp4":
            arguments["quantization_config"] = Mxfp4Config(dequantize=True)
        if options.quantizes and is_new_run:
            stack.enter_context(experts.quantizing_as_they_load(precision.working_device()))
        if options.quantizes:  # `init_module` would put it on the GPU, unquantized
            stack.enter_context(torch.device("cpu"))
        kind = multimodal.auto_class_for(config, saved_names)
        model, info = kind.from_pretrained(source, output_loading_info=True, **arguments)
    if missing := sorted(info["missing_keys"]):
        raise ModelError(
            f"{base.name} has no weights for {missing[0]}, which would start random. Use a causal LM's checkpoint."
        )
    if stored == "mxfp4":
        forget_mxfp4(model)
    pin_revision(model, base.revision)
    return model


def _of_another_kind(name: str, kind: str) -> str:
    return f"{name} is a {kind} model, which is no causal language model.\n{_KINDS}"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub client, safetensors and transformers share no base class
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{name} comes with code of its own. If you trust it, set trust_remote_code=True."
            ) from None
        if kind := re.search(r"Unrecognized configuration class .*\.(\w+)Config'", str(error)):
            raise ModelError(_of_another_kind(name, kind[1])) from None
        if isinstance(error, ImportError):  # it names the package that a tower needs
            raise ModelError(f"The model {name} did not load: {reason_of(error)}") from None
        raise ModelError(
            f"The model {name} did not load: {reason_of(error)} Give a hub id or a folder with a causal LM."
        ) from None


@contextmanager
def _explained_for_adapter(folder: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"The adapter in {folder} did not load: {str(error)[:300]} Export it again.") from None


def _adapter_names(folder: str | os.PathLike) -> list[str]:
    from peft import load_peft_weights

    with _explained_for_adapter(folder):
        return list(load_peft_weights(os.fspath(folder), device="cpu"))


def _with_adapter(model: PreTrainedModel, folder: str | os.PathLike) -> PreTrainedModel:
    from peft import PeftModel

    with _explained_for_adapter(folder), experts.seen_unpacked(model):
        resize_for_adapter(model, Path(folder))
        adapted = PeftModel.from_pretrained(model, os.fspath(folder), is_trainable=True)
    check_trainable(adapted)
    return adapted
