"""Keeps the frozen base out of the checkpoints of a model with adapters."""

import re

from torch import nn

from lit_jit.lm.errors import ModelError

TOKEN_ROWS = "trainable_tokens_delta"  # in the names of PEFT's weights for `train_tokens`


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
