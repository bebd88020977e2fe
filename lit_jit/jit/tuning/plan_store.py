"""Stores the chosen plan: in checkpoints, and in `cache_dir` for later runs of the same kind."""

import dataclasses
import hashlib
import json
import math
import platform
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch import nn

from lit_jit.atomic import write_text
from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import brief
from lit_jit.jit.keepsake import Keepsake
from lit_jit.jit.measure.sizes import batch_tensors
from lit_jit.jit.selection import selectors
from lit_jit.jit.tuning.options import Permissions
from lit_jit.jit.tuning.options.base import Choices
from lit_jit.jit.tuning.plans import Plan

_NOT_ABOUT_SPEED = ("cache_dir", "dump_dir", "on_error", "verify", "check")


@dataclass(frozen=True)
class StoredPlan:
    """A chosen plan in plain values, so that a checkpoint loads with `weights_only=True` and without lit_jit."""

    plan: str
    speedup: float | None
    device: str  # its type
    short_run: float | None = None  # the run's batches, if they were too few to repay every trial
    choices: Choices | None = None  # those that its options made by timing

    @staticmethod
    def read(stored: object) -> "StoredPlan | None":
        """None for what is damaged, or is a later release's plan. The run then searches."""
        with suppress(TypeError, ValueError, AttributeError):
            choice = StoredPlan(**stored)  # type: ignore[arg-type]
            Plan.named(choice.plan)
            if not all(type(way) is bool for ways in (choice.choices or {}).values() for way in ways.values()):
                return None
            if all(number is None or 0 < number < math.inf for number in (choice.speedup, choice.short_run)):
                return choice
        return None

    def stored(self) -> dict[str, object]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "choices" or value}


class Recollection:
    """Where one callback's choice is kept, and for which model and kind of run.

    Its keepsake serves the callback and its copies, and a file in `cache_dir` serves other runs.
    """

    def __init__(self, configs: Sequence[JitConfig], permissions: Permissions, keepsake: Keepsake) -> None:
        self._configs = configs
        self._permissions = permissions
        self._keepsake = keepsake
        self._run: str | None = None
        self._model: str | None = None
        self._file: Path | None = None

    def for_evaluation(self, model: nn.Module) -> StoredPlan | None:
        kept = self._keepsake.read()
        choice = StoredPlan.read(kept.get("choice"))
        return choice if choice and kept["model"] == model_digest(model) else None

    def for_training(self, trainer: Trainer, batch: object) -> tuple[StoredPlan, str] | None:
        """With where it comes from. What `keep` is given afterwards is kept for this kind of run."""
        self._model = model_digest(trainer.lightning_module)
        self._run = run_digest(trainer, self._configs, self._permissions, batch)
        self._file = choice_file(self._configs, self._run) if trainer.is_global_zero else None
        kept = self._keepsake.read()
        if kept.get("run") == self._run and (choice := StoredPlan.read(kept["choice"])):
            return choice, "from an earlier fit"
        choice = recall(self._file) if self._file else None
        return (choice, "from cache_dir") if choice else None

    def keep(self, choice: StoredPlan, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            model = self._model or model_digest(trainer.lightning_module)
            self._keepsake.write({"choice": choice.stored(), "model": model, "run": self._run})

    def keep_unless_known(self, choice: StoredPlan, trainer: Trainer) -> None:
        """For a checkpoint's choice, which says nothing about the run that made it."""
        if self.for_evaluation(trainer.lightning_module) is None:
            self._run = None
            self.keep(choice, trainer)

    def share(self, choice: StoredPlan) -> None:
        if self._file:
            remember(self._file, choice)

    def withdraw(self) -> None:
        """The next run searches again."""
        self._run = None
        if self._file:
            with suppress(OSError):
                self._file.unlink()


def choice_file(configs: Sequence[JitConfig], run: str) -> Path | None:
    folder = next((config.cache_dir for config in configs if config.cache_dir), None)
    return Path(folder).expanduser() / "plans" / f"{run}.json" if folder else None


def model_digest(model: nn.Module) -> str:
    return _digest(selectors.structure(model))


def run_digest(trainer: Trainer, configs: Sequence[JitConfig], permissions: Permissions, batch: object) -> str:
    """Equal for runs that one choice serves."""
    model = trainer.lightning_module
    identity = [
        selectors.structure(model),
        [parameter.requires_grad for parameter in model.parameters()],
        [(tensor.shape, tensor.dtype) for tensor in batch_tensors(batch)],
        [type(optimizer) for optimizer in trainer.optimizers],
        [trainer.precision, trainer.accumulate_grad_batches, trainer.world_size],
        [{name: value for name, value in vars(c).items() if name not in _NOT_ABOUT_SPEED} for c in configs],
        [torch.__version__, *map(_version, ("lit_jit", "lightning", "lightning-thunder"))],
        _hardware(model.device),
        *sorted(permissions.skip),
        *(f"allow {name}" for name in sorted(permissions.allow)),
    ]
    return _digest(identity)


def _digest(identity: object) -> str:
    text = re.sub(r" at 0x\w+", "", repr(identity))  # an object's address differs from run to run
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def recall(path: Path) -> StoredPlan | None:
    with suppress(OSError, ValueError, RecursionError):
        return StoredPlan.read(json.loads(path.read_bytes()))
    return None


def remember(path: Path, choice: StoredPlan) -> None:
    try:
        write_text(path, json.dumps(choice.stored()), has_other_writers=True)
    except OSError as error:
        reason = brief(error.__cause__)
        warnings.warn(
            f"JitTransform: cache_dir cannot be written, so the next run searches again: {reason}", stacklevel=2
        )


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _hardware(device: torch.device) -> list[object]:
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device)]
    names = [platform.processor()]
    with suppress(OSError):
        names = re.findall(r"model name.*", Path("/proc/cpuinfo").read_text(encoding="utf-8"))[:1]
    return [device.type, platform.machine(), names, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
