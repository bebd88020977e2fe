"""Writes weights as they come, a few layers to a file, so that the whole model is never in memory."""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from lit_jit.heap import release_freed_memory

_ONE_FILE_BYTES = 2_000_000_000
_SHARD_BYTES = 400_000_000
_BLOCK = re.compile(r".*?\.\d+\.")


class Shards:
    """Each goes through `save_pretrained`, which gives the weights the names and shapes of the original checkpoint."""

    def __init__(self, twin: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
        self._twin = twin
        self._dtype = dtype
        self._folder = folder
        total = sum(weight.numel() for weight in twin.parameters()) * dtype.itemsize
        self._limit = _SHARD_BYTES if total > _ONE_FILE_BYTES else float("inf")
        self._held: dict[str, Tensor] = {}
        self._files: list[Path] = []
        self._bytes = 0

    def add(self, weights: dict[str, Tensor]) -> None:
        for name, value in weights.items():
            value = value.to(self._dtype if value.is_floating_point() else value.dtype).contiguous()
            is_full = sum(held.nbytes for held in self._held.values()) + value.nbytes > self._limit
            if is_full and self._held and _block_of(name) != _block_of(next(reversed(self._held))):
                self._write()  # between blocks, since a checkpoint may join several weights of one
            self._held[name] = value
            self._bytes += value.nbytes

    def finish(self) -> None:
        self._write()
        if len(self._files) == 1:
            self._files[0].rename(self._folder / "model.safetensors")
            return
        places: dict[str, str] = {}
        for number, path in enumerate(self._files, 1):
            name = f"model-{number:05d}-of-{len(self._files):05d}.safetensors"
            with safe_open(path.rename(self._folder / name), "pt") as file:
                places |= dict.fromkeys(file.keys(), name)
        index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    def _write(self) -> None:
        self._twin.save_pretrained(self._folder, state_dict=self._held, max_shard_size="1000GB")
        self._files.append((self._folder / "model.safetensors").rename(self._folder / f".{len(self._files)}.shard"))
        self._held = {}
        release_freed_memory()


def _block_of(name: str) -> str:
    return match[0] if (match := _BLOCK.match(name)) else name
