"""Writes the trained model as folders that transformers and PEFT open."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule

from lit_jit.lm.lora import base_of, has_adapters


def export(model: Any, tokenizer: Any, folder: Path, writer: bool) -> None:
    """Every rank calls this, since shards must be gathered. The live model is left as it is."""
    sharded = isinstance(model, FSDPModule)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options) if sharded else model.state_dict()
    if not writer:
        return
    with torch.inference_mode(False), torch.random.fork_rng([]):
        if sharded or has_adapters(model):
            model = _whole_copy(model, state)
        if has_adapters(model):
            _save(model, tokenizer, folder / "adapter")
            model = model.merge_and_unload()
        _save(model, tokenizer, folder / "model")


def _whole_copy(model: Any, state: dict[str, Any]) -> Any:
    """In fp32, so that merging does not round the adapters away."""
    from transformers.initialization import no_init_weights

    base = base_of(model)
    kind = next(cls for cls in type(base).__mro__ if not issubclass(cls, FSDPModule))
    with no_init_weights():
        twin = kind._from_config(copy.deepcopy(base.config), dtype=torch.float32)  # type: ignore[attr-defined]
    twin.tie_weights()
    twin.generation_config = base.generation_config
    if has_adapters(model):
        import peft

        twin = peft.get_peft_model(twin, copy.deepcopy(model.active_peft_config), model.active_adapter)
    twin.load_state_dict(state)
    return twin


def _save(model: Any, tokenizer: Any, target: Path) -> None:
    """Through a second folder, so that a kill never leaves half a model under the real name."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        model.save_pretrained(partial)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(partial)
    except Exception as error:  # safetensors reports a full disk with a class of its own
        shutil.rmtree(partial, ignore_errors=True)
        raise OSError(f"{target} could not be written: {error}. Free some space, then resume the run.") from error
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)
