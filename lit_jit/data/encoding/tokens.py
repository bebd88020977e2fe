"""examples -> tokens: ids, which of them carry loss, and what to do when they do not fit."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lit_jit.data.chat.template import ChatTemplate
from lit_jit.data.corrections import Correction
from lit_jit.data.diagnostics.notices import Notices
from lit_jit.data.encoding.vocabulary import Vocabulary
from lit_jit.data.example import Example, Span

# Room kept for the answer when scoring. It is fixed, so that the gold answer has no say in the prompt.
ANSWER_ROOM = 32
_MOST_CHARS_A_TOKEN = 32


@dataclass
class Tokens:
    ids: list[int]
    spans: list[Span]  # of the ids that carry loss
    example: Example
    prompt: list[int] = field(default_factory=list)  # what generation starts from; empty in training
    stop: int | None = None  # the token that ends an answer, where a chat template has its own
    span_weights: list[float] = field(default_factory=list)  # empty where all are 1
    rejected: "Tokens | None" = None  # of a preference pair, whose chosen side this is


@dataclass
class Encoder:
    """The tools with which a layout encodes its examples."""

    vocabulary: Vocabulary
    template: ChatTemplate
    max_length: int  # of an example
    scoring: bool  # keep every example, and let no answer steer how its prompt is shortened
    notices: Notices
    shortened: int = 0
    skipped: int = 0
    stops: set[int] = field(default_factory=set)  # the tokens that end what carries loss
    has_free_answers: bool = False  # SQuAD answers that are no part of their passage
    has_turns: bool = False  # some preference pair had

    def encode_pairs(self, examples: list[Example]) -> Iterator[tuple[list[int], Span]]:
        """Each example's ids, and the span of its completion with the end-of-text token.

        Prompt and completion are encoded apart, so that generation starts from the very ids that training saw.
        """
        vocabulary = self.vocabulary
        prompts = vocabulary.encode_all([example.prompt for example in examples])
        texts = [self._up_to_own_end(example.completion or "") for example in examples]
        completions = vocabulary.encode_all(texts, continues=True)
        for example, prompt, text, completion in zip(examples, prompts, texts, completions, strict=True):
            if vocabulary.starts_with_space and not prompt:
                completion = vocabulary.encode(text)
            self._check_pair(example)
            ending = [] if completion[-1:] == [vocabulary.eos] else [vocabulary.eos]
            ids = vocabulary.with_bos(prompt + completion) + ending
            self.stops.add(vocabulary.eos)
            yield ids, (len(vocabulary.with_bos(prompt)), len(ids))

    def fit(
        self, whole: Tokens, given: int | None = None, encode_prompt: Callable[[str], list[int]] | None = None
    ) -> Iterator[Tokens]:
        """Yields the example with its prompt shortened as needed, or nothing if it has to be skipped.

        Generation starts after `given` ids, or else at the last span. `encode_prompt` encodes a shortened prompt.
        """
        example = whole.example
        answer_start = whole.spans[0][0]
        prompt = whole.ids[:answer_start]
        answer = whole.ids[answer_start:]
        room = self.prompt_room if self.scoring else self.max_length - len(answer)
        change = ""
        if len(prompt) > room and example.passage:
            encode = encode_prompt or self._encode_prompt
            if window := windowed_prompt(example, encode, room, self.max_length, around_answer=not self.scoring):
                prompt = window
                change = "a window of the passage was kept"
        earlier_turns = whole.ids[answer_start : whole.spans[-1][0] if given is None else given]
        asked = self.keep_end(prompt + earlier_turns, room) if self.scoring else []
        without_loss = Tokens(asked, [], example, asked, whole.stop)
        if example.completion is None:
            if change or len(prompt) > room:
                change = change or "the prompt lost its start"
                self.note_shortened(f"Shortened to fit {self.max_length} tokens: {change}", example)
            yield without_loss
            return
        # Cutting a SQuAD prompt further would remove the answer from its passage.
        would_lose_answer = bool(example.passage) and not self.scoring and len(prompt) > room
        if would_lose_answer or len(answer) + min(len(prompt), 2) > self.max_length:
            self._note_skipped(example)
            if self.scoring:
                yield without_loss
            return
        if len(prompt) + len(answer) > self.max_length:
            prompt = self.keep_end(prompt, self.max_length - len(answer))
            change = "the prompt lost its start"
        if change:
            self._note_cut(change, example)
        shift = len(prompt) - answer_start
        moved = [(max(start + shift, 1), end + shift) for start, end in whole.spans]
        yield Tokens(prompt + answer, moved, example, asked, whole.stop, whole.span_weights)

    def fit_turns(self, whole: Tokens, given: int, ending: list[int]) -> Iterator[Tokens]:
        """As `fit`, but the late turns go before the prompt loses its start. `ending` then closes what is left."""
        if len(whole.ids) <= self.max_length or len(whole.spans) == 1:
            yield from self.fit(whole, given)
            return
        Correction.LONG_CHAT.note()
        count = sum(end + len(ending) <= self.max_length for _, end in whole.spans)
        *earlier, (start, end) = whole.spans[: count or 1]
        spans = [*earlier, (start, end + len(ending))]
        early = Tokens(whole.ids[:end] + ending, spans, whole.example, [], whole.stop, whole.span_weights[: len(spans)])
        asked = self.keep_end(whole.ids[:given], self.prompt_room) if self.scoring else []
        for tokens in self.fit(early):
            if tokens.spans:
                self.shortened -= not count  # `fit` has counted it
                self._note_cut("the later turns were left out", whole.example)
            yield dataclasses.replace(tokens, prompt=asked)

    def fit_pair(self, chosen: Tokens, rejected: Tokens) -> Iterator[Tokens]:
        """Both sides lose the same start of their prompt, so that the answers stay comparable."""
        example = chosen.example
        start = min(chosen.spans[0][0], rejected.spans[0][0])
        excess = max(len(chosen.ids), len(rejected.ids)) - self.max_length
        if excess > 0 and start - excess < 2:
            self.skipped += 1
            self.notices.add(
                f"Skipped: an answer does not fit {self.max_length} tokens, and none is cut. Raise seq_length",
                example.where,
            )
            return
        if excess > 0:
            self._note_cut("the prompt lost its start", example)
            for side in (chosen, rejected):
                side.ids = self.keep_end(side.ids[:start], start - excess) + side.ids[start:]
                side.spans = [(first - excess, end - excess) for first, end in side.spans]
        asked = self.keep_end(chosen.prompt, self.prompt_room) if self.scoring else []
        yield dataclasses.replace(chosen, prompt=asked, rejected=rejected)

    @property
    def prompt_room(self) -> int:
        return self.max_length - min(ANSWER_ROOM, self.max_length // 4)

    def keep_end(self, ids: list[int], room: int) -> list[int]:
        """The last ids that fit, after the BOS if there is one."""
        if len(ids) <= room:
            return ids or [self.vocabulary.eos]  # generation needs something to start from
        if ids[0] != self.vocabulary.bos:
            return ids[-room:]
        return [ids[0], *ids[len(ids) - room + 1 :]]

    def note_shortened(self, text: str, example: Example) -> None:
        self.shortened += 1
        self.notices.add(text, example.where)

    def _encode_prompt(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.vocabulary.encode(text))

    def _up_to_own_end(self, completion: str) -> str:
        """Formatted text has its end-of-text token already, often with a line break after it."""
        trimmed = completion.rstrip()
        if trimmed == completion:
            return completion
        last = self.vocabulary.spellings.pattern.split(trimmed)[-2:]
        has_own_end = last[-1] == "" and self.vocabulary.specials.get(last[0]) == self.vocabulary.eos
        Correction.OWN_END.note(has_own_end)
        return trimmed if has_own_end else completion

    def _check_pair(self, example: Example) -> None:
        Correction.LEADING_SPACE.note(bool(example.prompt) and self.vocabulary.starts_with_space)
        if example.prompt.endswith(" ") and (example.completion or "").strip():
            self.notices.add(
                "A prompt ends in a space, which moves the token boundary: the space becomes a token of its own, "
                "where the tokenizer would join it to the answer's first word. Move it to the completion's start",
                example.where,
            )

    def _note_cut(self, change: str, example: Example) -> None:
        self.note_shortened(
            f"Shortened to fit {self.max_length} tokens: {change}. Raise seq_length to keep all", example
        )

    def _note_skipped(self, example: Example) -> None:
        self.skipped += 1
        fate = "Left out of the validation loss, but still scored" if self.scoring else "Skipped"
        self.notices.add(
            f"{fate}: the answer does not fit {self.max_length} tokens, and answers are never cut. Raise seq_length",
            example.where,
        )


def windowed_prompt(
    example: Example, encode: Callable[[str], list[int]], room: int, max_length: int, around_answer: bool
) -> list[int] | None:
    """Shortens a passage that is too long to the part that matters.

    The prompt with the widest part of its passage that fits, around the answer or else the question's words.
    """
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
