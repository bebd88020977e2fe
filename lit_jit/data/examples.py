"""rows -> examples: recognises the layout from the columns and builds each example's text."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lit_jit.data.cells import Cells, check_limits, unboxed
from lit_jit.data.errors import MAX_EXAMPLE_CHARS, DataError, too_large
from lit_jit.data.notices import Notices
from lit_jit.data.readers.base import Reading
from lit_jit.data.source import Split
from lit_jit.data.template import Template

UNANSWERABLE = "unanswerable"
_INSTRUCTION, _INPUT, _RESPONSE = "### Instruction:\n", "\n\n### Input:\n", "\n\n### Response:\n"
_CHAT_FIELDS = ("tool_calls", "function_call")


@dataclass
class Example:
    prompt: str
    completion: str | None  # None: unlabelled
    group: str  # examples of one group stay on one side of a split
    answers: list[str] = field(default_factory=list)  # what scoring accepts
    layout: str = "prompt"
    id: str = ""
    where: str = ""
    weight: float = 1.0
    messages: list[dict[str, str]] = field(default_factory=list)
    passage: tuple[int, int] | None = None  # its span in `prompt`: the part that may be shortened
    answer_start: int | None = None  # within the passage


@dataclass(frozen=True)
class ExampleReader:
    """Args: `squad` admits only SQuAD's layouts; without `labelled`, the completion's columns may be absent."""

    prompt: str | None = None
    completion: str | None = None
    weight_column: str | None = None
    encoding: str | None = None
    squad: bool = False
    labelled: bool = True

    def __post_init__(self) -> None:
        if not self.squad and (self.prompt is None) != (self.completion is None):
            raise DataError(
                "prompt and completion go together. Give both templates, such as '{question}\\n' and '{answer}'."
            )
        self._templates  # noqa: B018  (a faulty template stops here)

    @cached_property
    def _templates(self) -> tuple[Template | None, Template | None]:
        return tuple(None if text is None else Template(text) for text in (self.prompt, self.completion))  # type: ignore[return-value]

    def read(
        self, split: Split, notices: Notices, escape: Callable[[str, str], str] | None = None
    ) -> Iterator[Example]:
        reading = Reading(lambda keys: self._layout(keys) is not None, self.encoding, notices)
        layout, count = None, 0
        for row, where in split.rows(reading):
            check_limits(row, where)
            for cells in _flattened(Cells(row, where, escape or (lambda text, where: text), notices)):
                layout = layout or self._layout(cells.values.keys()) or self._refuse(cells)
                example = layout(cells)
                if (
                    len(example.prompt)
                    + sum(len(m["content"]) for m in example.messages)
                    + len(example.completion or "")
                    > MAX_EXAMPLE_CHARS
                ):
                    raise too_large(cells.where)
                example.id = str(cells.values["id"]) if cells.has("id") else str(count)
                example.where, example.weight = cells.where, cells.weight(self.weight_column if self.labelled else None)
                count += 1
                yield example
        if not count:
            raise DataError(f"{split.name} is empty: it holds no examples. Add rows, or point to other data.")

    def _layout(self, keys: Collection[str]) -> Callable[[Cells], Example] | None:
        def has(*inputs: str, label: tuple[str, ...] = ()) -> bool:
            return all(key in keys for key in inputs) and (
                not label or not self.labelled or any(k in keys for k in label)
            )

        prompt, completion = self._templates
        if prompt and completion and not self.squad:
            return self._templated if has(*prompt.columns, *(completion.columns if self.labelled else ())) else None
        if has("context", "question", label=("answers", "answer")) or has("paragraphs"):
            return self._squad
        if self.squad:
            return None
        if has("messages"):
            return self._chat
        if has("prompt", label=("completion",)):
            return self._plain
        if has("instruction", label=("output",)):
            return self._alpaca
        return _text if has("text") else None

    def _refuse(self, cells: Cells) -> Any:
        found = f"{cells.where}: the columns are {', '.join(repr(str(name)[:40]) for name in cells.names[:30])}"
        if self.prompt is not None and not self.squad:
            needed = [key for template in self._templates if template for key in template.columns]
            missing = next(key for key in needed if key not in cells.values)
            raise DataError(
                f"{found}, so the template's {{{missing}}} is missing. A template takes plain column names."
            )
        if self.squad:
            missing = next((key for key in ("context", "question") if key not in cells.values), "answer")
            raise DataError(
                f"{found}, so {missing!r} is missing. SQuAD needs context, question, and answer or answers. "
                "Rename the columns, or use recipes.sft with templates."
            )
        raise DataError(
            f"{found}, which is no known layout: prompt + completion, instruction + output, "
            "context + question + answer, messages, or text. "
            "Rename the columns, or give templates such as --prompt '{question}\\n' --completion '{answer}'."
        )

    def _label(self, cells: Cells, column: str) -> str | None:
        return cells.text(column) if self.labelled else None

    def _plain(self, cells: Cells) -> Example:
        return _pair(cells.text("prompt"), self._label(cells, "completion"))

    def _alpaca(self, cells: Cells) -> Example:
        extra = cells.text("input", optional=True)
        prompt = _INSTRUCTION + cells.text("instruction") + (_INPUT + extra if extra.strip() else "") + _RESPONSE
        return _pair(prompt, self._label(cells, "output"))

    def _templated(self, cells: Cells) -> Example:
        prompt, completion = self._templates
        assert prompt and completion
        example = _pair(prompt.render(cells), completion.render(cells) if self.labelled else None)
        if passage := next((key for key in ("context", "passage") if key in prompt.columns), None):
            example.group = str(cells.values[passage]).strip() or example.prompt
        return example

    def _chat(self, cells: Cells) -> Example:
        messages = []
        for turn in cells.children("messages"):
            if any(turn.values.get(key) for key in _CHAT_FIELDS):
                raise DataError(f"{turn.where}: tool calls are not supported. Write them into the turn's content.")
            messages.append({"role": turn.text("role").strip().lower(), "content": turn.text("content")})
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if not self.labelled:
            asked = messages[:-1] if replies and replies[-1] == len(messages) - 1 else messages
            return Example("", None, "", layout="chat", messages=[*asked, {"role": "assistant", "content": "?"}])
        if not replies:
            raise DataError(f"{cells.where}: no turn has the role 'assistant', so there is nothing to learn. Add one.")
        answer = messages[replies[-1]]["content"]
        opening = " ".join(turn["content"] for turn in messages[: replies[0]])
        return Example("", answer, opening, [answer], "chat", messages=messages[: replies[-1] + 1])

    def _squad(self, cells: Cells) -> Example:
        context, question = cells.text("context"), cells.text("question")
        answers, start = _answers(cells) if self.labelled else ([], None)
        label = answers[0] if answers else UNANSWERABLE
        prompt, completion = self._templates
        if completion and self.labelled:
            cells.values["answer"] = label
            label = completion.render(cells)
        text = prompt.render(cells) if prompt else _INSTRUCTION + context + _INPUT + question + _RESPONSE
        at = text.find(context) if prompt else len(_INSTRUCTION)
        example = Example(text, label if self.labelled else None, context.strip() or text, answers, "squad")
        example.passage = (at, at + len(context)) if at >= 0 else None
        if answers and answers[0] in context:  # the stated offset only picks among the real occurrences
            places = [match.start() for match in re.finditer(re.escape(answers[0]), context)]
            example.answer_start = min(places, key=lambda place: abs(place - (start or 0)))
        return example


def _pair(prompt: str, completion: str | None) -> Example:
    return Example(prompt, completion, prompt, [] if completion is None else [completion])


def _text(cells: Cells) -> Example:
    text = cells.text("text")
    return Example("", text, text, layout="text")


def _flattened(cells: Cells) -> Iterator[Cells]:
    """The official nested format gives one row per question. Any other row is itself."""
    if isinstance(cells.values.get("data"), list) and not cells.values["data"]:
        return
    if not isinstance(cells.values.get("paragraphs"), list):
        articles = cells.values.get("data")
        if isinstance(articles, list) and isinstance(articles[0], dict) and "paragraphs" in articles[0]:
            yield from (row for article in cells.children("data") for row in _flattened(article))
        else:
            yield cells
        return
    for paragraph in cells.children("paragraphs"):
        for question in paragraph.children("qas"):
            question.values |= {"context": paragraph.value("context"), "title": cells.values.get("title")}
            yield question


def _answers(cells: Cells) -> tuple[list[str], int | None]:
    """The gold answers, none for an unanswerable question, and where the first is said to start."""
    if str(cells.values.get("is_impossible")).lower() in ("true", "1"):
        return [], None
    column = "answers" if "answers" in cells.values else "answer"
    value = cells.value(column)
    if column == "answers" and isinstance(value, str) and re.match(r"""\s*(\{\s*["']|\[\s*["'{\]])""", value):
        value = cells.structure(column)
    if isinstance(value, dict):  # the hub's layout: {"text": [...], "answer_start": [...]}
        texts, starts = cells.child(value, column).value("text"), unboxed(value.get("answer_start"))
    elif isinstance(value, list | tuple):
        texts = [cells.child(item, column).value("text") if isinstance(item, dict) else item for item in value]
        starts = [item.get("answer_start") for item in value[:1] if isinstance(item, dict)]
    else:
        texts, starts = value, cells.values.get("answer_start")
    texts, starts = (list(item) if isinstance(item, list | tuple) else [item] for item in (texts, starts))
    answers = [text for text in (cells.as_text(item, column) for item in texts) if text.strip()]
    if texts and not answers:
        cells.notices.add(f"An empty answer was taken as {UNANSWERABLE!r}", cells.where)
    start = str(starts[0]) if starts else ""
    return answers, int(start) if start.isdecimal() and len(start) < 10 else None
