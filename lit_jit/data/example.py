"""One example as text, as its layout read it."""

from dataclasses import dataclass, field

Span = tuple[int, int]  # a start, and the index after the end


@dataclass
class Example:
    prompt: str
    completion: str | None  # None if the data is unlabelled
    group: str  # examples of one group stay on one side of a split
    answers: list[str] = field(default_factory=list)  # what scoring accepts
    messages: list[dict[str, str]] = field(default_factory=list)  # of a chat, in place of the prompt
    passage: Span | None = None  # the part of `prompt` that may be shortened
    answer_start: int | None = None  # within the passage
    # The reader fills these in, whatever the layout.
    id: str = ""
    where: str = ""
    weight: float = 1.0

    @staticmethod
    def of_pair(prompt: str, completion: str | None) -> "Example":
        answers = [] if completion is None else [completion]
        return Example(prompt, completion, group=prompt, answers=answers)

    @property
    def characters(self) -> int:
        in_turns = sum(len(turn["content"]) for turn in self.messages)
        return len(self.prompt) + in_turns + len(self.completion or "")
