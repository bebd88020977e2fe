"""Lets equal blocks share a graph although each writes to its own slot of a key-value cache.

transformers hands every block one cache, even in training, and the block indexes it with its `layer_idx`. Dynamo
specialises on that index and compiles once per layer. Handing each block its own slot hides the index. Remove this once
`tests/jit` finds one graph for all layers without it.
"""

from typing import TYPE_CHECKING, Generic, TypeVar

from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import DynamicCache, EncoderDecoderCache

Value = TypeVar("Value")


class _Slot:
    """The cache, with `update` bound to one layer."""

    def __init__(self, cache: "DynamicCache", index: int) -> None:
        self.__dict__.update(whole=cache, layer=cache.layers[index])

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: object, **kwargs: object) -> object:
        return self.layer.update(keys, values, *args, **kwargs)

    def __getattr__(self, name: str) -> "DynamicCache":
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.whole, name, value)


class _Own(Generic[Value]):
    """Stands for a list or dict by layer, and gives the block's own entry whatever the index."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __getitem__(self, index: int) -> Value:
        return self.value

    def __setitem__(self, index: int, value: Value) -> None:
        self.value = value

    def get(self, index: int, default: object = None) -> Value:
        return self.value


class _DecoderSlot(_Slot):
    """A decoder's layers also read their slot back, and no other."""

    def __init__(self, cache: "DynamicCache", index: int) -> None:
        super().__init__(cache, index)
        self.__dict__.update(layers=_Own(self.layer), length=len(cache))

    def get_seq_length(self, *index: int, **named: int) -> int:
        # Even asking whether the index is None would make Dynamo compile for its value.
        return self.layer.get_seq_length() if len(index) + len(named) else self.whole.get_seq_length()

    def __len__(self) -> int:
        return self.length


def slot_index(module: nn.Module) -> int | None:
    """The one cache slot that `module` uses, if there is exactly one."""
    indices = {getattr(part, "layer_idx", None) for part in module.modules()} - {None}
    index = indices.pop() if len(indices) == 1 else None
    # A module that holds its blocks makes or returns the cache, so it needs the real one.
    return index if isinstance(index, int) and not hasattr(module, "base_model") else None


class Slots:
    """The slots of one call."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._pairs: list[tuple[EncoderDecoderCache, EncoderDecoderCache]] = []

    def bind(self, value: "DynamicCache") -> object:
        """`value`, or its slot if it is a plain transformers cache."""
        if self._is_plain(value):
            return _Slot(value, self._index)
        if not _is_named(value, "EncoderDecoderCache"):
            return value
        if not self._is_plain(value.self_attention_cache) or not self._is_plain(value.cross_attention_cache):
            return value
        pair = object.__new__(type(value))  # blocks ask for its class
        vars(pair).update(vars(value))
        pair.self_attention_cache = _DecoderSlot(value.self_attention_cache, self._index)
        pair.cross_attention_cache = _DecoderSlot(value.cross_attention_cache, self._index)
        pair.is_updated = _Own(bool(value.is_updated.get(self._index)))
        self._pairs.append((value, pair))
        return pair

    def write_back(self) -> None:
        for cache, pair in self._pairs:
            cache.is_updated[self._index] = pair.is_updated.value

    def _is_plain(self, cache: "DynamicCache") -> bool:
        if not _is_named(cache, "DynamicCache") or getattr(cache, "offloading", False):
            return False
        plain = all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in cache.layers)
        return plain and self._index < len(cache.layers)


def _is_named(value: object, name: str) -> bool:
    kind = type(value)
    return kind.__name__ == name and kind.__module__.startswith("transformers.")
