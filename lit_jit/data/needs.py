"""What a model tells the datamodule, so that batches are exact for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class ModelNeeds:
    tokenizer: Any = None
    vocab_size: int | None = None
    max_length: int | None = None
    thresholds: tuple[int, ...] = ()  # lengths above which the model changes how it treats every position
    why_not_packed: Callable[[int], str | None] = lambda longest: None


def rows_per_device(on_cpu: bool, packing: str) -> int:
    """The default `micro_batch_size`: about 1,000 tokens keep a CPU's matmuls efficient, and a GPU wants more."""
    return (1 if on_cpu else 4) * (4 if packing == "padded" else 1)
