"""Reads, splits and tokenizes a source into tables, and caches them for the same content, settings and code."""

import ast
import dataclasses
import datetime
import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import datasets
from filelock import FileLock
from tqdm.auto import tqdm

from lit_jit import data
from lit_jit.data.chat.template import ChatTemplate, reads_clock
from lit_jit.data.diagnostics import advice
from lit_jit.data.diagnostics.notices import Messages, Notices
from lit_jit.data.encoding.tokens import Encoder, Tokens
from lit_jit.data.encoding.vocabulary import Vocabulary
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Escape
from lit_jit.data.layouts.reader import ExampleReader, Read
from lit_jit.data.prepare.hold_out import HeldOut
from lit_jit.data.prepare.store import TableStats, TokenTable, write_table
from lit_jit.data.prompt_format import PromptFormat
from lit_jit.data.sources.split import Split

_CHUNK_CHARS = 1 << 20  # that go to the tokenizer at once
_LEAST_CHARS = 200  # that an example counts as
_INDEX = "index.json"


@dataclass
class CacheEntry:
    """A folder with a table for each role."""

    folder: Path = dataclasses.field(compare=False)
    stats: dict[str, TableStats]
    messages: Messages
    prompt_format: PromptFormat

    def tables(self) -> dict[str, TokenTable]:
        return {role: TokenTable(self.folder / f"{role}.arrow", stats) for role, stats in self.stats.items()}


@dataclass
class LastEntry:
    """Every stage of a Trainer asks again, and a tokenizer that cannot be cached would then run again."""

    key: tuple | None = None
    entry: CacheEntry | None = None


@dataclass
class Tokenizing:
    """The job of turning one source's splits into token tables, with every setting that decides their content."""

    splits: dict[str, Split]
    reader: ExampleReader
    vocabulary: Vocabulary
    max_example_length: int
    special_tokens: bool
    date: datetime.date  # for a chat template that reads the clock
    val_fraction: float  # of "train" that becomes "val", where there is none
    seed: int
    shows_progress: bool
    mentions_template: bool  # where flat data passes the tokenizer's chat template by
    is_cached: bool = True
    _layouts: dict[str, dict[Layout, None]] = field(default_factory=dict, init=False)  # that each role's rows had
    _has_turns: bool = field(default=False, init=False)  # of preference pairs, whose layout does not say

    def run(self, last: LastEntry) -> CacheEntry:
        contents = {role: split.digest() for role, split in self.splits.items()}
        hold_out = (self.val_fraction, self.seed) if self._holds_out else None
        chat = (self.vocabulary.chat_template, self.mentions_template, reads_clock(self.vocabulary) and self.date)
        settings = (contents, self.reader, self.max_example_length, self.special_tokens, hold_out, chat)
        tokenizer_digest = self.vocabulary.digest()
        key = (settings, tokenizer_digest or self.vocabulary.tokenizer)
        if last.key != key or last.entry is None or not last.entry.folder.exists():
            last.entry = cached(
                key if self.is_cached and tokenizer_digest and not self.reader.limit else None, self._build
            )
            last.key = key
        return last.entry

    def in_memory(self, split: Split, notices: Notices) -> TokenTable:
        """For training, with no cache."""
        examples = self.reader.read(split, notices, self.escape(notices))
        return TokenTable.in_memory(_encoded(examples, self.encoder(scoring=False, notices=notices), {}))

    def escape(self, notices: Notices) -> Escape | None:
        return None if self.special_tokens else partial(self.vocabulary.spellings.escape, notices=notices)

    def encoder(self, scoring: bool, notices: Notices) -> Encoder:
        template = ChatTemplate(self.vocabulary, self.date)
        return Encoder(self.vocabulary, template, self.max_example_length, scoring, notices)

    @property
    def _holds_out(self) -> bool:
        return bool(self.val_fraction) and self.splits.keys() == {"train"}

    def _build(self, folder: Path) -> CacheEntry:
        notices = Notices()
        streams: dict[str, Iterable[Read]] = {}
        for role, split in self.splits.items():
            streams[role] = self.reader.read(split, notices, self.escape(notices))
        if self._holds_out and (held_out := self._held_out(notices)):
            validation: list[Read] = []  # fills while "train" is written
            streams = {"train": _divert(streams["train"], held_out, validation), "val": validation}
        stats = {role: self._write(folder, role, stream, notices) for role, stream in streams.items()}
        if "train" in stats and not stats["train"].target_weight:
            why = "; ".join(notices.messages().warnings) or "every weight is 0, or there are no tokens"
            raise DataError(f"{self.splits['train'].name} leaves nothing to train on: {why}.")
        layouts = list(next(iter(self._layouts.values())))
        if self.reader.labelled and not self._has_turns:
            advice.on_chat_template(layouts, bool(self.vocabulary.chat_template) and self.mentions_template, notices)
        entry = CacheEntry(folder, stats, notices.messages(), self._prompt_format(layouts[0], stats))
        entry.messages.warnings += advice.on_overlap(entry.tables())
        return entry

    def _held_out(self, notices: Notices) -> HeldOut:
        split = self.splits["train"]
        examples = (example for _, example in self.reader.read(split, Notices()))
        held_out = HeldOut(examples, self.val_fraction, self.seed)
        if held_out.total == self.reader.limit:  # a preview, which has not seen the rest
            return held_out
        if not held_out:
            notices.add(
                f"{split.name} has one passage or prompt only, so nothing was held out. Give val_source (--val-data)."
            )
        else:
            advice.on_share_held_out(held_out, self.val_fraction, notices)
        return held_out

    def _write(self, folder: Path, role: str, stream: Iterable[Read], notices: Notices) -> TableStats:
        encoder = self.encoder(scoring=role != "train", notices=notices)
        is_hidden = None if self.shows_progress else True  # None shows it on a terminal only
        shown = tqdm(stream, f"Tokenizing {role}", unit=" examples", delay=1, disable=is_hidden)
        layouts = self._layouts[role] = {}
        stats = write_table(folder / f"{role}.arrow", _encoded(shown, encoder, layouts))
        stats.layout = " and ".join(dict.fromkeys(layout.name for layout in layouts))
        stats.shortened = encoder.shortened
        stats.skipped = encoder.skipped
        stats.stops = sorted(encoder.stops)
        stats.has_free_answers = encoder.has_free_answers
        self._has_turns |= stats.has_pairs and encoder.has_turns
        return stats

    def _prompt_format(self, layout: Layout, stats: dict[str, TableStats]) -> PromptFormat:
        # SQuAD's own answers keep their fixed room, so that scores stay comparable.
        keeps_room = self.reader.squad_only and not any(table.has_free_answers for table in stats.values())
        has_answers = layout.name != "text" and not keeps_room
        return PromptFormat(
            layout=layout.name,
            prompt=layout.prompt_template,
            is_chat=layout.name == "chat" or self._has_turns or (layout.as_chat and layout.is_flat),
            is_users_template=layout.prompt is not None,
            special_tokens=self.special_tokens,
            longest_answer=max(table.longest_answer for table in stats.values()) if has_answers else 0,
            completion=layout.completion.text if layout.completion else "",
        )


