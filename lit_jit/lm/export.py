"""Writes the trained model as folders that transformers and PEFT open."""

import copy
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig, PreTrainedModel

from lit_jit.atomic import atomic_path
from lit_jit.data.prepared import PreparedData
from lit_jit.data.prompt_format import PromptFormat
from lit_jit.data.vocabulary import Tokenizer
from lit_jit.lm import export_check, sharding
from lit_jit.lm.adapter_state import TOKEN_ROWS
from lit_jit.lm.errors import ModelError
from lit_jit.lm.internals import build_from_config
from lit_jit.lm.lora import base_of, has_adapters
from lit_jit.swap import replaced

# An earlier export may have had other shards. Whatever else the new one lacks is the user's, and stays.
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Extras:
    """What goes with the weights."""

    tokenizer: Tokenizer | None
    data: PreparedData | None  # None where the Trainer was given loaders


def export(model: PreTrainedModel, extras: Extras, folder: Path, is_writer: bool) -> None:
    """Every rank calls this, since shards must be gathered. The live model is left as it is."""
    with torch.inference_mode(False), torch.random.fork_rng([]):
        expected = export_check.expected_of(model)
        is_sharded = isinstance(model, FSDPModule)
        if is_sharded:
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        else:
            state = model.state_dict()
        if not is_writer:
            return
        if is_sharded or has_adapters(model):
            model = _whole_copy(model, state)
        del state
        if has_adapters(model):
            with atomic_path(folder / "adapter", replaces=_WEIGHT_FILES) as partial:
                _save(model, extras, partial)
            model = _merged(model)
        with atomic_path(folder / "model", replaces=_WEIGHT_FILES) as partial:
            _save(model, extras, partial)
            del model
            _check(partial, expected)


def _check(written: Path, expected: export_check.Expected) -> None:
    problem = export_check.difference(written, expected)
    if problem:
        names = (written.with_name(f"model-failed-check-{number}") for number in range(1, 10**6))
        kept = written.rename(next(path for path in names if not path.exists()))
        raise ModelError(
            f"The exported model is not the one that was trained: {problem}. It is kept as {kept}, not as model/, and "
            "the checkpoints are whole. Look for hooks, replaced layers or settings that save_pretrained does not keep."
        )


def _whole_copy(model: PreTrainedModel, state: dict) -> PreTrainedModel:
    """In fp32, so that merging does not round the adapters away."""
    from transformers.initialization import no_init_weights

    base = base_of(model)
    with no_init_weights():
        twin = build_from_config(sharding.unsharded_kind(base), copy.deepcopy(base.config))
    twin.tie_weights()
    twin.generation_config = base.generation_config
    if has_adapters(model):
        import peft

        with warnings.catch_warnings(action="ignore"):  # the live model has given them already
            twin = peft.get_peft_model(twin, copy.deepcopy(model.active_peft_config), model.active_adapter)
    twin.load_state_dict(state)
    return twin


def _merged(model: PreTrainedModel) -> PreTrainedModel:
    """An adapter on one of two tied layers must not be merged into the other."""
    head = model.get_output_embeddings()
    was_tied = head is not None and getattr(model.config, "tie_word_embeddings", False)
    if was_tied:
        for layer in head.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().clone())
    with warnings.catch_warnings(action="ignore"):  # of that very danger
        merged = model.merge_and_unload()
    if was_tied:
        is_tied = torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight)
        merged.config.tie_word_embeddings = is_tied
        merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            merged.get_output_embeddings().weight = merged.get_input_embeddings().weight
    return merged


def _save(model: PreTrainedModel, extras: Extras, folder: Path) -> None:
    base = base_of(model)
    try:
        generation_config = _with_stops(base.generation_config, extras.data)
        with replaced(base, "generation_config", generation_config), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            model.save_pretrained(folder, state_dict=_adapter_state(model) if has_adapters(model) else None)
        _save_tokenizer(extras, folder)
    except Exception as error:  # safetensors and tokenizers report a full disk with classes of their own
        raise OSError(error) from error
    prompt_format = extras.data.prompt_format if extras.data else PromptFormat()
    prompt_format.write(folder)


def _adapter_state(model: PreTrainedModel) -> dict:
    """A tied head shares the embedding's trained rows. PEFT would store them twice, and warn of that on loading."""
    distinct = dict(model.named_parameters())
    return {name: value for name, value in model.state_dict().items() if TOKEN_ROWS not in name or name in distinct}


def _save_tokenizer(extras: Extras, folder: Path) -> None:
    if extras.data is None:
        if hasattr(extras.tokenizer, "save_pretrained"):
            extras.tokenizer.save_pretrained(folder)  # type: ignore[union-attr]
        return
    vocabulary = extras.data.vocabulary
    if hasattr(vocabulary.tokenizer, "save_pretrained"):
        with replaced(vocabulary.tokenizer, "chat_template", vocabulary.chat_template):
            vocabulary.tokenizer.save_pretrained(folder)


def stop_tokens(config: GenerationConfig | None) -> list[int]:
    stops = getattr(config, "eos_token_id", None)
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


def _with_stops(config: GenerationConfig, data: PreparedData | None) -> GenerationConfig:
    known = stop_tokens(config)
    trained = data.splits["train"].table.stats.stops if data and "train" in data.splits else []
    new = [token for token in trained if token not in known]
    if not new:
        return config
    config = copy.deepcopy(config)
    config.eos_token_id = known + new
    return config
