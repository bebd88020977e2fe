"""Reads, splits and tokenizes a source into tables."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lit_jit.data.errors import DataError
from lit_jit.data.examples import Example, ExampleReader
from lit_jit.data.notices import Notices
from lit_jit.data.source import Split
from lit_jit.data.store import TokenTable, cached, write_table
from lit_jit.data.tokens import Encoder, Tokens
from lit_jit.data.vocabulary import Vocabulary, plain

_CHUNK_CHARS = 1 << 20


@dataclass
class Preparation:
    reader: ExampleReader
    vocabulary: Vocabulary
    limit: int
    special_tokens: bool
    progress: bool

    def tables(
        self, splits: dict[str, Split], hold_out: float, seed: int, recent: dict[str, Any]
    ) -> tuple[dict[str, TokenTable], dict[str, Any]]:
        """A table for each split, and facts about them. `hold_out` moves that share of "train" to "val".

        `recent` carries the last answer between one datamodule's calls, since every Trainer stage asks again.
        """
        contents = {role: split.digest() for role, split in splits.items()}
        key = (contents, self.reader, self.limit, self.special_tokens, hold_out, seed if hold_out else None)
        tokenizer = self.vocabulary.digest()
        if recent.get("key") != (key, tokenizer or self.vocabulary.tokenizer) or not recent["folder"].exists():
            folder, facts = cached(
                (key, tokenizer) if tokenizer else None, partial(self._build, splits, hold_out, seed)
            )
            recent.update(key=(key, tokenizer or self.vocabulary.tokenizer), folder=folder, facts=facts)
        facts = recent["facts"]
        return {role: TokenTable(recent["folder"] / f"{role}.arrow") for role in facts["splits"]}, facts

    def _build(self, splits: dict[str, Split], hold_out: float, seed: int, folder: Path) -> dict[str, Any]:
        notices = Notices()
        escape = None if self.special_tokens else partial(self.vocabulary.escape, notices=notices)
        streams: dict[str, Iterable[Example]] = {
            role: self.reader.read(split, notices, escape) for role, split in splits.items()
        }
        if hold_out and (held := self._held_out(splits["train"], hold_out, seed, notices)):
            validation: list[Example] = []  # fills while "train" is written
            streams = {"train": _divert(streams["train"], held, seed, validation), "val": validation}
        facts = {}
        for role, examples in streams.items():
            encoder = Encoder(self.vocabulary, self.limit, role != "train", notices)
            shown = tqdm(examples, f"Tokenizing {role}", unit=" examples", delay=1, disable=not self.progress)
            facts[role] = write_table(folder / f"{role}.arrow", _encoded(shown, encoder))
            facts[role] |= {"shortened": encoder.shortened, "skipped": encoder.skipped}
        if "train" in facts and not facts["train"]["target_weight"]:
            why = "; ".join(notices.messages()) or "every weight is 0, or there are no tokens"
            raise DataError(f"{splits['train'].name} leaves nothing to train on: {why}.")
        return {"splits": facts, "notices": notices.messages()}

    def _held_out(self, split: Split, fraction: float, seed: int, notices: Notices) -> set[bytes]:
        """Whole groups, in an order that the seed and their text decide, until they make up the fraction."""
        sizes = Counter(_group_key(example, seed) for example in self.reader.read(split, Notices()))
        held: set[bytes] = set()
        wanted = fraction * sizes.total()
        for key in sorted(sizes):
            if wanted >= sizes[key] / 2 and len(held) < len(sizes) - 1:
                held.add(key)
                wanted -= sizes[key]
        if not held and len(sizes) > 1:
            held.add(min(sorted(sizes), key=sizes.__getitem__))
        if not held:
            notices.add(f"{split.name} has one passage or prompt only, so nothing was held out. Give val_source.")
        return held


def _group_key(example: Example, seed: int) -> bytes:
    text = " ".join(plain(example.group).split())
    return hashlib.blake2b(f"{seed} {text}".encode(errors="replace"), digest_size=12).digest()


def _divert(examples: Iterable[Example], held: set[bytes], seed: int, aside: list[Example]) -> Iterator[Example]:
    for example in examples:
        if _group_key(example, seed) in held:
            aside.append(example)
        else:
            yield example


def _encoded(examples: Iterable[Example], encoder: Encoder) -> Iterator[Tokens]:
    chunk: list[Example] = []
    size = 0
    for example in examples:
        chunk.append(example)
        size += len(example.prompt) + len(example.completion or "") + 200
        if size > _CHUNK_CHARS:
            yield from encoder.encode(chunk)
            chunk, size = [], 0
    yield from encoder.encode(chunk)