def _divert(stream: Iterable[Read], held_out: HeldOut, aside: list[Read]) -> Iterator[Read]:
    for layout, example in stream:
        if example in held_out:
            aside.append((layout, example))
        else:
            yield layout, example


def _encoded(stream: Iterable[Read], encoder: Encoder, layouts: dict[Layout, None]) -> Iterator[Tokens]:
    """In chunks of one layout. Each layout that occurs is added to `layouts`."""
    current = None
    chunk: list[Example] = []
    size = 0
    for layout, example in stream:
        if current and (layout is not current or size > _CHUNK_CHARS):
            yield from current.encode(chunk, encoder)
            chunk = []
            size = 0
        if layout is not current:
            layouts[layout] = None
            current = layout
        chunk.append(example)
        size += example.characters + _LEAST_CHARS
    if current:
        yield from current.encode(chunk, encoder)


def cached(key: tuple | None, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    """One process builds while the others wait. With no key, the entry lasts as long as this process."""
    if key is not None:
        name = hashlib.sha256(repr((_own_code_digest(), key)).encode()).hexdigest()[:32]
        folder = Path(datasets.config.HF_DATASETS_CACHE, "lit_jit", name)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError:  # a read-only home is no reason to stop
            pass
        else:
            with lock:
                return _read(folder) or _build(folder, build)
    return build(Path(tempfile.mkdtemp(dir=_scratch().name)))


def code_digest(folder: Path) -> str:
    """Of what the Python files do. Comments, docstrings and formatting have no part in it."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        digest.update(ast.dump(tree).encode())
    return digest.hexdigest()


@cache
def _own_code_digest() -> str:
    """A change to how data is read must not be answered from the cache."""
    return code_digest(Path(data.__file__).parent)


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="lit_jit_data_", ignore_cleanup_errors=True)


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.glob("*.arrow")):
        sums[path.name] = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _read(folder: Path) -> CacheEntry | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if index["checksums"] != _checksums(folder):
            return None
        stats = {role: TableStats(**values) for role, values in index["stats"].items()}
        prompt_format = PromptFormat(**index["prompt_format"])
        return CacheEntry(folder, stats, Messages(**index["messages"]), prompt_format)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _build(folder: Path, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        entry = build(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    index = dataclasses.asdict(entry) | {"folder": None, "checksums": _checksums(folder)}
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")
    return entry
