"""The columns and turn fields that training does not see, and whether one of them may matter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_MOST_NAMES = 30

# Words in the names of columns that people train on.
_CONTENT = """
    answer answers assistant chosen completion completions content context conversation conversations cot explanation
    history input inputs instruction instructions messages output outputs passage prompt query question rationale
    reasoning rejected reply response responses solution summary system target targets text thinking thought tools
"""
# Words in the names of those that say which rows or turns to learn from.
_CHOICE = "label labels loss mask rating reward score train weight weights"
_CONTENT_WORDS = frozenset(_CONTENT.split())
_CHOICE_WORDS = frozenset(_CHOICE.split())
_BOOKKEEPING_WORDS = frozenset(["id", "idx", "index", "len", "length", "num", "plausible", "start", "type", "url"])


def may_hold_content(name: str) -> bool:
    return _has_word(name, _CONTENT_WORDS)


def _has_word(name: str, wanted: frozenset[str]) -> bool:
    words = re.findall("[a-z]+", name.lower())
    return not wanted.isdisjoint(words) and _BOOKKEEPING_WORDS.isdisjoint(words)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


@dataclass
class Unused:
    """Dicts, to keep the data's order."""

    columns: dict[str, None] = field(default_factory=dict)
    turn_fields: dict[str, None] = field(default_factory=dict)
    columns_were_chosen: bool = False  # by the user's own templates, or only a prompt is wanted

    @property
    def may_matter(self) -> bool:
        return bool(self._advice())

    def line(self) -> str | None:
        parts = []
        for kind, names in (("column", self.columns), ("turn field", self.turn_fields)):
            if names:
                telling_first = sorted(names, key=lambda name: not _has_word(name, _CONTENT_WORDS | _CHOICE_WORDS))
                parts.append(f"the {kind}{'s' * (len(names) > 1)} {listed(map(repr, telling_first))}")
        return " ".join([f"Not used: {'; '.join(parts)}.", *self._advice()]) if parts else None

    def _advice(self) -> list[str]:
        columns = [] if self.columns_were_chosen else self.columns
        advice = []
        if any(map(may_hold_content, columns)):
            advice.append(
                "To train on a column, name it in the templates (--prompt '{...}' --completion '{...}'), "
                "or make it a turn of the chat."
            )
        if any(_has_word(name, _CHOICE_WORDS) for name in columns):
            advice.append("Every row is trained on alike. To choose among them, filter the data or set weight_column.")
        if any(_has_word(name, _CONTENT_WORDS | _CHOICE_WORDS) for name in self.turn_fields):
            advice.append(
                "A turn's text belongs in 'content' or 'reasoning_content', and 'weight': 0 removes its loss."
            )
        return advice
