"""A prompt with a chosen and a rejected answer, as text or as turns."""

import dataclasses
import os
import re
import sys
from collections.abc import Collection, Iterator

from typing_extensions import override

from lit_jit.data.chat.conversation import Conversation, text_of
from lit_jit.data.encoding.tokens import Encoder, Tokens
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.layouts.chat import as_turns, holds_turns, read_conversation
from lit_jit.data.layouts.template import Template

_SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction", "input", "conversations")


class Preference(Layout):
    """Its example is the chosen side, which holds the rejected one."""

    name = "preference"
    columns = "prompt + chosen + rejected"

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return all(key in keys for key in (*_SIDES, *(self.prompt.columns if self.prompt else ())))

    @override
    def read(self, cells: Cells) -> Example:
        for side in _SIDES:
            if cells.value(side) is None or cells.value(side) in ([], ()):
                raise DataError(f"{cells.where}: {side!r} is empty. Give both answers, or remove the row.")
        column = next(filter(cells.has, _PROMPTS), None)
        are_turns = [holds_turns(cells.values[side]) or isinstance(cells.values[side], dict) for side in _SIDES]
        if are_turns[0] != are_turns[1]:
            raise DataError(f"{cells.where}: one of 'chosen' and 'rejected' holds turns. Give both in the same form.")
        if are_turns[0] or (column and not self.prompt and holds_turns(cells.values[column])):
            prompt = self._prompt_turns(cells, column)
            conversations = [_conversation(cells, prompt, side) for side in _SIDES]
            return self._of_conversations(conversations, cells)
        prompt_text, *answers = self._texts(cells, column)
        if self.as_chat:
            asked = cells.read_child({"role": "user", "content": prompt_text})
            replies = [cells.read_child({"role": "assistant", "content": answer}) for answer in answers]
            conversations = [read_conversation(cells, [asked, reply], labelled=True) for reply in replies]
            return self._of_conversations(conversations, cells)
        example = Example.of_pair(prompt_text, answers[0] if self.labelled else None)
        example.rejected = Example.of_pair(prompt_text, answers[1]) if self.labelled else None
        return example

    @override
    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        uncut = dataclasses.replace(encoder, max_length=sys.maxsize)
        for example in examples:
            if example.rejected is None:
                yield from super().encode([example], encoder)
                continue
            example.rejected.where = example.where
            encoder.has_turns |= example.conversation is not None
            sides = list(super().encode([example, example.rejected], uncut))
            if len(sides) < 2:  # the template dropped an answer, and there is a notice of that
                encoder.skipped += 1
            elif sides[0].ids == sides[1].ids:
                encoder.skipped += 1
                encoder.notices.add("Skipped: 'chosen' and 'rejected' are equal, so neither is better", example.where)
            else:
                yield from encoder.fit_pair(*sides)

    def _prompt_turns(self, cells: Cells, column: str | None) -> list[Cells]:
        if self.prompt:
            return [cells.read_child({"role": "user", "content": self.prompt.render(cells)})]
        return as_turns(cells, column, "user") if column else []

    def _texts(self, cells: Cells, column: str | None) -> tuple[str, str, str]:
        if self.prompt and self.completion:
            if set(self.completion.columns) != {"chosen"}:
                raise DataError("For pairs, the completion's template takes {chosen} alone. It serves both answers.")
            chosen, rejected = (Template(self.completion.with_one_column(side)).render(cells) for side in _SIDES)
            return self.prompt.render(cells), chosen, rejected
        chosen, rejected = map(cells.text, _SIDES)
        if column == "instruction" and (detail := cells.text("input", optional=True)).strip():  # Alpaca's form
            return f"{cells.text(column)}\n\n{detail}", chosen, rejected
        if column:
            return cells.text(column), chosen, rejected
        prompt = _common_start(chosen, rejected)
        if not prompt.strip():
            raise DataError(
                f"{cells.where}: there is no 'prompt', and 'chosen' and 'rejected' do not begin alike. Add the prompt."
            )
        return prompt, chosen[len(prompt) :], rejected[len(prompt) :]

    def _of_conversations(self, sides: list[Conversation], cells: Cells) -> Example:
        """The turns that both sides begin with are the prompt."""
        first, second = (side.turns for side in sides)
        alike = [one == other for one, other in zip(first, second, strict=False)]
        common = sides[0].replies[-1] if first == second else [*alike, False].index(False)
        if not common or not all(common in side.replies for side in sides):
            raise DataError(
                f"{cells.where}: 'chosen' and 'rejected' must have the same prompt, and first differ in a turn of the "
                "assistant. Mend or remove the row."
            )
        for side in sides:
            side.weights = [float(index >= common and index in side.replies) for index in range(len(side.turns))]
        if not self.labelled:
            return Example.of_conversation(sides[0].first(common), labelled=False)
        example = Example.of_conversation(sides[0], labelled=True)
        example.rejected = Example.of_conversation(sides[1], labelled=True)
        return example


def _conversation(cells: Cells, prompt: list[Cells], side: str) -> Conversation:
    """Many data sets repeat the prompt, or its end, in each side."""
    turns = as_turns(cells, side, "assistant")
    alone = read_conversation(cells, turns, labelled=True)
    if not prompt:
        return alone
    if any(turn["role"] == "user" for turn in alone.turns[: alone.replies[0]]):
        repeated = {text_of(turn).strip() for turn in alone.turns[: alone.replies[-1]]}
        given = read_conversation(cells, prompt, labelled=False).turns[-len(prompt) :]
        if given[-1]["role"] == "user" and text_of(given[-1]).strip() not in repeated:
            if side == _SIDES[0]:
                cells.notices.add("The prompt is not used, because the answers begin with another one", cells.where)
            return alone
        while given and text_of(given[-1]).strip() in repeated:
            given.pop()
        prompt = prompt[: len(given)]
    return read_conversation(cells, prompt + turns, labelled=True)


def _common_start(first: str, second: str) -> str:
    """Up to a whole word, whose space goes with it, so that the answers get their usual tokens."""
    common = os.path.commonprefix([first, second])
    last_word = re.match(r"\w* *", common[::-1])
    assert last_word
    return common[: len(common) - last_word.end()] or common
