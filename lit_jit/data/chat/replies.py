"""What the assistant writes in a rendered conversation, and what of a conversation the template does not write.

A reply runs from its generation prompt through its end marker.
"""

from dataclasses import dataclass
from itertools import groupby

from lit_jit.data.chat.conversation import REASONING_FIELDS, Conversation
from lit_jit.data.chat.marks import Extent, Field, Located, Mark, MarkEdge
from lit_jit.data.chat.template import ChatTemplate, Refusal, common_end, common_start, context_for
from lit_jit.data.diagnostics.notices import Notices

_LONGEST_PREAMBLE = 1000  # characters that are compared before a reply with no header
_CHECKED_BY_MARKS = ("role", "content", "tool_calls", *REASONING_FIELDS)
_LINKS = ("tool_call_id", "id")  # they join a call to its result, which most templates do by order
_FIX = "Use a template that writes it (chat_template=), or put it into a turn's content"


@dataclass
class Reply:
    """Positions in the text. A template that puts a tool's result inside a turn makes two replies of that turn."""

    turn: int
    start: int
    end: int
    content_start: int | None  # of a reply with neither reasoning nor calls
    stop: int | None  # the special token at which generating it would end


class Rendering:
    """One conversation as its template renders it, and the place of each reply in that text."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self._conversation = conversation
        self._template = template
        self.text = template.render(conversation.turns, conversation.variables)
        self.framing = template.framing(conversation.turns, conversation.variables)
        self._attempts: list[Located] = []
        self._places = self._locate().places
        self.lost = self._attempts[0].lost()

    def replies(self) -> list[Reply]:
        replies: list[Reply] = []
        runs = [list(run) for _, run in groupby(self._places, key=lambda place: place.mark.turn)]
        for number, run in enumerate(runs):
            turn = run[0].mark.turn
            if turn < 0 or self._conversation.turns[turn]["role"] != "assistant":
                continue
            floor = max(runs[number - 1][-1].position if number else 0, replies[-1].end if replies else 0)
            ceiling = runs[number + 1][0].position if number + 1 < len(runs) else len(self.text)
            start = self._start(run[0], floor)
            end, stop = self._end(run[-1], ceiling)
            is_plain = all(place.mark.field is Field.CONTENT for place in run) and not run[0].is_end
            content_start = max(self._own_start(run[0]), start) if is_plain else None
            replies.append(Reply(turn, start, end, content_start, stop))
        return replies

    def _locate(self) -> Located:
        for extent in Extent:
            try:
                located = self._template.locate(self._conversation.turns, self._conversation.variables, extent)
            except Refusal:
                continue
            self._attempts.append(located)
            if located.text == self.text:
                return located
        raise Refusal("it rewrites an assistant turn, so that turn's tokens cannot be found")

    def _start(self, first: MarkEdge, floor: int) -> int:
        framing = self.framing
        header = self.text.rfind(framing.header, floor, first.position) if framing.header else -1
        if header >= 0:
            reach = min(header + len(framing.prompt) + 1, first.position)
            return header + max(len(common_start(framing.prompt, self.text[header:reach])), len(framing.header))
        if first.mark.field is Field.CONTENT and first.mark.number == 0 and not first.is_end:
            return max(self._own_start(first), floor)
        before, _ = self._alone(first)
        preamble = before.removeprefix(common_start(framing.before, before))
        floor = max(floor, first.position - len(preamble) - _LONGEST_PREAMBLE)
        return first.position - len(common_end(preamble, self.text[floor : first.position]))

    def _own_start(self, place: MarkEdge) -> int:
        leading = place.mark.leading
        return place.position - len(leading) if self.text.endswith(leading, 0, place.position) else place.position

    def _end(self, last: MarkEdge, ceiling: int) -> tuple[int, int | None]:
        framing = self.framing
        spellings = self._template.vocabulary.spellings.pattern
        trailing = last.mark.trailing
        own_end = last.position + len(trailing) if self.text.startswith(trailing, last.position) else last.position
        if last.mark.field is Field.CONTENT and last.is_end:
            for position in (own_end, last.position):
                if self.text.startswith(framing.marker, position):
                    return position + len(framing.marker), framing.stop
            if other := spellings.match(self.text, own_end):  # some close earlier turns with another token
                return other.end(), framing.stop
        _, closing = self._alone(last)
        closing = self._up_to_marker(closing)
        shared = self._up_to_marker(common_start(closing, self.text[last.position : ceiling]))
        final = spellings.split(closing)[-2:]
        ends_in_special = framing.stop is not None and len(final) == 2 and not final[1]
        stop = self._template.vocabulary.specials[final[0]] if ends_in_special else framing.stop
        return max(last.position + len(shared), own_end), stop

    def _up_to_marker(self, closing: str) -> str:
        """A call may have a marker of its own, which is then the last thing that the template writes."""
        marker = self.framing.marker
        before, found, _ = closing.partition(marker) if self.framing.stop is not None else ("", "", "")
        return before + found if found else closing.rstrip()

    def _alone(self, place: MarkEdge) -> tuple[str, str]:
        """The text before and after this place, when its turn is the only reply."""
        turns = self._conversation.turns
        alone = self._template.locate([*context_for(turns), turns[place.mark.turn]], self._conversation.variables)
        for found in alone.places:
            if (found.mark.number, found.is_end) == (place.mark.number, place.is_end):
                return alone.text[: found.position], alone.text[found.position :]
        return "", ""


def note_dropped(
    conversation: Conversation, rendering: Rendering, template: ChatTemplate, notices: Notices, where: str
) -> None:
    for what in dict.fromkeys(_described(mark, conversation) for mark in rendering.lost):
        notices.add(f"The chat template drops {what}", where)
    if conversation.replies[-1] < len(conversation.turns) - 1:
        notices.add("The turns after the last assistant turn teach nothing, and were left out", where)
    for name in dict.fromkeys(name for turn in conversation.turns for name in turn):
        if name not in _CHECKED_BY_MARKS and name not in _LINKS and not _uses(name, conversation, rendering, template):
            notices.unused.turn_fields[name] = None
    for name in conversation.variables:
        if name != "tools" and name not in str(template.vocabulary.chat_template):
            notices.add(f"The chat template has no use for {name!r}. {_FIX}", where)


def _described(mark: Mark, conversation: Conversation) -> str:
    if mark.field is Field.CONTENT:
        role = conversation.turns[mark.turn]["role"]
        return f"the content of a turn with the role {role!r}, or a part of it. {_FIX}"
    if mark.field is Field.REASONING and mark.turn < len(conversation.turns) - 1:
        return "the reasoning of an earlier turn, which is then not trained on. To train on it, end a chat at that turn"
    return f"the {mark.field}. {_FIX}"


def _uses(name: str, conversation: Conversation, rendering: Rendering, template: ChatTemplate) -> bool:
    """The first conversation with a field answers for all."""
    key = ("uses", name)
    if key not in template.findings:
        turns = [{field: value for field, value in turn.items() if field != name} for turn in conversation.turns]
        try:
            template.findings[key] = template.render(turns, conversation.variables) != rendering.text  # type: ignore[arg-type]
        except Refusal:
            template.findings[key] = True
    return bool(template.findings[key])
