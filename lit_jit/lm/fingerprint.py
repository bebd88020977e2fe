"""Identifies a base model by its weights, wherever it is stored."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from lit_jit.data.vocabulary import Tokenizer
from lit_jit.lm.adapter_state import TOKEN_ROWS
from lit_jit.lm.added_tokens import added_tokens, embedding_rows, stored_rows
from lit_jit.lm.internals import was_loaded
from lit_jit.lm.lora import base_of, has_adapters
from lit_jit.lm.sharding import whole

_CHUNK = 1 << 22
# Training changes a model in place, and its run may then be resumed in the same process.
_AT_LAST_START: WeakKeyDictionary[PreTrainedModel, str] = WeakKeyDictionary()


def base_checksum(model: PreTrainedModel, tokenizer: Tokenizer | None, starts_anew: bool) -> str | None:
    """None for a model that was built from a config and trains whole: it starts at random, and a checkpoint has all."""
    base = base_of(model)
    if not has_adapters(model) and not was_loaded(base):
        return None
    if starts_anew or base not in _AT_LAST_START:
        _AT_LAST_START[base] = _checksum(model, tokenizer)
    return _AT_LAST_START[base]


def _checksum(model: PreTrainedModel, tokenizer: Tokenizer | None) -> str:
    """New rows of the embeddings start at random. They count only where they are frozen, and so in no checkpoint."""
    base = base_of(model)
    rows = embedding_rows(model)
    counted = min([rows, stored_rows(base) or rows, *added_tokens(base, tokenizer)])
    if has_adapters(model) and not any(TOKEN_ROWS in name for name, _ in model.named_parameters()):
        counted = rows
    weights = (whole(weight) for weight in model.parameters() if not (has_adapters(model) and weight.requires_grad))
    return checksum_of(weight[:counted] if weight.shape[:1] == (rows,) else weight for weight in weights)


def checksum_of(tensors: Iterable[Tensor]) -> str:
    """Of their values, whichever type holds them."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        for part in tensor.data.reshape(-1).split(_CHUNK):
            digest.update((part.float() if part.is_floating_point() else part).cpu().numpy().data)
    return digest.hexdigest()
