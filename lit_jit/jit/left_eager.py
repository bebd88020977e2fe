"""Puts the work that a step left eager into words, each part with the setting that would take it in."""

import re
from collections import defaultdict

from torch import nn

from lit_jit.jit.report import EagerPart
from lit_jit.jit.selection import Selection
from lit_jit.jit.widen import ENOUGH, Leftover

_SMALLEST = 0.01
_MOST = 3


def describe(found: list[Leftover], coverage: float, pl_module: nn.Module, selection: Selection) -> list[EagerPart]:
    paths = {module: name for name, module in pl_module.named_modules()}
    alike: defaultdict[tuple, list[Leftover]] = defaultdict(list)
    for leftover in found:
        path = "" if leftover.module is None else paths.get(leftover.module, "")
        alike[re.sub(r"\b\d+\b", "*", path), type(leftover.module), leftover.cause].append(leftover)
    parts = []
    for members in alike.values():
        first = members[0]
        names = [paths.get(member.module, "") for member in members if member.module is not None]
        if not names:
            name = "the step's own code"
        else:
            name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} like it"
        share = sum(member.share for member in members)
        parts.append(EagerPart(name, share, _advice(first, names, coverage, selection)))
    parts.sort(key=lambda part: -part.share)
    return [part for part in parts[:_MOST] if part.share >= _SMALLEST]


def _advice(leftover: Leftover, names: list[str], coverage: float, selection: Selection) -> str:
    if leftover.cause:
        return leftover.cause
    if leftover.module in selection.modules:
        return "it is selected: see its remarks"
    has_tried_step = bool(selection.steps) or selection.widening.step is False
    if has_tried_step and not (leftover.selectable and selection.is_auto):
        return "the step's graphs could not take it in: see their remarks"
    if leftover.selectable and not selection.is_auto and coverage < ENOUGH:
        return "set module_selector='@auto'"
    if leftover.selectable and len(names) == 1:
        return f"add JitConfig({names[0]!r})"
    return "set module_selector='@step'"
