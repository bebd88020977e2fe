"""Greedy generation through the model's own `generate`, for models that cannot go on from packed rows."""

from collections.abc import Collection

import torch
from transformers import GenerationConfig, PreTrainedModel

from lit_jit.lm.lora import base_of
from lit_jit.swap import replaced

Ids = list[int]
_CACHE_TOKENS = 8192  # of prompts that decode together


def generate(
    model: PreTrainedModel, prompts: list[Ids], budgets: list[int], stops: Collection[int], may_pad: bool
) -> list[Ids]:
    """New tokens for each prompt, without the stop token. Lengths are mixed in a batch only if it may pad."""
    results: dict[int, Ids] = {}
    for group in _groups(prompts, budgets, may_pad):
        outputs = _generate_stock(model, [prompts[i] for i in group], [budgets[i] for i in group], stops)
        results |= zip(group, outputs, strict=True)
    return [results[index] for index in range(len(prompts))]


def _groups(prompts: list[Ids], budgets: list[int], mixes_lengths: bool) -> list[list[int]]:
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    groups: list[list[int]] = []
    tokens = 0
    for index in order:
        needed = len(prompts[index]) + budgets[index]
        suits = bool(groups) and (mixes_lengths or len(prompts[index]) == len(prompts[groups[-1][0]]))
        if not suits or tokens + needed > _CACHE_TOKENS:
            groups.append([])
            tokens = 0
        groups[-1].append(index)
        tokens += needed
    return groups


def _generate_stock(
    model: PreTrainedModel, prompts: list[Ids], budgets: list[int], stops: Collection[int]
) -> list[Ids]:
    length = max(map(len, prompts))
    filler = min(stops)
    ids = torch.tensor([[filler] * (length - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    base = base_of(model)
    greedy = GenerationConfig(max_new_tokens=max(budgets), eos_token_id=sorted(stops), pad_token_id=filler)
    # Replaced, not overridden: a repetition penalty or the like in the model's own would leak into "greedy".
    with replaced(base, "generation_config", greedy):
        rows = base.generate(input_ids=ids, attention_mask=mask, synced_gpus=False)[:, length:].tolist()
    ends = [next((place for place, token in enumerate(row) if token in stops), len(row)) for row in rows]
    return [row[: min(end, budget)] for row, end, budget in zip(rows, ends, budgets, strict=True)]
