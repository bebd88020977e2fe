"""Lets equal blocks share a graph although each writes to its own slot of a key-value cache.

transformers hands every block one cache, even in training, and the block indexes it with its `layer_idx`. Dynamo
specialises on that index and compiles once per layer. Handing each block its own slot hides the index.
"""

from typing import Any

from torch import nn


class _Slot:
    """The cache, with `update` bound to one layer."""

    def __init__(self, cache: Any, index: int) -> None:
        self.__dict__.update(whole=cache, layer=cache.layers[index])

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.whole, name, value)


def slot_index(module: nn.Module) -> int | None:
    """The one cache slot that `module` uses, if there is exactly one."""
    indices = {getattr(part, "layer_idx", None) for part in module.modules()} - {None}
    index = indices.pop() if len(indices) == 1 else None
    # A module that holds its blocks makes or returns the cache, so it needs the real one.
    return index if isinstance(index, int) and not hasattr(module, "base_model") else None


def bind(value: Any, index: int) -> Any:
    """`value`, or its slot if it is a plain transformers cache."""
    kind = type(value)
    if kind.__name__ == "DynamicCache" and kind.__module__.startswith("transformers."):
        plain = all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in value.layers)
        if plain and index < len(value.layers) and not getattr(value, "offloading", False):
            return _Slot(value, index)
    return value
