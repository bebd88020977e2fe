"""Tells the user what of a conversation the template does not write."""

from lit_jit.data.chat.conversation import REASONING_FIELDS, Conversation
from lit_jit.data.chat.marks import Field, Mark
from lit_jit.data.chat.replies import Rendering
from lit_jit.data.chat.template import ChatTemplate, Refusal
from lit_jit.data.notices import Notices

_CHECKED_BY_MARKS = ("role", "content", "tool_calls", *REASONING_FIELDS)
_LINKS = ("tool_call_id", "id")  # they join a call to its result, which most templates do by order
_FIX = "Use a template that writes it (chat_template=), or put it into a turn's content"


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
