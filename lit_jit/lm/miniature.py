"""A model of the same architecture that is cheap to run, for the start-up check of a large one."""

import copy
import re
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel

from lit_jit.lm.internals import build_from_config
from lit_jit.lm.lora import base_of
from lit_jit.lm.sharding import unsharded_kind

REACH = re.compile(r"window|chunk_size|floor_scale")  # settings that only show on an example longer than they are
_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff")
_VOCABULARY = 256
_HEADS = 2
_FIRST_REACH = 6


@dataclass(frozen=True)
class Miniature:
    model: PreTrainedModel
    reaches: dict[int, int]  # the real ones, by those that stand in for them


def reaches_within(config: PretrainedConfig, longest: int) -> dict[str, int]:
    settings = config.get_text_config().to_dict().items()
    found = {name: value for name, value in settings if REACH.search(name) and not name.endswith("layers")}
    return {name: value for name, value in found.items() if type(value) is int and 0 < value < longest}


def miniature(model: PreTrainedModel, longest: int) -> Miniature:
    """It keeps every layer and the heads' size, since patterns of layers and rotary tables depend on those."""
    whole = copy.deepcopy(model.config)
    vars(whole).pop("quantization_config", None)
    config = whole.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shares_keys = getattr(config, "num_key_value_heads", None) not in (None, config.num_attention_heads)
    changes: dict[str, int | None] = {"num_attention_heads": _HEADS, "hidden_size": _HEADS * head_dim}
    changes |= {"num_key_value_heads": 1 if shares_keys else _HEADS, "word_embed_proj_dim": _HEADS * head_dim}
    changes |= {"vocab_size": _VOCABULARY, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    changes |= {name: 16 for name, value in config.to_dict().items() if _WIDTH.search(name) and type(value) is int}
    real = {name: value for name, value in reaches_within(whole, longest).items() if "pattern" not in name}
    small = {value: min(value, _FIRST_REACH + rank) for rank, value in enumerate(sorted(set(real.values())))}
    changes |= {name: small[value] for name, value in real.items()}
    for name, value in changes.items():
        if hasattr(config, name):
            setattr(config, name, value)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        built = build_from_config(unsharded_kind(base_of(model)), whole)
    return Miniature(built, {stand_in: value for value, stand_in in small.items()})
