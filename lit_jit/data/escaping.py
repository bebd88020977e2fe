"""Keeps a special token's spelling in the user's text from becoming that token."""

import re
from collections.abc import Collection

from lit_jit.data.notices import Notices

# Unicode noncharacters, which no real text has. Placed inside a special token's spelling, they mark it as text.
GUARD = "\ufdd0\ufde7\ufdd3"


def plain(text: str) -> str:
    """`text` as the user wrote it."""
    return text.replace(GUARD, "")


class Spellings:
    def __init__(self, special_tokens: Collection[str]) -> None:
        spellings = sorted((text for text in special_tokens if len(text) > 1), key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._beginnings = {text[:length] for text in spellings for length in range(1, len(text))}
        self._last_characters = {beginning[-1] for beginning in self._beginnings}
        self._first_character = re.compile("|".join({re.escape(text[0]) for text in spellings}) or "(?!)")
        self._longest = max(map(len, spellings), default=0)

    def escape(self, text: str, where: str, notices: Notices) -> str:
        escaped, count = self.pattern.subn(lambda match: match[0][0] + GUARD + match[0][1:], text)
        if count:
            notices.add(
                "A cell spells a special token, which was kept as plain text. "
                "If the data is formatted already, set special_tokens=True",
                where,
            )
        trimmed = escaped.rstrip()  # as many templates have it
        return trimmed + GUARD + escaped[len(trimmed) :] if self._ends_inside_one(trimmed) else escaped

    def hides_one(self, text: str) -> bool:
        return GUARD in text and len(self.pattern.findall(plain(text))) > len(self.pattern.findall(text))

    def _ends_inside_one(self, text: str) -> bool:
        """The next cell could complete it."""
        if text[-1:] not in self._last_characters:
            return False
        starts = self._first_character.finditer(text, max(len(text) - self._longest, 0))
        return any(text[start.start() :] in self._beginnings for start in starts)
