"""Things that the user should know about their data: one message per kind, however many rows it concerns."""

import warnings
from dataclasses import dataclass, field

from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_jit.data.unused import Unused


@dataclass
class Messages:
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # of what is probably as the user wants it

    def show(self) -> None:
        for remark in self.remarks:
            rank_zero_info(remark)
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=3)


@dataclass
class Notices:
    unused: Unused = field(default_factory=Unused)
    # Whether 0.2.0 read any of this data wrongly. Its runs may then resume although their checksum differs.
    has_corrections: bool = False
    has_skipped_lines: bool = False  # above a header
    _warnings: dict[str, tuple[int, str]] = field(default_factory=dict)  # text: (count, first place)
    _remarks: dict[str, None] = field(default_factory=dict)
    _told: int = 0  # of the warnings, by `new_warnings`

    def add(self, text: str, where: str = "") -> None:
        count, first = self._warnings.get(text, (0, where))
        self._warnings[text] = (count + 1, first)

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def new_warnings(self) -> list[str]:
        """The kinds that have come since the last call, for a stream."""
        new = self.messages().warnings[self._told : len(self._warnings)]
        self._told = len(self._warnings)
        return new

    def messages(self) -> Messages:
        messages = Messages(remarks=list(self._remarks))
        for text, (count, where) in self._warnings.items():
            examples = "1 example" if count == 1 else f"{count} examples"
            messages.warnings.append(f"{text} ({examples}, first at {where})" if where else text)
        if line := self.unused.line():
            (messages.warnings if self.unused.may_matter else messages.remarks).append(line)
        return messages
