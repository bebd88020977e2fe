"""Finds where a template puts each text of a conversation, by marking the texts in one rendering.

Rendering each prefix of the conversation would take quadratic time, and many templates render a prefix differently.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from lit_jit.data.chat.conversation import REASONING_FIELDS, Turn, function_of, with_function

# Unicode noncharacters, which no real text has.
_OPENS = "\ufdd1"
_CLOSES = "\ufdd2"
_ENDS_NUMBER = "\ufde1"
_MARK = re.compile(f"([{_OPENS}{_CLOSES}])([0-9]+){_ENDS_NUMBER}")
_THINK_TAG = re.compile("(</?think>)")
_END_OF_THOUGHT = "</think>"
NO_TURN = -1


class Field(StrEnum):
    CONTENT = "content"
    REASONING = "reasoning"
    CALL = "tool calls"
    TOOLS = "tools"


class Extent(Enum):
    """What gets marks. Some templates look into a text or compare it, so fewer marks are tried after more."""

    EVERYTHING = auto()
    REPLIES = auto()
    FILLED_REPLIES = auto()


@dataclass(frozen=True)
class Mark:
    turn: int
    number: int  # within its turn
    field: Field
    leading: str  # the text's own white space, which lies outside the mark because templates may trim it
    trailing: str
    alias: str = ""  # of the reasoning's field. A template needs only one of them.


@dataclass(frozen=True)
class MarkEdge:
    position: int
    mark: Mark
    is_end: bool


@dataclass
class Located:
    text: str  # without the marks
    places: list[MarkEdge]  # in the text's order. Where a template repeats a text, its first place counts.
    marks: list[Mark]  # all that went in

    def lost(self) -> list[Mark]:
        """Those that the template left out, wholly or in part."""
        found = {(place.mark, place.is_end) for place in self.places}
        lost = [mark for mark in self.marks if (mark, False) not in found or (mark, True) not in found]
        with_reasoning = {mark.turn for mark, _ in found if mark.alias}
        return [mark for mark in lost if not (mark.alias and mark.turn in with_reasoning)]


@dataclass
class Marking:
    """Wraps a conversation's texts in numbered marks, and finds those marks again in the rendered text."""

    extent: Extent = Extent.EVERYTHING
    _marks: list[Mark] = field(default_factory=list)

    def turns(self, turns: list[Turn]) -> list[Turn]:
        marks_all = self.extent is Extent.EVERYTHING
        return [
            self._turn(turn, index) if marks_all or turn["role"] == "assistant" else turn
            for index, turn in enumerate(turns)
        ]

    def variables(self, variables: dict) -> dict:
        if self.extent is not Extent.EVERYTHING or not variables.get("tools"):
            return variables
        return variables | {"tools": [self._named(tool, NO_TURN, Field.TOOLS) for tool in variables["tools"]]}

    def locate(self, rendered: str) -> Located:
        first, *rest = _MARK.split(rendered)
        position = len(first)
        places: dict[tuple[str, str], MarkEdge] = {}
        for side, number, text in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
            places.setdefault((side, number), MarkEdge(position, self._marks[int(number)], side == _CLOSES))
            position += len(text)
        return Located(first + "".join(rest[2::3]), list(places.values()), self._marks)

    def _turn(self, turn: Turn, index: int) -> Turn:
        count_before = len(self._marks)
        marked = dict(turn)
        for name in REASONING_FIELDS:
            if isinstance(thought := turn.get(name), str):
                marked[name] = self._if_filled(thought, index, Field.REASONING, name)
        content = turn.get("content")
        if isinstance(content, str):
            marked["content"] = self._content(content, index, turn["role"])
        elif content:
            marked["content"] = [self._part(part, index, turn["role"]) for part in content]
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._named(call, index, Field.CALL) for call in turn["tool_calls"]]
        is_empty_reply = turn["role"] == "assistant" and len(self._marks) == count_before
        if is_empty_reply and isinstance(content, str) and self.extent is not Extent.FILLED_REPLIES:
            marked["content"] = content + self._around("", index, Field.CONTENT)
        return marked  # type: ignore[return-value]

    def _part(self, part: dict[str, str], index: int, role: str) -> dict[str, str]:
        if "thinking" in part:
            return part | {"thinking": self._if_filled(part["thinking"], index, Field.REASONING)}
        return part | {"text": self._content(part["text"], index, role)}

    def _content(self, text: str, index: int, role: str) -> str:
        """Templates take a reply apart at its think tags, so each side is marked by itself."""
        if role != "assistant":
            return self._if_filled(text, index, Field.CONTENT)
        thought, tag, answer = text.rpartition(_END_OF_THOUGHT)
        pieces = _THINK_TAG.split(thought)
        pieces[0::2] = [self._if_filled(piece, index, Field.REASONING) for piece in pieces[0::2]]
        return "".join(pieces) + tag + self._if_filled(answer, index, Field.CONTENT)

    def _named(self, item: dict, index: int, kind: Field) -> dict:
        name = function_of(item).get("name")
        return with_function(item, name=self._around(name, index, kind)) if isinstance(name, str) else item

    def _if_filled(self, text: str, index: int, kind: Field, alias: str = "") -> str:
        return self._around(text, index, kind, alias) if text.strip() else text

    def _around(self, text: str, index: int, kind: Field, alias: str = "") -> str:
        core = text.strip()
        leading, _, trailing = text.partition(core) if core else (text, "", "")
        follows_one = bool(self._marks) and self._marks[-1].turn == index
        number = self._marks[-1].number + 1 if follows_one else 0
        label = f"{len(self._marks)}{_ENDS_NUMBER}"
        self._marks.append(Mark(index, number, kind, leading, trailing, alias))
        return leading + _OPENS + label + core + _CLOSES + label + trailing
