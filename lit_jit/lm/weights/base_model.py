"""The base model in a checkpoint: its frozen weights stay out, and a checksum of them identifies it wherever it is."""

import re
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_jit.data.encoding.vocabulary import Tokenizer
from lit_jit.lm.errors import ModelError
from lit_jit.lm.internals import was_loaded
from lit_jit.lm.lora import base_of, has_adapters
from lit_jit.lm.weights.added_tokens import added_tokens, embedding_rows, stored_rows
from lit_jit.lm.weights.sharding import whole

TOKEN_ROWS = "trainable_tokens_delta"  # in the names of PEFT's weights for `train_tokens`
_CHUNK = 1 << 22
# Training changes a model in place, and its run may then be resumed in the same process.
_AT_LAST_START: WeakKeyDictionary[PreTrainedModel, str] = WeakKeyDictionary()


def without_frozen(state: dict, module: nn.Module) -> dict:
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: value for name, value in state.items() if _of_weight(name) not in frozen}


def _of_weight(name: str) -> str:
    """A quantized weight stores its scales under further names, such as `weight.absmax`."""
    return re.sub(r"\.(weight\.(absmax|quant_|nested_).*|SCB|weight_format)$", ".weight", name)


def freeze_unsaved_tokens(state: dict, module: nn.Module) -> None:
    """A run of 0.2.0 trained no added tokens, so its optimizer has no place for them."""
    if not any(TOKEN_ROWS in name for name in state):
        for name, weight in module.named_parameters():
            if TOKEN_ROWS in name:
                weight.requires_grad_(False)


def check_fits(state: dict, module: nn.Module) -> None:
    """Loading cannot be strict with the base left out, so this takes its place."""
    expected = without_frozen(module.state_dict(), module).keys()
    different = sorted(expected ^ without_frozen(state, module).keys())
    if different:
        raise ModelError(f"The checkpoint and the model differ in {different[0]}. Use the run's LoRA settings.")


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
