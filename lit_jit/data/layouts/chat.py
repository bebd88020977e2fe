"""Conversations, rendered by the tokenizer's own template, with loss on the assistant's turns."""

import os.path
import re
from collections.abc import Callable, Collection, Iterator

from typing_extensions import override

from lit_jit.data.errors import DataError
from lit_jit.data.example import Example, Span
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.tokens import Encoder, Tokens
from lit_jit.data.vocabulary import Vocabulary

_TOOL_FIELDS = ("tool_calls", "function_call")
# Unicode noncharacters, which no real text has.
_TURN_OPENS = "\ufdd1\ufde1"
_TURN_CLOSES = "\ufdd2\ufde2"


class Chat(Layout):
    name = "chat"
    columns = "messages"

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return "messages" in keys

    @override
    def read(self, cells: Cells) -> Example:
        messages = [_message(turn) for turn in cells.children("messages")]
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if not self.labelled:
            ends_with_reply = bool(replies) and replies[-1] == len(messages) - 1
            asked = messages[:-1] if ends_with_reply else messages
            return Example("", None, group="", messages=[*asked, {"role": "assistant", "content": "?"}])
        if not replies:
            raise DataError(f"{cells.where}: no turn has the role 'assistant', so there is nothing to learn. Add one.")
        answer = messages[replies[-1]]["content"]
        opening = " ".join(turn["content"] for turn in messages[: replies[0]])
        return Example("", answer, group=opening, answers=[answer], messages=messages[: replies[-1] + 1])

    @override
    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        for example in examples:
            ids, spans = _encode(example, encoder.vocabulary)
            yield from encoder.fit(example, ids, spans)

    @override
    def shown_prompt(self, example: Example, vocabulary: Callable[[], Vocabulary]) -> str:
        text, spans = _render_with_spans(example, vocabulary())
        last_reply_start = spans[-1][0]
        return text[:last_reply_start]


def _message(turn: Cells) -> dict[str, str]:
    if any(turn.values.get(key) for key in _TOOL_FIELDS):
        raise DataError(f"{turn.where}: tool calls are not supported. Write them into the turn's content.")
    return {"role": turn.text("role").strip().lower(), "content": turn.text("content")}


def _encode(example: Example, vocabulary: Vocabulary) -> tuple[list[int], list[Span]]:
    """A turn's edges in tokens come from encoding the text up to each of them."""
    text, replies = _render_with_spans(example, vocabulary)
    edges = [edge for reply in replies for edge in reply]
    encoded = vocabulary.encode_all([text[:edge] for edge in edges])
    *prefixes, ids = [vocabulary.with_bos(prefix) for prefix in encoded]
    common = [len(os.path.commonprefix([prefix, ids])) for prefix in prefixes]
    if ids[-1] not in vocabulary.specials.values():  # a template with no end marker
        ids = [*ids, vocabulary.eos]
    starts = common[0::2]
    ends = []
    for count, prefix in zip(common[1::2], prefixes[1::2], strict=True):
        straddles = count < len(prefix)  # a token across the turn's edge counts as part of it
        ends.append(count + 1 if straddles else count)
    return ids, list(zip(starts, [*ends, len(ids)], strict=True))


def _render_with_spans(example: Example, vocabulary: Vocabulary) -> tuple[str, list[Span]]:
    """The text up to the end of the last assistant turn, and the span of each such turn with its end marker."""
    parts = _split_at_replies(example, vocabulary)
    closing = parts[-1]
    special = vocabulary.special_pattern.search(closing)
    marker = closing[: special.end()] if special else closing.rstrip() or closing
    spans = []
    position = 0
    for before, reply, after in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
        start = position + len(before)
        position = start + len(reply)
        if after.startswith(marker):
            spans.append((start, position + len(marker)))
        else:  # some templates close earlier turns with another token than the last
            other = vocabulary.special_pattern.match(after)
            spans.append((start, position + (other.end() if other else 0)))
    return "".join(parts)[: spans[-1][1]], spans


def _split_at_replies(example: Example, vocabulary: Vocabulary) -> list[str]:
    """The rendered text in parts, of which every second one is what the assistant wrote.

    Turns are marked inside one rendering, because many templates render a prefix of a conversation differently.
    """
    text = _render(example, vocabulary, example.messages)
    replies = sum(turn["role"] == "assistant" for turn in example.messages)
    for tidy in (str, str.strip):  # some templates trim what they are given
        marked = [dict(turn) for turn in example.messages]
        for turn in marked:
            if turn["role"] == "assistant":
                turn["content"] = _TURN_OPENS + tidy(turn["content"]) + _TURN_CLOSES
        parts = re.split(f"{_TURN_OPENS}|{_TURN_CLOSES}", _render(example, vocabulary, marked))
        if "".join(parts) == text and len(parts) == 2 * replies + 1:
            return parts
    raise DataError(
        f"{example.where}: the chat template rewrites an assistant turn, so its tokens cannot be found. "
        "Format the conversation yourself, as prompt and completion with special_tokens=True."
    )


def _render(example: Example, vocabulary: Vocabulary, messages: list[dict[str, str]]) -> str:
    if not vocabulary.has_chat_template:
        raise DataError(
            f"{example.where} is a conversation, but the tokenizer has no chat template. "
            "Use a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct, or set tokenizer.chat_template."
        )
    try:
        return vocabulary.render_chat(messages)
    except Exception as error:  # templates raise whatever their authors chose
        raise DataError(
            f"{example.where}: the chat template refuses this conversation ({error}). Mend its turns."
        ) from None
