"""Gives a template tool calls and typed parts in the form that it can render. What it takes as it is stays so."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from lit_jit.data.chat.conversation import Conversation, Turn, function_of, text_of, with_function
from lit_jit.data.chat.marks import Extent
from lit_jit.data.chat.template import QUESTION, REPLY, ChatTemplate, Refusal, context_for

_PROBE_ARGUMENTS = {"probe_key": "probe value"}
_MANGLED = ("'probe_key': ", '\\"probe_key\\"')  # Python's spelling of a mapping, and JSON that was encoded twice


@dataclass(frozen=True)
class _Change:
    convert: Callable[[object], object]  # a call's arguments
    fills_content: bool  # where a turn has calls only

    def call(self, call: dict) -> dict:
        return with_function(call, arguments=self.convert(function_of(call)["arguments"]))

    def content(self, turn: Turn) -> Turn:
        return turn | {"content": ""} if self.fills_content and "content" not in turn else turn


def adapted(conversation: Conversation, template: ChatTemplate) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if isinstance(turn.get("content"), list) and not _takes_parts(turn, conversation, template):
            turn = _joined(turn)
        if "tool_calls" in turn:
            turn = _with_calls_adapted(turn, conversation, template)
        turns.append(turn)
    return Conversation(turns, conversation.weights, conversation.variables)


def _joined(turn: Turn) -> Turn:
    thought = "".join(part.get("thinking", "") for part in turn["content"] if isinstance(part, dict))
    reasoning = {"reasoning_content": thought} if thought else {}
    return turn | reasoning | {"content": text_of(turn)}  # type: ignore[return-value]


def _takes_parts(turn: Turn, conversation: Conversation, template: ChatTemplate) -> bool:
    kinds = tuple(part["type"] for part in turn["content"] if isinstance(part, dict))
    key = ("parts", turn["role"], kinds)
    if key not in template.findings:
        probe = Turn(role=turn["role"], content=[{"type": kind, kind: "?"} for kind in kinds])
        opening = context_for(conversation.turns)
        around = {"system": [probe, QUESTION, REPLY], "user": [*opening[:-1], probe, REPLY]}
        around["assistant"] = [*opening, probe]
        template.findings[key] = False
        with suppress(Refusal, KeyError):  # a tool's parts are always joined
            turns = around[turn["role"]]
            located = template.locate(turns, {}, Extent.EVERYTHING)
            is_whole = all(turns[mark.turn] is not probe for mark in located.lost())
            template.findings[key] = is_whole and "'type'" not in located.text
    return bool(template.findings[key])


def _with_calls_adapted(turn: Turn, conversation: Conversation, template: ChatTemplate) -> Turn:
    changes = [_change_for(call, turn, conversation, template) for call in turn["tool_calls"]]
    changed = turn.copy()
    changed["tool_calls"] = [change.call(call) for change, call in zip(changes, turn["tool_calls"], strict=True)]
    return changes[0].content(changed)


def _change_for(call: dict, turn: Turn, conversation: Conversation, template: ChatTemplate) -> _Change:
    is_text = isinstance(function_of(call)["arguments"], str)
    key = ("calls", is_text, "content" in turn, "tools" in conversation.variables, tuple(call))
    if key not in template.findings:
        probe = with_function(call, arguments=json.dumps(_PROBE_ARGUMENTS) if is_text else _PROBE_ARGUMENTS)
        template.findings[key] = _best_change(probe, turn, conversation, template)
    found = template.findings[key]
    assert isinstance(found, _Change)
    return found


def _best_change(call: dict, turn: Turn, conversation: Conversation, template: ChatTemplate) -> _Change:
    """The least change that gives the best text. Where a mapping works, its text is the one that the author meant."""
    texts = {}
    for fills_content, convert in product((False, True), (_as_mapping, _as_text, _as_given)):
        change = _Change(convert, fills_content)
        probe = change.content(turn | {"tool_calls": [change.call(call)]})
        with suppress(Refusal):
            texts[change] = template.render([*context_for(conversation.turns), probe], conversation.variables)
    best = max(texts, key=lambda change: _has_arguments(texts[change]), default=_Change(_as_given, False))
    least = _Change(_as_given, best.fills_content)
    return least if texts.get(least) == texts.get(best) else best


def _has_arguments(text: str) -> bool:
    return "probe value" in text and not any(spelling in text for spelling in _MANGLED)


def _as_given(arguments: object) -> object:
    return arguments


def _as_mapping(arguments: object) -> object:
    try:
        return json.loads(arguments.strip() or "{}", strict=False) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise Refusal(f"it needs a tool call's arguments as an object, and they are not JSON: {error}") from None


def _as_text(arguments: object) -> object:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
