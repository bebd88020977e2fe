"""Which kernel computes attention over packed rows."""

import torch
from lightning.pytorch import Trainer

from lit_jit.lightning_internals import callbacks_of
from lit_jit.lm.errors import ModelError
from lit_jit.protocols import Compiler

KERNELS = ("auto", "tiled", "sdpa", "flex")
_ALTERNATIVES = {"cpu": ("sdpa",), "cuda": ("flex",)}


def check_kernel_name(name: str) -> None:
    if name not in KERNELS:
        raise ModelError(f"attention is {name!r}. Use one of {', '.join(KERNELS)}.")


def default_kernel(device: torch.device) -> str:
    return "tiled" if device.type == "cpu" else "sdpa"


def choose_kernel(name: str, device: torch.device, trainer: Trainer | None) -> str:
    """`name` is the user's setting."""
    on_cpu = device.type == "cpu"
    if name == "auto":
        return "tiled" if on_cpu and _runs_custom_ops(trainer) else "sdpa"
    lacks_backward = name == "flex" and on_cpu and torch.is_grad_enabled()
    if lacks_backward or (name == "tiled" and not on_cpu):
        raise ModelError(f"attention={name!r} cannot train on {device.type}. Use 'auto'.")
    return name


def alternatives_to(name: str, device: torch.device) -> tuple[str, ...]:
    """A kernel that the user named has none."""
    return _ALTERNATIVES.get(device.type, ()) if name == "auto" else ()


def _runs_custom_ops(trainer: Trainer | None) -> bool:
    callbacks = callbacks_of(trainer) if trainer else []
    return all(callback.runs_custom_ops() for callback in callbacks if isinstance(callback, Compiler))
