"""Shortens a passage that is too long to the part that matters."""

import re
from collections.abc import Callable

from lit_jit.data.example import Example, Span

_MOST_CHARS_A_TOKEN = 32


def windowed_prompt(
    example: Example, encode: Callable[[str], list[int]], room: int, max_length: int, around_answer: bool
) -> list[int] | None:
    """The prompt with the widest part of its passage that fits, around the answer or else the question's words."""
    assert example.passage
    start, end = example.passage
    before = example.prompt[:start]
    passage = example.prompt[start:end]
    after = example.prompt[end:]
    if around_answer and example.answer_start is not None:
        core = (example.answer_start, example.answer_start + len(example.answers[0]))
    else:
        core = _most_like(passage, before + after)
    best = None
    low = 0
    high = min(len(passage), _MOST_CHARS_A_TOKEN * max_length)
    while low <= high:
        extra = (low + high) // 2
        ids = encode(before + _around(passage, core, extra) + after)
        if len(ids) <= room:
            best = ids
            low = extra + 1
        else:
            high = extra - 1
    return best


def _around(passage: str, core: Span, extra: int) -> str:
    """The core with up to `extra` more characters, in whole words, half on each side where there is room."""
    start, end = core
    last_left = len(passage) - (end - start) - extra
    left = max(min(start - extra // 2, last_left), 0)
    right = end + extra - (start - left)
    if left and (space := passage.find(" ", left - 1, start)) >= 0:
        left = space + 1
    if right < len(passage) and (space := passage.rfind(" ", end, right + 1)) >= 0:
        right = space
    return passage[left:right]


def _most_like(passage: str, question: str) -> Span:
    """The middle of the sentence that has the most of the question's words, rare ones counting more."""
    sentences = list(re.finditer(r"[^.!?\n]+", passage))
    if not sentences:
        return 0, 0
    asked = set(re.findall(r"\w+", question.lower()))
    matches = [asked.intersection(re.findall(r"\w+", sentence[0].lower())) for sentence in sentences]
    sentences_with = {word: sum(word in words for words in matches) for word in asked}
    scores = [sum(1 / sentences_with[word] for word in sorted(words)) for words in matches]
    best = sentences[scores.index(max(scores))]
    middle = (best.start() + best.end()) // 2
    return middle, middle
