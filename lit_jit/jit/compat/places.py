"""Whose code a file holds, which decides whether Dynamo may trace it."""

import functools
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import lightning
import pytorch_lightning
import torch
import torchmetrics

import lit_jit
from lit_jit.jit.compat import entry

_LIGHTNING = "(lightning/pytorch|pytorch_lightning)"

# Code that keeps counters or writes files. Traced as part of a step, it would compile again for every batch.
STATEFUL = f"torchmetrics|torch/optim|torch/utils/tensorboard|wandb|{_LIGHTNING}/(loggers|core/optimizer)"
# Traced where a step only reads from it, but never compiled on its own.
BOOKKEEPING = f"{_LIGHTNING}(?!/demos)|lightning/fabric|lightning_(fabric|utilities)"
AROUND_A_STEP = (STATEFUL, BOOKKEEPING)

# The folders that hold the packages. A user's own folder may have any of their names.
_PACKAGES = (torch, torchmetrics, lightning, pytorch_lightning, lit_jit)
_ROOTS = {Path(inspect.getfile(package)).parents[1] for package in _PACKAGES}


@functools.cache
def lies_in(filename: str, *patterns: str) -> bool:
    path = Path(filename)
    inside = (path.relative_to(root).as_posix() for root in _ROOTS if path.is_relative_to(root))
    return any(re.match(rf"({'|'.join(patterns)})[/.]", name) for name in inside)


def users_line(stack: Sequence[tuple[str | None, int | None]]) -> str | None:
    """The innermost one, as `file:line`."""
    libraries = ("torch", "lit_jit/jit", *AROUND_A_STEP)
    lines = [f"{file}:{line}" for file, line in stack if file and not lies_in(file, *libraries)]
    return lines[-1] if lines else None


def is_ours(filename: str) -> bool:
    """Whether the file is one of the callback's that Dynamo must not compile."""
    return lies_in(filename, "lit_jit/jit") and filename != entry.enter.__code__.co_filename
