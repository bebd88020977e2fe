"""Turns spans of characters into spans of tokens. A token across an edge counts as part of the span."""

import bisect
import os.path
from itertools import accumulate

from lit_jit.data.escaping import GUARD, plain
from lit_jit.data.example import Span
from lit_jit.data.vocabulary import Stretch, Vocabulary


def token_spans(text: str, spans: list[Span], vocabulary: Vocabulary) -> tuple[list[int], list[Span]]:
    """The text's ids, and each span among them."""
    if vocabulary.has_offsets and not vocabulary.spellings.hides_one(text):
        return _by_offsets(text, spans, vocabulary)
    return _by_prefixes(text, spans, vocabulary)


def _by_offsets(text: str, spans: list[Span], vocabulary: Vocabulary) -> tuple[list[int], list[Span]]:
    if GUARD in text:
        guards = list(accumulate(len(piece) + len(GUARD) for piece in text.split(GUARD)[:-1]))
        spans = [(_unguarded(start, guards), _unguarded(end, guards)) for start, end in spans]
    ids, offsets = vocabulary.encode_with_offsets(plain(text))
    found = []
    for start, end in spans:
        first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
        # A header's last token may swallow the white space after it, and is still no part of the reply.
        if first < len(ids) and offsets[first][0] < start and ids[first] in vocabulary.specials.values():
            first += 1
        last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
        while last < len(ids) and offsets[last][1] <= end:  # a space whose offsets were trimmed to nothing
            last += 1
        found.append((first, max(last, first)))
    return ids, found


def _unguarded(position: int, guard_ends: list[int]) -> int:
    return position - len(GUARD) * bisect.bisect_right(guard_ends, position)


def _by_prefixes(text: str, spans: list[Span], vocabulary: Vocabulary) -> tuple[list[int], list[Span]]:
    """Encodes the text up to each edge, from the special token before it where that gives the same ids."""
    stretches = list(vocabulary.stretches(text))
    ids = [token for stretch in stretches for token in stretch.ids]
    is_divisible = vocabulary.spellings.hides_one(text) or ids == vocabulary.encode(text)
    if not is_divisible:
        ids = vocabulary.encode(text)
        stretches = [Stretch(text, ids, continues=False)]
    starts = [0, *accumulate(len(stretch.text) for stretch in stretches[:-1])]
    counts = [0, *accumulate(len(stretch.ids) for stretch in stretches)]

    def tokens_before(edge: int, with_straddler: bool) -> int:
        index = bisect.bisect_right(starts, edge) - 1
        stretch = stretches[index]
        head = stretch.text[: edge - starts[index]]
        if head == stretch.text:
            return counts[index + 1]
        prefix = vocabulary.encode_as_text(head, stretch.continues) if is_divisible else vocabulary.encode(head)
        common = len(os.path.commonprefix([prefix, stretch.ids])) if head else 0
        return counts[index] + common + (with_straddler and bool(head) and common < len(prefix))

    return ids, [(tokens_before(start, False), tokens_before(end, True)) for start, end in spans]
