"""A source's first examples, as training would get them."""

import dataclasses
import sys
from collections.abc import Callable, Generator, Iterator
from itertools import groupby, islice
from typing import NotRequired, TypedDict

import numpy as np

from lit_jit.data.diagnostics.notices import Messages, Notices
from lit_jit.data.encoding.tokens import Tokens
from lit_jit.data.encoding.vocabulary import Vocabulary, plain
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.layouts.reader import ExampleReader
from lit_jit.data.prepare.prepared import PreparedData
from lit_jit.data.prepare.preparing import AllSources, Preparer, Request
from lit_jit.data.prepare.tokenizing import Tokenizing
from lit_jit.data.sources.split import Split


class Segment(TypedDict):
    text: str
    loss: bool


class Shown(TypedDict):
    prompt: str
    completion: str
    segments: NotRequired[list[Segment]]
    rejected: NotRequired[str]  # of a preference pair, whose completion is the chosen answer
    rejected_segments: NotRequired[list[Segment]]


def first_examples(
    sources: AllSources, reader: ExampleReader, count: int, request: Callable[[], Request], with_segments: bool
) -> Generator[Shown, None, Request | None]:
    """Of each source of a mix. Returns the request, if it needed a tokenizer."""
    notices = Notices()
    splits = [own.first_split(reader.options(Notices())) for own in sources.training.values()]
    examples = [example for split in splits for _, example in islice(reader.read(split, notices), count)]
    if not with_segments and not any(example.conversation or example.ids for example in examples):
        yield from map(_as_read, examples)
        notices.messages().show()
        return None
    made = request()
    for split in splits:
        yield from islice(_as_tokenized(made.tokenizing, split, with_segments), count)
    return made


def _as_read(example: Example) -> Shown:
    shown = Shown(prompt=plain(example.prompt), completion=plain(example.completion or ""))
    if example.rejected:
        shown["rejected"] = plain(example.rejected.completion or "")
    return shown


def _as_tokenized(tokenizing: Tokenizing, split: Split, with_segments: bool) -> Iterator[Shown]:
    """Whole, however long. The warnings come from `check`."""
    notices = Notices()
    vocabulary = tokenizing.vocabulary
    encoder = dataclasses.replace(tokenizing.encoder(scoring=True, notices=notices), max_length=sys.maxsize)
    for layout, example in tokenizing.reader.read(split, notices, tokenizing.escape(notices)):
        shown = _as_read(example)
        tokens = next(layout.encode([example], encoder), None)  # None if it has nothing to learn
        if tokens and (example.conversation or example.ids):
            shown["prompt"] = vocabulary.decode(tokens.prompt)
            shown["completion"] = plain("".join(tokens.example.answers[:1]))
        if with_segments:
            shown["segments"] = _segments(tokens, vocabulary) if tokens else []
            if tokens and tokens.rejected:
                shown["rejected_segments"] = _segments(tokens.rejected, vocabulary)
        yield shown


def check(request: Request, announce: Callable[[PreparedData, Messages], None]) -> None:
    """Prepares the data up to the reader's limit, for the warnings that this gives."""
    try:
        prepared, messages = Preparer().prepare(request, None)
    except DataError as error:  # past the examples that were asked for
        Messages([f"Training would stop: {error}"]).show()
        return
    assert messages
    limit = request.tokenizing.reader.limit or 0
    if (
        not prepared.stream
        and sum(len(split.table) + split.table.stats.skipped for split in prepared.splits.values()) < limit
    ):
        announce(prepared, messages)
        return
    messages.remarks.append(f"The preview checked the first {limit:,} examples only.")
    messages.show()


def _segments(tokens: Tokens, vocabulary: Vocabulary) -> list[Segment]:
    has_loss = np.zeros(len(tokens.ids), bool)
    for start, end in tokens.spans:
        has_loss[start:end] = True
    segments = []
    count = 0
    shown = 0
    for loss, run in groupby(has_loss.tolist()):
        count += len(list(run))
        so_far = vocabulary.decode(tokens.ids[:count])  # by itself, a piece could lose its leading space
        if count < len(tokens.ids):  # a character whose bytes lie on both sides goes with the later
            so_far = so_far.rstrip("\ufffd")
        segments.append(Segment(text=so_far[shown:], loss=loss))
        shown = len(so_far)
    return segments
