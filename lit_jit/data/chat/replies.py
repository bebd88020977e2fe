"""What the assistant writes in a rendered conversation: from its generation prompt through its end marker."""

from dataclasses import dataclass
from itertools import groupby

from lit_jit.data.chat.conversation import Conversation
from lit_jit.data.chat.marks import Extent, Field, Located, Place
from lit_jit.data.chat.template import ChatTemplate, Refusal, common_end, common_start, context_for

_LONGEST_PREAMBLE = 1000  # characters that are compared before a reply with no header


@dataclass
class Reply:
    """Positions in the text. A template that puts a tool's result inside a turn makes two replies of that turn."""

    turn: int
    start: int
    end: int
    content_start: int | None  # of a reply with neither reasoning nor calls
    stop: int | None  # the special token at which generating it would end


class Rendering:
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

    def _start(self, first: Place, floor: int) -> int:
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

    def _own_start(self, place: Place) -> int:
        leading = place.mark.leading
        return place.position - len(leading) if self.text.endswith(leading, 0, place.position) else place.position

    def _end(self, last: Place, ceiling: int) -> tuple[int, int | None]:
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

    def _alone(self, place: Place) -> tuple[str, str]:
        """The text before and after this place, when its turn is the only reply."""
        turns = self._conversation.turns
        alone = self._template.locate([*context_for(turns), turns[place.mark.turn]], self._conversation.variables)
        for found in alone.places:
            if (found.mark.number, found.is_end) == (place.mark.number, place.is_end):
                return alone.text[: found.position], alone.text[found.position :]
        return "", ""
