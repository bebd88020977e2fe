"""Batched greedy generation."""

from collections.abc import Collection, Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from lit_jit.data.batches import lay_out
from lit_jit.lm.attention import Branches, Tree
from lit_jit.lm.forward import tree_forward
from lit_jit.lm.lora import base_of

_CACHE_TOKENS = 8192  # of prompts that decode together; attention's cost grows with its square


def decode(model: Any, prompts: list[list[int]], kernel: str) -> Generator[Tensor, tuple[list[int], list[int]], None]:
    """Yields next-token logits, and is sent the prompts that go on with their new tokens.

    The prompts are one prefix tree in one cache, so a passage is read once for all of its questions.
    """
    device = model.device
    layout, slots = lay_out([np.array(prompt, np.int32) for prompt in prompts], sum(map(len, prompts)), share=True)
    ids, positions, ends = torch.from_numpy(layout[:, : max(path[-1] for path in slots) + 1].copy()).to(device)
    seen = torch.zeros(len(prompts), len(ids), dtype=torch.bool)
    for index, path in enumerate(slots):
        seen[index, path] = True
    seen, next_position = seen.to(device), torch.tensor([len(prompt) for prompt in prompts], device=device)
    cache = {"cache": DynamicCache(), "use_cache": True}  # with no config, it drops nothing for sliding windows
    last = torch.tensor([path[-1] for path in slots], device=device)
    logits = tree_forward(model, ids, positions, Tree(ends[None], positions[None], kernel), last, **cache)
    while True:
        going, tokens = yield logits
        active = torch.tensor(going, device=device)
        now = next_position[active]
        next_position[active] += 1
        positions = torch.cat([positions, now])
        seen = torch.cat([seen, torch.arange(len(prompts), device=device)[:, None] == active], dim=1)
        branches = Branches(seen[active], now[:, None] - positions)
        everyone = torch.arange(len(going), device=device)
        logits = tree_forward(model, torch.tensor(tokens, device=device), now, branches, everyone, **cache)


def generate(
    model: Any, prompts: list[list[int]], budgets: list[int], stops: Collection[int], kernel: str | None, pad: bool
) -> list[list[int]]:
    """New tokens for each prompt, without the stop token. `kernel=None` uses the model's own `generate`, which
    batches prompts of different lengths only with `pad`."""
    results: dict[int, list[int]] = {}
    # Shapes change with every token, so compiled blocks would only recompile.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for group in _groups(prompts, budgets, mixed=bool(kernel) or pad):
            chosen, limits = [prompts[i] for i in group], [budgets[i] for i in group]
            outputs = _shared(model, chosen, limits, stops, kernel) if kernel else _stock(model, chosen, limits, stops)
            results |= zip(group, outputs, strict=True)
    return [results[index] for index in range(len(prompts))]


def _groups(prompts: list[list[int]], budgets: list[int], mixed: bool) -> list[list[int]]:
    groups: list[list[int]] = []
    size = 0
    for index in sorted(range(len(prompts)), key=lambda i: prompts[i] if mixed else [len(prompts[i])]):
        size += len(prompts[index]) + budgets[index]
        if not groups or size > _CACHE_TOKENS or not mixed and len(prompts[index]) != len(prompts[groups[-1][0]]):
            groups.append([])
            size = len(prompts[index]) + budgets[index]
        groups[-1].append(index)
    return groups


def _shared(
    model: Any, prompts: list[list[int]], budgets: list[int], stops: Collection[int], kernel: str
) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in prompts]
    steps = decode(model, prompts, kernel)
    logits, active = next(steps), list(range(len(prompts)))
    while True:
        going = []
        for index, token in zip(active, logits.argmax(-1).tolist(), strict=True):
            if token not in stops:
                outputs[index].append(token)
                going += [index] * (len(outputs[index]) < budgets[index])
        if not (active := going):
            return outputs
        logits = steps.send((active, [outputs[index][-1] for index in active]))


def _stock(model: Any, prompts: list[list[int]], budgets: list[int], stops: Collection[int]) -> list[list[int]]:
    width, filler = max(map(len, prompts)), min(stops)
    ids = torch.tensor([[filler] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    base = base_of(model)
    # Replaced, not overridden: a repetition penalty or the like in the model's own would leak into "greedy".
    greedy = GenerationConfig(max_new_tokens=max(budgets), eos_token_id=sorted(stops), pad_token_id=filler)
    own, base.generation_config = base.generation_config, greedy
    try:
        rows = base.generate(input_ids=ids, attention_mask=mask, synced_gpus=False)[:, width:].tolist()
    finally:
        base.generation_config = own
    ends = [next((at for at, token in enumerate(row) if token in stops), len(row)) for row in rows]
    return [row[: min(end, budget)] for row, end, budget in zip(rows, ends, budgets, strict=True)]
