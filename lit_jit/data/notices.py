"""Things that the user should know about their data: one warning per kind, however many rows it concerns."""

import warnings
from dataclasses import dataclass, field


@dataclass
class Notices:
    seen: dict[str, tuple[int, str]] = field(default_factory=dict)  # text: (count, first place)

    def add(self, text: str, where: str = "") -> None:
        count, first = self.seen.get(text, (0, where))
        self.seen[text] = (count + 1, first)

    def messages(self) -> list[str]:
        messages = []
        for text, (count, where) in self.seen.items():
            examples = "1 example" if count == 1 else f"{count} examples"
            messages.append(f"{text} ({examples}, first at {where})" if where else text)
        return messages


def warn_all(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
