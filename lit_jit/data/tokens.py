"""examples -> tokens: ids, which of them carry loss, and what to do when they do not fit."""

import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from lit_jit.data.chat import render_chat
from lit_jit.data.examples import Example
from lit_jit.data.notices import Notices
from lit_jit.data.vocabulary import Vocabulary

# Room kept for the answer when scoring. It is fixed, so that the gold answer has no say in the prompt.
ANSWER_ROOM = 32


@dataclass
class Tokens:
    ids: list[int]
    spans: list[tuple[int, int]]  # index ranges that carry loss
    example: Example
    prompt: list[int] = field(default_factory=list)  # what generation starts from; empty in training
    stop: int | None = None  # the token that ends an answer, where a chat template has its own


@dataclass
class Encoder:
    """Args: `limit` is the most tokens an example may have; `scoring` keeps every example and hides its answer."""

    vocabulary: Vocabulary
    limit: int
    scoring: bool
    notices: Notices
    shortened: int = 0
    skipped: int = 0

    def encode(self, examples: list[Example]) -> Iterator[Tokens]:
        # Prompt and completion are encoded apart, so that generation starts from the very ids that training saw.
        prompts = self.vocabulary.encode_all([example.prompt for example in examples])
        completions = self.vocabulary.encode_all([example.completion or "" for example in examples])
        for example, prompt, completion in zip(examples, prompts, completions, strict=True):
            if example.layout == "chat":
                ids, spans = self._chat(example)
            else:
                ending = [] if completion[-1:] == [self.vocabulary.eos] else [self.vocabulary.eos]
                ids = self.vocabulary.with_bos(prompt + completion) + ending
                spans = [(len(self.vocabulary.with_bos(prompt)), len(ids))]
            if example.layout == "text":
                yield from self._pieces(example, ids)
            else:
                yield from self._fitted(example, ids, spans)

    def _chat(self, example: Example) -> tuple[list[int], list[tuple[int, int]]]:
        text, places = render_chat(example, self.vocabulary)
        cuts = [cut for place in places for cut in place]
        *prefixes, ids = map(self.vocabulary.with_bos, self.vocabulary.encode_all([text[:cut] for cut in cuts]))
        shared = [len(os.path.commonprefix([prefix, ids])) for prefix in prefixes]
        if ids[-1] not in self.vocabulary.specials.values():  # a template with no end marker
            ids = [*ids, self.vocabulary.eos]
        # A token that straddles an edge of the turn counts as part of it.
        ends = [count + (count < len(prefix)) for count, prefix in zip(shared[1::2], prefixes[1::2], strict=True)]
        return ids, list(zip(shared[0::2], [*ends, len(ids)], strict=True))

    def _pieces(self, example: Example, ids: list[int]) -> Iterator[Tokens]:
        """Plain text is all answer, so a long one is split. Each piece repeats one token to predict its first from."""
        if len(ids) > self.limit:
            self._note(f"Split into pieces of {self.limit} tokens, which cannot see each other", example)
        start = [] if self.vocabulary.bos is None else [self.vocabulary.bos]
        step = self.limit - 1 - len(start)
        for at in range(0, max(len(ids) - 1, 1), step) if len(ids) > self.limit else [0]:
            piece = ids if len(ids) <= self.limit else (start if at else []) + ids[at : at + step + 1]
            first = 1 + (len(start) if at else 0)
            yield Tokens(piece, [(first, len(piece))], example, self._keep_end(ids[:-1] or ids) if self.scoring else [])

    def _fitted(self, example: Example, ids: list[int], spans: list[tuple[int, int]]) -> Iterator[Tokens]:
        head, tail = ids[: spans[0][0]], ids[spans[0][0] :]
        room = self.limit - (min(ANSWER_ROOM, self.limit // 4) if self.scoring else len(tail))
        reason = ""
        if len(head) > room and example.passage and (window := self._window(example, room)):
            head, reason = window, "a window of the passage was kept"
        asked = self._keep_end(head + ids[spans[0][0] : spans[-1][0]], room) if self.scoring else []
        if example.completion is None:
            if reason or len(head) > room:
                self._note(f"Shortened to fit {self.limit} tokens: {reason or 'the prompt lost its start'}", example)
            yield Tokens(asked, [], example, asked, ids[-1])
            return
        # Cutting a SQuAD prompt further would remove the answer from its passage.
        hopeless = bool(example.passage) and not self.scoring and len(head) > room
        if hopeless or len(tail) + min(len(head), 2) > self.limit:
            self.skipped += 1
            fate = "Left out of the validation loss, but still scored" if self.scoring else "Skipped"
            self.notices.add(
                f"{fate}: the answer does not fit {self.limit} tokens, and answers are never cut. Raise seq_length",
                example.where,
            )
            if self.scoring:
                yield Tokens(asked, [], example, asked, ids[-1])
            return
        if len(head) + len(tail) > self.limit:
            head, reason = self._keep_end(head, self.limit - len(tail)), "the prompt lost its start"
        if reason:
            self._note(f"Shortened to fit {self.limit} tokens: {reason}. Raise seq_length to keep all", example)
        shift = len(head) - spans[0][0]
        yield Tokens(head + tail, [(max(a + shift, 1), b + shift) for a, b in spans], example, asked, ids[-1])

    def _note(self, text: str, example: Example) -> None:
        self.shortened += 1
        self.notices.add(text, example.where)

    def _keep_end(self, ids: list[int], room: int | None = None) -> list[int]:
        room = room or self.limit - 1
        if len(ids) <= room:
            return ids or [self.vocabulary.eos]  # generation needs something to start from
        return ids[-room:] if self.vocabulary.bos is None else [ids[0], *ids[len(ids) - room + 1 :]]

    def _window(self, example: Example, room: int) -> list[int] | None:
        """The prompt with the widest part of its passage that fits, around the answer or else the question's words."""
        assert example.passage
        start, end = example.passage
        before, passage, after = example.prompt[:start], example.prompt[start:end], example.prompt[end:]
        if example.answer_start is not None and not self.scoring:
            core = (example.answer_start, example.answer_start + len(example.answers[0]))
        else:
            core = _most_like(passage, before + after)

        def prompt(extra: int) -> list[int]:
            left = max(min(core[0] - extra // 2, len(passage) - (core[1] - core[0]) - extra), 0)
            right = core[1] + extra - (core[0] - left)
            # Move the edges inwards to whole words.
            if left and (space := passage.find(" ", left - 1, core[0])) >= 0:
                left = space + 1
            if right < len(passage) and (space := passage.rfind(" ", core[1], right + 1)) >= 0:
                right = space
            return self.vocabulary.with_bos(self.vocabulary.encode(before + passage[left:right] + after))

        low, high, best = 0, min(len(passage), 32 * self.limit), None
        while low <= high:
            middle = (low + high) // 2
            if len(ids := prompt(middle)) <= room:
                low, best = middle + 1, ids
            else:
                high = middle - 1
        return best


def _most_like(passage: str, question: str) -> tuple[int, int]:
    """The middle of the sentence that has the most of the question's words, rare ones counting more."""
    sentences = list(re.finditer(r"[^.!?\n]+", passage))
    asked = set(re.findall(r"\w+", question.lower()))
    words = [asked.intersection(re.findall(r"\w+", sentence[0].lower())) for sentence in sentences]
    spread = {word: sum(word in found for found in words) for word in asked}
    scores = [sum(1 / spread[word] for word in sorted(found)) for found in words]
    middle = sum(sentences[scores.index(max(scores))].span()) // 2 if sentences else 0
    return middle, middle
