"""Renders a conversation with the tokenizer's own template, and finds the assistant's turns in it."""

import re

from lit_jit.data.errors import DataError
from lit_jit.data.examples import Example
from lit_jit.data.vocabulary import Vocabulary

_OPEN, _CLOSE = "\ufdd1\ufde1", "\ufdd2\ufde2"


def render_chat(example: Example, vocabulary: Vocabulary) -> tuple[str, list[tuple[int, int]]]:
    """The text up to the end of the last assistant turn, and the span of each such turn with its end marker.

    Turns are marked inside one rendering, because many templates render a prefix of a conversation differently.
    """
    text = _render(example, vocabulary, example.messages)
    replies = sum(turn["role"] == "assistant" for turn in example.messages)
    for tidy in (str, str.strip):  # some templates trim what they are given
        marked = [
            turn | {"content": _OPEN + tidy(turn["content"]) + _CLOSE} if turn["role"] == "assistant" else turn
            for turn in example.messages
        ]
        parts = re.split(f"{_OPEN}|{_CLOSE}", _render(example, vocabulary, marked))
        if "".join(parts) == text and len(parts) == 2 * replies + 1:
            break
    else:
        raise DataError(
            f"{example.where}: the chat template rewrites an assistant turn, so its tokens cannot be found. "
            "Format the conversation yourself, as prompt and completion with special_tokens=True."
        )
    closing = parts[-1]
    special = vocabulary.special_pattern.search(closing)
    marker = closing[: special.end()] if special else closing.rstrip() or closing
    spans, position = [], 0
    for before, reply, after in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
        start = position + len(before)
        position = start + len(reply)
        # Some templates close earlier turns with another token than the last.
        other = vocabulary.special_pattern.match(after)
        spans.append((start, position + (len(marker) if after.startswith(marker) else other.end() if other else 0)))
    return text[: spans[-1][1]], spans


def _render(example: Example, vocabulary: Vocabulary, messages: list[dict[str, str]]) -> str:
    if not vocabulary.native or not vocabulary.tokenizer.chat_template:
        raise DataError(
            f"{example.where} is a conversation, but the tokenizer has no chat template. "
            "Use a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct, or set tokenizer.chat_template."
        )
    try:
        return vocabulary.tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # templates raise whatever their authors chose
        raise DataError(
            f"{example.where}: the chat template refuses this conversation ({error}). Mend its turns."
        ) from None
