"""examples -> tokens: ids, which of them carry loss, and what to do when they do not fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lit_jit.data.example import Example, Span
from lit_jit.data.notices import Notices
from lit_jit.data.vocabulary import Vocabulary
from lit_jit.data.window import windowed_prompt

# Room kept for the answer when scoring. It is fixed, so that the gold answer has no say in the prompt.
ANSWER_ROOM = 32


@dataclass
class Tokens:
    ids: list[int]
    spans: list[Span]  # of the ids that carry loss
    example: Example
    prompt: list[int] = field(default_factory=list)  # what generation starts from; empty in training
    stop: int | None = None  # the token that ends an answer, where a chat template has its own


@dataclass
class Encoder:
    """The tools with which a layout encodes its examples."""

    vocabulary: Vocabulary
    max_length: int  # of an example
    scoring: bool  # keep every example, and let no answer steer how its prompt is shortened
    notices: Notices
    shortened: int = 0
    skipped: int = 0

    def encode_pairs(self, examples: list[Example]) -> Iterator[tuple[list[int], Span]]:
        """Each example's ids, and the span of its completion with the end-of-text token.

        Prompt and completion are encoded apart, so that generation starts from the very ids that training saw.
        """
        vocabulary = self.vocabulary
        prompts = vocabulary.encode_all([example.prompt for example in examples])
        completions = vocabulary.encode_all([example.completion or "" for example in examples])
        for prompt, completion in zip(prompts, completions, strict=True):
            ending = [] if completion[-1:] == [vocabulary.eos] else [vocabulary.eos]
            ids = vocabulary.with_bos(prompt + completion) + ending
            yield ids, (len(vocabulary.with_bos(prompt)), len(ids))

    def fit(self, example: Example, ids: list[int], spans: list[Span]) -> Iterator[Tokens]:
        """Yields the example with its prompt shortened as needed, or nothing if it has to be skipped."""
        answer_start = spans[0][0]
        prompt = ids[:answer_start]
        answer = ids[answer_start:]
        room = self.max_length - (min(ANSWER_ROOM, self.max_length // 4) if self.scoring else len(answer))
        change = ""
        if len(prompt) > room and example.passage:
            window = windowed_prompt(example, self.vocabulary, room, self.max_length, around_answer=not self.scoring)
            if window:
                prompt = window
                change = "a window of the passage was kept"
        earlier_turns = ids[answer_start : spans[-1][0]]
        asked = self.keep_end(prompt + earlier_turns, room) if self.scoring else []
        without_loss = Tokens(asked, [], example, asked, stop=ids[-1])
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
            text = f"Shortened to fit {self.max_length} tokens: {change}. Raise seq_length to keep all"
            self.note_shortened(text, example)
        shift = len(prompt) - answer_start
        moved = [(max(start + shift, 1), end + shift) for start, end in spans]
        yield Tokens(prompt + answer, moved, example, asked, stop=ids[-1])

    def keep_end(self, ids: list[int], room: int) -> list[int]:
        """The last ids that fit, after the BOS if there is one."""
        if len(ids) <= room:
            return ids or [self.vocabulary.eos]  # generation needs something to start from
        if self.vocabulary.bos is None:
            return ids[-room:]
        return [ids[0], *ids[len(ids) - room + 1 :]]

    def note_shortened(self, text: str, example: Example) -> None:
        self.shortened += 1
        self.notices.add(text, example.where)

    def _note_skipped(self, example: Example) -> None:
        self.skipped += 1
        fate = "Left out of the validation loss, but still scored" if self.scoring else "Skipped"
        self.notices.add(
            f"{fate}: the answer does not fit {self.max_length} tokens, and answers are never cut. Raise seq_length",
            example.where,
        )
