"""Writes the trained model as folders that transformers and PEFT open."""

import copy
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from lit_jit.atomic import atomic_path
from lit_jit.data.vocabulary import Tokenizer
from lit_jit.lm.internals import build_from_config
from lit_jit.lm.lora import base_of, has_adapters


def export(model: PreTrainedModel, tokenizer: Tokenizer | None, folder: Path, is_writer: bool) -> None:
    """Every rank calls this, since shards must be gathered. The live model is left as it is."""
    is_sharded = isinstance(model, FSDPModule)
    if is_sharded:
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    else:
        state = model.state_dict()
    if not is_writer:
        return
    with torch.inference_mode(False), torch.random.fork_rng([]):
        if is_sharded or has_adapters(model):
            model = _whole_copy(model, state)
        if has_adapters(model):
            _save(model, tokenizer, folder / "adapter")
            model = model.merge_and_unload()
        _save(model, tokenizer, folder / "model")


def _whole_copy(model: PreTrainedModel, state: dict) -> PreTrainedModel:
    """In fp32, so that merging does not round the adapters away."""
    from transformers.initialization import no_init_weights

    base = base_of(model)
    unsharded_kind = next(kind for kind in type(base).__mro__ if not issubclass(kind, FSDPModule))
    with no_init_weights():
        twin = build_from_config(unsharded_kind, copy.deepcopy(base.config))
    twin.tie_weights()
    twin.generation_config = base.generation_config
    if has_adapters(model):
        import peft

        twin = peft.get_peft_model(twin, copy.deepcopy(model.active_peft_config), model.active_adapter)
    twin.load_state_dict(state)
    return twin


def _save(model: PreTrainedModel, tokenizer: Tokenizer | None, target: Path) -> None:
    with atomic_path(target) as folder:
        try:
            model.save_pretrained(folder)
            if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(folder)
        except Exception as error:  # safetensors and tokenizers report a full disk with classes of their own
            raise OSError(error) from error
