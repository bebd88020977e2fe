"""Whose code a file holds."""

import functools
import inspect
import re
from pathlib import Path

import lightning
import pytorch_lightning
import torch
import torchmetrics

_LIGHTNING = "(lightning/pytorch|pytorch_lightning)"

# Code that keeps counters or writes files. Traced as part of a step, it would compile again for every batch.
STATEFUL = f"torchmetrics|torch/optim|torch/utils/tensorboard|wandb|{_LIGHTNING}/(loggers|core/optimizer)"
# Traced where a step only reads from it, but never compiled on its own.
BOOKKEEPING = f"{_LIGHTNING}(?!/demos)|lightning/fabric|lightning_(fabric|utilities)"
AROUND_A_STEP = (STATEFUL, BOOKKEEPING)
# But for the files that hold the way into a compiled call.
OURS = r"lit_jit/jit/(?!frames|group)\w+"

# The folders that hold the packages. A user's own folder may have any of their names.
_ROOTS = {Path(inspect.getfile(package)).parents[1] for package in (torch, torchmetrics, lightning, pytorch_lightning)}
_ROOTS.add(Path(__file__).parents[2])


@functools.cache
def lies_in(filename: str, *patterns: str) -> bool:
    path = Path(filename)
    inside = (path.relative_to(root).as_posix() for root in _ROOTS if path.is_relative_to(root))
    return any(re.match(rf"({'|'.join(patterns)})[/.]", name) for name in inside)
