"""Identifies a base model by its weights, wherever it is stored."""

from weakref import WeakKeyDictionary

import torch
import xxhash
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from lit_jit.data.vocabulary import Tokenizer
from lit_jit.lm.added_tokens import added_tokens, embedding_rows
from lit_jit.lm.lora import base_of, has_adapters

# Training changes a model in place, and its run may then be resumed in the same process.
_AT_LAST_START: WeakKeyDictionary[PreTrainedModel, str] = WeakKeyDictionary()


def base_checksum(model: PreTrainedModel, tokenizer: Tokenizer | None, resumes: bool) -> str | None:
    """None for a model that was built from a config and trains whole: it starts at random, and a checkpoint has all."""
    base = base_of(model)
    if not has_adapters(model) and not base.name_or_path:
        return None
    if not resumes or base not in _AT_LAST_START:
        _AT_LAST_START[base] = _checksum(model, tokenizer)
    return _AT_LAST_START[base]


def _checksum(model: PreTrainedModel, tokenizer: Tokenizer | None) -> str:
    rows = embedding_rows(model)
    first_added = min(added_tokens(base_of(model), tokenizer), default=rows)
    digest = xxhash.xxh3_64()
    for weight in model.parameters():
        if has_adapters(model) and weight.requires_grad:
            continue
        values = weight.full_tensor() if isinstance(weight, DTensor) else weight
        if values.shape[:1] == (rows,):  # the rows of added tokens start at random
            values = values[:first_added]
        digest.update(values.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
