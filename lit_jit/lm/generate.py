"""Batched greedy generation."""

from collections.abc import Collection, Generator

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from lit_jit.data.packing.batches import lay_out
from lit_jit.lm.attention.tree import Branches, Tree
from lit_jit.lm.forward import tree_forward
from lit_jit.lm.lora import base_of
from lit_jit.swap import replaced

Ids = list[int]
_CACHE_TOKENS = 8192  # of prompts that decode together; attention's cost grows with its square


def generate(
    model: PreTrainedModel,
    prompts: list[Ids],
    budgets: list[int],
    stops: Collection[int],
    kernel: str | None,
    may_pad: bool,
) -> list[Ids]:
    """New tokens for each prompt, without the stop token.

    With no kernel, this uses the model's own `generate`, which batches prompts of different lengths only if it may pad.
    """
    results: dict[int, Ids] = {}
    # Shapes change with every token, so compiled blocks would only recompile.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for group in _groups(prompts, budgets, mixes_lengths=bool(kernel) or may_pad):
            its_prompts = [prompts[index] for index in group]
            its_budgets = [budgets[index] for index in group]
            if kernel:
                outputs = _generate_shared(model, its_prompts, its_budgets, stops, kernel)
            else:
                outputs = _generate_stock(model, its_prompts, its_budgets, stops)
            results |= zip(group, outputs, strict=True)
    return [results[index] for index in range(len(prompts))]


def decode(model: PreTrainedModel, prompts: list[Ids], kernel: str) -> Generator[Tensor, tuple[list[int], Ids], None]:
    """Yields next-token logits, and is sent the prompts that go on with their new tokens.

    The prompts are one prefix tree in one cache, so a passage is read once for all of its questions.
    """
    device = model.device
    row = lay_out([np.array(prompt, np.int32) for prompt in prompts], sum(map(len, prompts)), share=True)
    ids, positions, ends = (
        torch.tensor(part[: row.used], device=device) for part in (row.ids, row.positions, row.ends)
    )
    seen = torch.zeros(len(prompts), row.used, dtype=torch.bool)  # which cached tokens are each prompt's own
    for index, path in enumerate(row.paths):
        seen[index, path] = True
    seen = seen.to(device)
    next_position = torch.tensor([len(prompt) for prompt in prompts], device=device)
    cache = DynamicCache()  # with no config, it drops nothing for sliding windows
    last_slots = torch.tensor([path[-1] for path in row.paths], device=device)
    logits = tree_forward(model, ids, positions, Tree(ends[None], positions[None], kernel), last_slots, cache)
    while True:
        going, tokens = yield logits
        active = torch.tensor(going, device=device)
        new_positions = next_position[active]
        next_position[active] += 1
        positions = torch.cat([positions, new_positions])
        owns_new_token = torch.arange(len(prompts), device=device)[:, None] == active
        seen = torch.cat([seen, owns_new_token], dim=1)
        branches = Branches(seen[active], new_positions[:, None] - positions)
        all_slots = torch.arange(len(going), device=device)
        logits = tree_forward(model, torch.tensor(tokens, device=device), new_positions, branches, all_slots, cache)


def _groups(prompts: list[Ids], budgets: list[int], mixes_lengths: bool) -> list[list[int]]:
    """Sorted by content, prompts with a common prefix land together."""
    order = sorted(range(len(prompts)), key=lambda index: prompts[index] if mixes_lengths else [len(prompts[index])])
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


def _generate_shared(
    model: PreTrainedModel, prompts: list[Ids], budgets: list[int], stops: Collection[int], kernel: str
) -> list[Ids]:
    outputs: list[Ids] = [[] for _ in prompts]
    steps = decode(model, prompts, kernel)
    logits = next(steps)
    active = list(range(len(prompts)))
    while True:
        going = []
        for index, token in zip(active, logits.argmax(-1).tolist(), strict=True):
            if token in stops:
                continue
            outputs[index].append(token)
            if len(outputs[index]) < budgets[index]:
                going.append(index)
        if not going:
            return outputs
        active = going
        logits = steps.send((active, [outputs[index][-1] for index in active]))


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
