"""Reads, splits and tokenizes a source into tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from tqdm.auto import tqdm

from lit_jit.data.cache import CacheEntry, cached
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.hold_out import HeldOut
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.reader import ExampleReader
from lit_jit.data.notices import Notices
from lit_jit.data.sources.split import Split
from lit_jit.data.store import TableStats, write_table
from lit_jit.data.tokens import Encoder, Tokens
from lit_jit.data.vocabulary import Vocabulary

_CHUNK_CHARS = 1 << 20  # that go to the tokenizer at once
_LEAST_CHARS = 200  # that an example counts as

_Read = tuple[Layout, Example]


@dataclass
class LastEntry:
    """Every stage of a Trainer asks again, and a tokenizer that cannot be cached would then run again."""

    key: tuple | None = None
    entry: CacheEntry | None = None


@dataclass
class Tokenizing:
    splits: dict[str, Split]
    reader: ExampleReader
    vocabulary: Vocabulary
    max_example_length: int
    special_tokens: bool
    val_fraction: float  # of "train" that becomes "val", where there is none
    seed: int
    shows_progress: bool

    def run(self, last: LastEntry) -> CacheEntry:
        contents = {role: split.digest() for role, split in self.splits.items()}
        hold_out = (self.val_fraction, self.seed) if self._holds_out else None
        settings = (contents, self.reader, self.max_example_length, self.special_tokens, hold_out)
        tokenizer_digest = self.vocabulary.digest()
        key = (settings, tokenizer_digest or self.vocabulary.tokenizer)
        if last.key != key or last.entry is None or not last.entry.folder.exists():
            last.entry = cached(key if tokenizer_digest else None, self._build)
            last.key = key
        return last.entry

    @property
    def _holds_out(self) -> bool:
        return bool(self.val_fraction) and self.splits.keys() == {"train"}

    def _build(self, folder: Path) -> CacheEntry:
        notices = Notices()
        escape = None if self.special_tokens else partial(self.vocabulary.escape, notices=notices)
        streams: dict[str, Iterable[_Read]] = {}
        for role, split in self.splits.items():
            streams[role] = self.reader.read(split, notices, escape)
        if self._holds_out and (held_out := self._held_out(notices)):
            validation: list[_Read] = []  # fills while "train" is written
            streams = {"train": _divert(streams["train"], held_out, validation), "val": validation}
        stats = {role: self._write(folder, role, stream, notices) for role, stream in streams.items()}
        if "train" in stats and not stats["train"].target_weight:
            why = "; ".join(notices.messages()) or "every weight is 0, or there are no tokens"
            raise DataError(f"{self.splits['train'].name} leaves nothing to train on: {why}.")
        return CacheEntry(folder, stats, notices.messages())

    def _held_out(self, notices: Notices) -> HeldOut:
        split = self.splits["train"]
        examples = (example for _, example in self.reader.read(split, Notices()))
        held_out = HeldOut(examples, self.val_fraction, self.seed)
        if not held_out:
            notices.add(f"{split.name} has one passage or prompt only, so nothing was held out. Give val_source.")
        return held_out

    def _write(self, folder: Path, role: str, stream: Iterable[_Read], notices: Notices) -> TableStats:
        encoder = Encoder(self.vocabulary, self.max_example_length, scoring=role != "train", notices=notices)
        shown = iter(tqdm(stream, f"Tokenizing {role}", unit=" examples", delay=1, disable=not self.shows_progress))
        layout, first = next(shown)
        examples = chain([first], (example for _, example in shown))
        stats = write_table(folder / f"{role}.arrow", _encoded(examples, layout, encoder), layout.name)
        stats.shortened = encoder.shortened
        stats.skipped = encoder.skipped
        return stats


def _divert(stream: Iterable[_Read], held_out: HeldOut, aside: list[_Read]) -> Iterator[_Read]:
    for layout, example in stream:
        if example in held_out:
            aside.append((layout, example))
        else:
            yield layout, example


def _encoded(examples: Iterable[Example], layout: Layout, encoder: Encoder) -> Iterator[Tokens]:
    chunk: list[Example] = []
    size = 0
    for example in examples:
        chunk.append(example)
        size += example.characters + _LEAST_CHARS
        if size > _CHUNK_CHARS:
            yield from layout.encode(chunk, encoder)
            chunk = []
            size = 0
    yield from layout.encode(chunk, encoder)
