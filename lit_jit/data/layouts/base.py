"""What a layout is: the columns that it takes, how it reads and encodes them, and how it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from lit_jit.data.example import Example
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.layouts.template import Template
from lit_jit.data.tokens import Encoder, Tokens
from lit_jit.data.vocabulary import Vocabulary

Metric = Callable[[str, list[str]], float]  # takes a prediction and the accepted answers


def _as_generated(text: str, answers: list[str]) -> str:
    return text


@dataclass(frozen=True)
class Scoring:
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    max_new_tokens: int = 256
    to_prediction: Callable[[str, list[str]], str] = _as_generated  # from the generated text and the answers


@dataclass(frozen=True)
class Layout(ABC):
    """Each is made with the user's templates, if any. Without `labelled`, the completion's columns may be absent."""

    name: ClassVar[str]  # for the log and for `Record`. Layouts that share one share their scoring too.
    columns: ClassVar[str]  # in words, for the message when no layout fits
    scoring: ClassVar[Scoring] = Scoring()

    labelled: bool = True
    prompt: Template | None = None
    completion: Template | None = None

    @abstractmethod
    def takes(self, keys: Collection[str]) -> bool:
        """Whether a row with these column keys is in this layout."""

    @abstractmethod
    def read(self, cells: Cells) -> Example: ...

    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        """By default the loss falls on the completion and an end-of-text token."""
        for example, (ids, span) in zip(examples, encoder.encode_pairs(examples), strict=True):
            yield from encoder.fit(example, ids, [span])

    def shown_prompt(self, example: Example, vocabulary: Callable[[], Vocabulary]) -> str:
        """For the preview. Calling `vocabulary` loads the tokenizer."""
        return example.prompt

    def has_label(self, keys: Collection[str], *columns: str) -> bool:
        return not self.labelled or any(column in keys for column in columns)

    def label(self, cells: Cells, column: str) -> str | None:
        return cells.text(column) if self.labelled else None
