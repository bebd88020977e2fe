"""A chat template's markers, such as `<|im_end|>`, on a model that has never been trained on them.

Adapters leave the embeddings and the head alone, so such a model could not learn to write the marker that ends a reply.
"""

import copy
import warnings

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_jit.data.prepare.prepared import PreparedData
from lit_jit.lm.internals import stop_tokens
from lit_jit.lm.lora import base_of, token_rows
from lit_jit.lm.weights.base_model import TOKEN_ROWS
from lit_jit.lm.weights.experts import seen_unpacked

_EXAMPLES = 1000  # that are searched for markers


def untrained_markers(model: PreTrainedModel, data: PreparedData) -> list[int]:
    """None for a model whose own template this is, and that knows where its replies end."""
    vocabulary = data.vocabulary
    tokenizer = vocabulary.tokenizer
    table = data.splits["train"].table
    if not vocabulary.chat_template or not isinstance(tokenizer, PreTrainedTokenizerBase):
        return []
    if all(weight.requires_grad for weight in (base_of(model).get_output_embeddings() or model).parameters()):
        return []
    known = {vocabulary.eos, *stop_tokens(base_of(model).generation_config)}
    is_borrowed = data.prompt_format.is_chat and vocabulary.chat_template != tokenizer.chat_template
    if known.issuperset(table.stats.stops) and not is_borrowed:
        return []
    used = {*table.stats.stops, *np.frombuffer(b"".join(table.ids[:_EXAMPLES].to_pylist()), np.int32).tolist()}
    markers = {
        number
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special or (token.content.strip() and token.content in str(vocabulary.chat_template))
    }
    return sorted(markers & used - {vocabulary.eos, vocabulary.bos} - set(trained_tokens(model)))


def trained_tokens(model: PreTrainedModel) -> list[int]:
    rows = getattr(model.active_peft_config, "trainable_token_indices", None) or []
    return list(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def with_trained_tokens(model: PreTrainedModel, tokens: list[int]) -> PreTrainedModel:
    """The same adapters, with these tokens' embeddings beside them. PEFT can only add both at once."""
    import peft

    config = copy.deepcopy(model.active_peft_config)
    adapter = model.active_adapter
    tokens = list(dict.fromkeys([*trained_tokens(model), *tokens]))
    adapters = {name: weight for name, weight in model.named_parameters() if adapter in name.split(".")}
    trains = {weight: weight.requires_grad for weight in model.parameters()}  # the user may have chosen
    originals = {
        name: layer.original_module
        for name, layer in base_of(model).named_modules()
        if isinstance(layer, peft.utils.ModulesToSaveWrapper)
    }
    base = model.unload()
    for name, original in originals.items():  # before 0.22, PEFT leaves the trained copies in their place
        base.set_submodule(name, original)
    config.trainable_token_indices = token_rows(base, tokens, config)
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"), seen_unpacked(base):
        again = peft.get_peft_model(base, config, adapter, revision=config.revision)
    for weight, does_train in trains.items():
        weight.requires_grad_(does_train)
    for name, old in adapters.items():
        new = again.get_parameter(name)
        new.data = torch.cat([old.data, new.data[len(old) :].to(old)]) if TOKEN_ROWS in name else old.data
        new.requires_grad_(trains[old])
    return again
