"""What a layout is: the columns that it takes, how it reads and encodes them, and how it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from lit_jit.data.chat.encode import encode_chat
from lit_jit.data.encoding.tokens import Encoder, Tokens
from lit_jit.data.example import Example
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.layouts.template import Template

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
    is_flat: ClassVar[bool] = True  # a prompt and a completion, which can become two turns of a chat
    has_own_format: ClassVar[bool] = False  # it writes headings that the user did not choose

    labelled: bool = True
    prompt: Template | None = None
    completion: Template | None = None
    as_chat: bool = False

    @abstractmethod
    def takes(self, keys: Collection[str]) -> bool:
        """Whether a row with these column keys is in this layout."""

    def fits(self, cells: Cells) -> bool:
        """In a table of several layouts, a row has the other layouts' columns too, as null."""
        return self.takes(cells.filled_keys)

    @abstractmethod
    def read(self, cells: Cells) -> Example: ...

    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        """By default the loss falls on the completion and an end-of-text token."""
        pairs = encoder.encode_pairs([example for example in examples if not example.conversation])
        for example in examples:
            if example.conversation:
                yield from encode_chat(example, encoder)
            else:
                ids, span = next(pairs)
                yield from encoder.fit(Tokens(ids, [span], example))

    @property
    def prompt_template(self) -> str:
        """The prompt that it trains on, or the user's turn of it, as a template over columns."""
        return self.prompt.text if self.prompt else "{prompt}"

    def has_label(self, keys: Collection[str], *columns: str) -> bool:
        return not self.labelled or any(column in keys for column in columns)

    def label(self, cells: Cells, column: str) -> str | None:
        return cells.text(column) if self.labelled else None
