"""What Dynamo did to one group's frames, read from its private records and put into words."""

import logging
import re
import types
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch._dynamo import utils

from lit_jit.jit.compat import places
from lit_jit.jit.errors import brief

UNTRACED = "a call that stays outside the graph (Lightning, a metric, an optimizer or a separate module)"

_SOFT_FAILURES = ("Unsupported", "UserError", "SkipFrame")
_TALKATIVE = ("torch._dynamo.convert_frame", "torch._dynamo.variables.tensor")
_SHAPES = r"(size|stride|rank) mismatch|\.size\(\)|\.stride\(\)"
# Dynamo's names for the commonest graph breaks, in the user's terms.
_BREAKS = {
    r"generic_jump|Data-dependent (branching|jump)": "an `if`, `while` or `assert` depends on a tensor's value",
    r"Tensor\.item\(\)|Tensor\.item$": "`.item()`, `float()` or `int()` reads a tensor's value",
    r"Tensor\.tolist|tolist\(\)": "`.tolist()` reads a tensor's values",
    r"Dynamic shape operator": "a result's size depends on a tensor's values, as with `nonzero`, `unique` or a mask",
    r"wrap RNN, GRU, or LSTM": "Dynamo does not trace an RNN, GRU or LSTM",
    r"Tensor\.backward": "a backward pass runs inside the compiled code",
}
_ADVICE = {
    _SHAPES: "Keep that input to a few shapes: pad it to a fixed size or a few buckets.",
    r"layer_idx|layer_id\b|layer_number": (
        "Each block reads its own index, so the blocks cannot share a graph. If it is for a key-value cache, train "
        "with use_cache=False; otherwise select the whole model with module_selector=''."
    ),
    r"_hooks": "Hooks come and go inside the compiled part. Register them once, or on the selected module itself.",
    r"\blen\(|keys|__contains__|dict_contains": (
        "A list or dict that the compiled code uses keeps changing. Update it outside, as in on_train_batch_end."
    ),
    r"requires_grad|GLOBAL_STATE|\.training\b|dispatch key": (
        "The code is called in many modes (gradients, autocast, train and eval). Keep to a few of them."
    ),
    r"(dtype|device) mismatch": "That input keeps changing its type or device. Convert it before the call.",
    r"check_(obj|type)_id|check_type|_id\(": "That is a new object or class in each call. Create it once and reuse it.",
    r"== (True|False)|is (not )?None": "The code takes many different branches. Keep them outside the compiled part.",
    r"""== ['"]""": "That string keeps changing. Leave it out of the compiled code, or keep it to a few values.",
    r" [=<>]=? ": (
        "That Python number keeps changing, or differs between blocks. Hand it over as a tensor, and keep it one."
    ),
}


class FrameLeftEager(Exception):
    """A backend raises this to have the whole frame run eagerly. Telling why is up to the backend."""


@dataclass
class Events:
    """What happened since they were last collected."""

    seconds: float = 0.0
    breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    limits_hit: list[str] = field(default_factory=list)  # the last recompile's cause, for each


@dataclass
class Attempt:
    was_made: bool = False  # Dynamo makes none at torch's own files
    failed: bool = False  # as opposed to code that Dynamo declines to trace


class _Record(NamedTuple):
    """What we read of Dynamo's record of a compile. Every field is read each time, so the canary meets them all."""

    duration_us: int | None
    fail_type: str | None
    fail_reason: str | None
    fail_user_frame_filename: str | None
    fail_user_frame_lineno: int | None
    recompile_reason: str | None
    graph_op_count: int | None


