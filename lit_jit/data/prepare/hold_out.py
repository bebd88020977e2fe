"""Chooses validation examples from the training data, in whole groups such as passages."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from lit_jit.data.encoding.vocabulary import plain
from lit_jit.data.example import Example


class HeldOut:
    """Takes groups in an order that the seed and their text decide, until they make up the fraction."""

    def __init__(self, examples: Iterable[Example], fraction: float, seed: int) -> None:
        self._seed = seed
        self._keys: set[bytes] = set()
        sizes = Counter(map(self._key, examples))
        wanted = fraction * sizes.total()
        for key in sorted(sizes):
            leaves_one_for_training = len(self._keys) < len(sizes) - 1
            if wanted >= sizes[key] / 2 and leaves_one_for_training:
                self._keys.add(key)
                wanted -= sizes[key]
        if not self._keys and len(sizes) > 1:
            smallest = min(sorted(sizes), key=sizes.__getitem__)
            self._keys.add(smallest)
        self.count = sum(sizes[key] for key in self._keys)
        self.total = sizes.total()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def __contains__(self, example: Example) -> bool:
        return self._key(example) in self._keys

    def _key(self, example: Example) -> bytes:
        text = " ".join(plain(example.group).split())
        return hashlib.blake2b(f"{self._seed} {text}".encode(errors="replace"), digest_size=12).digest()
