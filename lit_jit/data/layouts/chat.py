"""Conversations, rendered by a chat template, with loss on the assistant's turns."""

import re
from collections.abc import Collection

from typing_extensions import override

from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.layouts.turns import read_conversation

_OPENS_AS_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')


class Chat(Layout):
    name = "chat"
    columns = "messages"
    is_flat = False
    turn_columns: tuple[str, ...] = ("messages",)

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return any(column in keys for column in self.turn_columns)

    @override
    def read(self, cells: Cells) -> Example:
        column = next(filter(cells.has, self.turn_columns), self.turn_columns[0])
        conversation = read_conversation(cells, cells.children(column), self.labelled)
        return Example.of_conversation(conversation, self.labelled)


class ShareGPT(Chat):
    columns = "conversations"
    turn_columns = ("conversations", "conversation")


class ChatPair(Layout):
    """TRL's conversational prompt and completion. The prompt's turns carry no loss."""

    name = "chat"
    columns = "prompt + completion as turns"
    is_flat = False

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return "prompt" in keys and self.has_label(keys, "completion")

    @override
    def fits(self, cells: Cells) -> bool:
        return super().fits(cells) and has_turns(cells)

    @override
    def read(self, cells: Cells) -> Example:
        completion = as_turns(cells, "completion", "assistant") if self.labelled else []
        conversation = read_conversation(cells, as_turns(cells, "prompt", "user") + completion, self.labelled)
        in_prompt = len(conversation.turns) - len(completion)
        conversation.weights[:in_prompt] = [0.0] * in_prompt
        return Example.of_conversation(conversation, self.labelled)


def has_turns(cells: Cells) -> bool:
    """As JSON text only where every side is, since a completion may well be about turns."""
    sides = [cells.values[column] for column in ("prompt", "completion") if cells.has(column)]
    return any(map(_is_list_of_turns, sides)) or all(map(_is_json_of_turns, sides))


def holds_turns(value: object) -> bool:
    return _is_list_of_turns(value) or _is_json_of_turns(value)


def _is_list_of_turns(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], dict)


def _is_json_of_turns(value: object) -> bool:
    return isinstance(value, str) and bool(_OPENS_AS_TURNS.match(value))


def as_turns(cells: Cells, column: str, role: str) -> list[Cells]:
    """A text is one turn of that role."""
    value = cells.value(column)
    cells.notices.has_corrections |= _is_json_of_turns(value)
    if isinstance(value, list | tuple) or _is_json_of_turns(value):
        return cells.children(column)
    return [cells.child(value if isinstance(value, dict) else {"role": role, "content": value}, column)]
