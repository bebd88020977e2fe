"""The start-up check: does the packed path give this model's own logits?"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_jit.data.batches import make_batch
from lit_jit.data.store import Stored
from lit_jit.lm.attention import Tree, attention_set_to
from lit_jit.lm.forward import packed_logits
from lit_jit.lm.generate import decode

_SHORT = 12
_REACH = re.compile(r"window|chunk_size|floor_scale")  # settings that only show on an example longer than they are


@dataclass
class Verdict:
    why_not: str | None = None
    windows: set[int] = field(default_factory=set)
    decodes: bool = False  # generation can share a cache between examples too


def rotary_thresholds(config: Any) -> tuple[int, ...]:
    """Longrope switches every position's frequencies once the longest in the batch passes these."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    tables = [table for table in (parameters, *parameters.values()) if isinstance(table, dict)]
    return tuple({t["original_max_position_embeddings"] for t in tables if t.get("rope_type") == "longrope"})


def probe_length(config: Any, longest: int) -> int:
    settings = config.get_text_config().to_dict()
    reaches = [
        value for name, value in settings.items() if _REACH.search(name) and type(value) is int and value < longest
    ]
    return max(min(max([_SHORT, *(value + 8 for value in reaches)]), longest), 4)


def probe(model: Any, length: int) -> Verdict:
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return Verdict("the auxiliary loss of a mixture is taken over each example's own tokens")
    if not getattr(model, "_supports_attention_backend", False):
        return Verdict(f"{model.config.model_type} models do not take another attention function")
    verdict = Verdict()
    with _evaluating(model):
        try:
            verdict.why_not = _compare(model, length, verdict)
        except Exception as error:  # whatever an unknown architecture does with inputs that it did not expect
            verdict.why_not = f"the model refuses packed rows ({str(error).strip().partition(chr(10))[0][:200]})"
    return verdict


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.random.fork_rng([]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _compare(model: Any, length: int, verdict: Verdict) -> str | None:
    rng, size = np.random.default_rng(0), model.get_input_embeddings().num_embeddings
    first, other, third = rng.integers(size, size=(3, length), dtype=np.int32)
    branch = np.concatenate([first[: length // 2], other[length // 2 :]])
    precise = all(p.dtype.itemsize >= 4 for p in model.parameters())
    precise &= model.device.type == "cpu" or torch.get_float32_matmul_precision() == "highest"
    tolerance = 1e-4 if precise else 5e-2

    def packed(rows: list[list[np.ndarray]]) -> Tensor:
        """Logits for the last few tokens of each sequence but the first, in slot order."""
        stored = [
            [Stored(ids, np.arange(length) >= max(length - 4, length // 2 + 1), 1.0, None) for ids in row]
            for row in rows
        ]
        stored[0][0].loss[:] = False
        batch = make_batch(stored, 2 * length, "shared")
        batch = {key: value.to(model.device) for key, value in batch.items() if isinstance(value, Tensor)}
        return packed_logits(model, batch, Tree(batch["ends"], batch["position_ids"], "sdpa", windows=verdict.windows))

    def own(ids: np.ndarray) -> Tensor:
        with attention_set_to(model, "eager"):  # SDPA drops soft caps
            return model(input_ids=torch.tensor(ids[None], device=model.device).long(), use_cache=False).logits[0, -5:]

    # The branch that is compared comes second in its row, after one that it must not see.
    first[length // 2], branch[length // 2] = 0, 1
    actual = packed([[first, branch], [third]])
    count = len(actual) // 2
    references = [own(branch), own(third)]
    if (error := _distance(actual, torch.cat([logits[-count - 1 : -1] for logits in references]))) > tolerance:
        return f"packed rows change this model's logits by {error:.1g} of their size"
    # Untrained weights can hide a leak within the tolerance, but not from a change to the neighbour alone.
    changed = np.concatenate([first[: length // 2 + 1], third[length // 2 + 1 :]])
    if _distance(packed([[changed, branch], [third]]), actual) > tolerance / 20:
        return "examples in a packed row would see each other through a layer other than attention"
    try:
        steps = decode(model, [branch[:-1].tolist(), third[:-1].tolist()], "sdpa")
        next(steps)
        decoded = steps.send(([0, 1], [int(branch[-1]), int(third[-1])]))
        verdict.decodes = _distance(decoded, torch.stack([logits[-1] for logits in references])) <= tolerance
    except Exception:  # a cache of its own kind; `generate` knows it
        verdict.decodes = False
    return None


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).float().norm() / expected.float().norm().clamp(min=1e-30)).nan_to_num(torch.inf))