class History:
    """Counts each frame's compiles, and holds the events that the group has not yet put into its report."""

    def __init__(self) -> None:
        self.events: Events | None = None
        self.compiles: Counter[types.CodeType] = Counter()
        self.value_compiles: Counter[types.CodeType] = Counter()  # recompiles that no new shape caused
        self._last_cause: dict[types.CodeType, str] = {}

    def collect(self) -> Events:
        events = self.events or Events()
        self.events = None
        return events

    def add_break(self, reason: str, code: types.CodeType) -> None:
        self._pending().breaks.append(_located(reason, [(code.co_filename, code.co_firstlineno)]))

    def add_limit(self, code: types.CodeType) -> None:
        self._pending().limits_hit.append(self._last_cause.get(code, "unknown cause"))

    @contextmanager
    def watch(self, code: types.CodeType) -> Iterator[Attempt]:
        """Around Dynamo's work on one frame. The attempt is filled in afterwards."""
        attempt = Attempt()
        newest = utils.get_compilation_metrics()[-1:]
        known_breaks = len(utils.graph_break_reasons)
        known_failures = len(utils.guard_failures.get(code, ()))
        try:
            with _quiet():
                yield attempt
        finally:
            # The metrics are a short ring buffer, so new records are found by identity and not by count.
            for record in reversed(utils.get_compilation_metrics()):
                if newest and record is newest[0]:
                    break
                if record.is_forward and record.co_name == code.co_name:
                    fields = _Record(*(getattr(record, name) for name in _Record._fields))
                    self._read(fields, utils.guard_failures.get(code, [])[known_failures:], code, attempt)
            for reason in utils.graph_break_reasons[known_breaks:]:
                stack = [(frame.filename, frame.lineno) for frame in reason.user_stack]
                self._pending().breaks.append(_located(reason.reason, stack))

    def _pending(self) -> Events:
        self.events = self.events or Events()
        return self.events

    def _read(self, record: _Record, guards: list[str], code: types.CodeType, attempt: Attempt) -> None:
        events = self._pending()
        events.seconds += (record.duration_us or 0) / 1e6
        attempt.was_made = True
        if record.fail_type:
            attempt.failed = not any(name in record.fail_type for name in _SOFT_FAILURES)
            if FrameLeftEager.__name__ not in (record.fail_reason or ""):
                where = [(record.fail_user_frame_filename, record.fail_user_frame_lineno)]
                text = _located(record.fail_reason, where, is_break=not attempt.failed)
                (events.failures if attempt.failed else events.breaks).append(text)
            return
        if self.compiles[code]:
            # The record names what the last graph lacked. Another may have lacked nothing but a float's value.
            causes = [_cause(guard, code) for guard in guards]
            of_floats = [] if any(map(is_about_shapes, causes)) else list(filter(is_about_a_float, causes))
            cause = of_floats[0] if of_floats else _cause(record.recompile_reason, code)
            self._last_cause[code] = cause
            self.value_compiles[code] += not is_about_shapes(cause)
            if record.graph_op_count:
                events.recompiles.append(cause)
        self.compiles[code] += 1


@contextmanager
def _quiet() -> Iterator[None]:
    """Drops the pages that Dynamo prints about failures and breaks which the report gives in a line."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Dynamo does not know how to trace")
        for log in map(logging.getLogger, _TALKATIVE):
            log.addFilter(_is_news)
            stack.callback(log.removeFilter, _is_news)
        yield


def _is_news(record: logging.LogRecord) -> bool:
    return record.levelno != logging.WARNING or not re.search("WON'T CONVERT|Graph break from", record.getMessage())


def _cause(guard: str | None, code: types.CodeType) -> str:
    text = re.sub(r"^[\d/_]+: ", "", brief(guard))
    text = re.split(r"  #|\. Guard failed on a parameter", text)[0].strip()
    # Dynamo's name for what a call returned at a graph break.
    return re.sub(r"___stack\d+", f"<a value at {code.co_filename}:{code.co_firstlineno}>", text)


def _located(reason: object, stack: Sequence[tuple[str | None, int | None]], is_break: bool = True) -> str:
    """The reason, at the innermost line that is the user's."""
    files = [file for file, _ in stack if file]
    ends_around_a_step = bool(files) and places.lies_in(files[-1], *places.AROUND_A_STEP)
    text = str(reason).strip().partition("\n")[0]
    if UNTRACED in str(reason) or ends_around_a_step:
        text = UNTRACED
    elif is_break:
        text = next((words for pattern, words in _BREAKS.items() if re.search(pattern, text)), text)
    line = places.users_line(stack)
    return f"{text} at {line}" if line else text


def is_about_shapes(cause: str) -> bool:
    return bool(re.search(_SHAPES, cause))


def is_about_a_float(cause: str) -> bool:
    return bool(re.search(r"== -?\d+(\.\d|e-?\d)", cause))


def about_recompile(cause: str) -> str:
    """What to do about it, from the text of the guard that failed."""
    fitting = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, cause))
    return next(fitting, "Keep that value the same from call to call.")
