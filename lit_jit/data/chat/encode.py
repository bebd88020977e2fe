"""A conversation's ids: those of the template's text, cut after the last reply's end marker."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from lit_jit.data.chat.adapt import adapted
from lit_jit.data.chat.conversation import Conversation, Turn
from lit_jit.data.chat.dropped import note_dropped
from lit_jit.data.chat.edges import token_spans
from lit_jit.data.chat.replies import Rendering, Reply
from lit_jit.data.chat.template import REPLY, ChatTemplate, Refusal, reads_clock
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.tokens import Encoder, Tokens


def encode_chat(example: Example, encoder: Encoder) -> Iterator[Tokens]:
    if not encoder.vocabulary.chat_template:
        raise DataError(
            f"{example.where} is a conversation, but the tokenizer has no chat template. Use a chat model, or borrow "
            "a template, as in chat_template=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    assert example.conversation
    try:
        conversation = adapted(example.conversation, encoder.template)
        encode = _encode_question if example.completion is None else _encode_replies
        yield from encode(example, conversation, encoder)
    except Refusal as error:
        raise DataError(
            f"{example.where}: the chat template refuses this conversation ({error}). Mend its turns, choose another "
            "chat_template, or format it yourself, as prompt and completion with special_tokens=True."
        ) from None


def _encode_question(example: Example, conversation: Conversation, encoder: Encoder) -> Iterator[Tokens]:
    template = encoder.template
    ids = _question_ids(conversation, template)
    stop = template.framing(conversation.turns, conversation.variables).stop
    whole = Tokens(ids, [(len(ids), len(ids))], example, stop=stop)
    return encoder.fit(whole, encode_prompt=partial(_with_prompt, conversation, template))


def _question_ids(conversation: Conversation, template: ChatTemplate) -> list[int]:
    if template.framing(conversation.turns, conversation.variables).prompt:
        return template.vocabulary.encode(template.render(conversation.turns, conversation.variables, prompts=True))
    # With no generation prompt, the ids before a stand-in reply are what training saw.
    return _ids_before_last_reply(dataclasses.replace(conversation, turns=[*conversation.turns, REPLY]), template)


def _ids_before_last_reply(conversation: Conversation, template: ChatTemplate) -> list[int]:
    rendering = Rendering(conversation, template)
    reply = rendering.replies()[-1]
    ids, [(start, _)] = token_spans(rendering.text, [(reply.start, reply.end)], template.vocabulary)
    return ids[:start]


def _with_prompt(conversation: Conversation, template: ChatTemplate, prompt: str) -> list[int]:
    """The prompt's ids in a flat example whose passage was shortened."""
    _, *reply = conversation.turns
    shortened = dataclasses.replace(conversation, turns=[Turn(role="user", content=prompt), *reply])
    return _ids_before_last_reply(shortened, template) if reply else _question_ids(shortened, template)


def _encode_replies(example: Example, conversation: Conversation, encoder: Encoder) -> Iterator[Tokens]:
    vocabulary = encoder.vocabulary
    rendering = _whole_rendering(conversation, encoder.template)
    note_dropped(conversation, rendering, encoder.template, encoder.notices, example.where)
    replies = rendering.replies()
    trained = [reply for reply in replies if conversation.weights[reply.turn]]
    encoder.notices.has_corrections |= not _is_plain(conversation, replies, encoder)
    if not trained:
        encoder.skipped += 1
        encoder.notices.add("Skipped: no assistant turn is left to carry loss", example.where)
        return
    last = trained[-1]
    asked = (last.start if last.content_start is None else last.content_start, last.end)
    text = rendering.text[: replies[-1].end]
    ids, (*spans, (given, _)) = token_spans(text, [*((r.start, r.end) for r in trained), asked], vocabulary)
    encoder.notices.has_corrections |= vocabulary.with_bos(ids) != ids
    ending = [vocabulary.eos] if rendering.framing.stop is None else []
    if ending and ids[-1] != vocabulary.eos:
        ids = ids + ending
        if last is replies[-1]:
            spans[-1] = (spans[-1][0], len(ids))
    stops = [vocabulary.eos if reply.stop is None else reply.stop for reply in trained]
    encoder.stops.update(stops)
    if last.content_start is None:  # generation writes the reasoning or the call too
        written = text[last.start : last.end].removesuffix(vocabulary.decode(stops[-1:])).strip()
        example = dataclasses.replace(example, answers=[written])
    weights = [conversation.weights[reply.turn] for reply in trained]
    whole = Tokens(ids, spans, example, stop=stops[-1], span_weights=weights if set(weights) != {1} else [])
    if len(ids) > encoder.max_length and last is not replies[-1]:  # what carries no loss goes first
        whole.ids = ids[: spans[-1][1]]
    if example.passage:
        yield from encoder.fit(whole, given, partial(_with_prompt, conversation, encoder.template))
    else:
        yield from encoder.fit_turns(whole, given, ending)


def _whole_rendering(conversation: Conversation, template: ChatTemplate) -> Rendering:
    try:
        return Rendering(conversation, template)
    except Refusal:
        count = conversation.replies[-1] + 1
        if count == len(conversation.turns):
            raise
        return Rendering(conversation.first(count), template)  # the fault may lie in turns that are cut anyway


def _is_plain(conversation: Conversation, replies: list[Reply], encoder: Encoder) -> bool:
    """Whether 0.2.0 gave this conversation the same ids and loss."""
    has_only_text = all(turn.keys() == {"role", "content"} for turn in conversation.turns)
    has_only_turns = not conversation.variables and not reads_clock(encoder.vocabulary)
    ends_with_reply = conversation.turns[-1]["role"] == "assistant"
    are_bare = all(reply.start == reply.content_start and conversation.weights[reply.turn] == 1 for reply in replies)
    return has_only_text and has_only_turns and ends_with_reply and are_bare
