"""Which kernel computes attention over packed rows, and which of SDPA's backends may serve it."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

import torch
from lightning.pytorch import Trainer
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_jit.lightning_internals import callbacks_of
from lit_jit.lm.errors import ModelError
from lit_jit.protocols import Compiler

KERNELS = ("auto", "tiled", "sdpa", "flex")
PLAIN = "plain"  # SDPA's own formula, for a device whose fused kernels failed their check
_LONGEST_DENSE_ROW = 2048


def check_kernel_name(name: str) -> None:
    if name not in KERNELS:
        raise ModelError(f"attention is {name!r}. Use one of {', '.join(KERNELS)}.")


def default_kernel(device: torch.device) -> str:
    return "tiled" if device.type == "cpu" else "sdpa"


def trains_flex(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


def choose_kernel(name: str, device: torch.device, row_length: int, trainer: Trainer | None) -> str:
    """`name` is the user's setting."""
    on_cpu = device.type == "cpu"
    if name == "auto":
        if not _runs_custom_ops(trainer):
            return "sdpa"
        return "flex" if row_length > _LONGEST_DENSE_ROW and trains_flex(device) else default_kernel(device)
    lacks_backward = name == "flex" and not trains_flex(device) and torch.is_grad_enabled()
    if lacks_backward or (name == "tiled" and not on_cpu):
        raise ModelError(f"attention={name!r} cannot train on {device.type}. Use 'auto'.")
    return name


def alternatives_to(name: str, device: torch.device, row_length: int) -> tuple[str, ...]:
    """A kernel that the user named has none."""
    if name != "auto":
        return ()
    if trains_flex(device):
        return ("sdpa",) if row_length > _LONGEST_DENSE_ROW else ("flex",)
    return ("sdpa",) if device.type == "cpu" else ()


def sdpa_backends(kernel: str, fixed_length: int | None) -> AbstractContextManager:
    """`fixed_length` is that of packed rows, and None where lengths vary.

    cuDNN builds a plan for each new shape, and its masked backward gives NaN at 64 past a multiple of 128
    (pytorch#196678). A graph that is compiled for varying lengths would keep the backend of its first.
    """
    if kernel == PLAIN:
        return sdpa_kernel(SDPBackend.MATH)
    if (fixed_length is not None and fixed_length % 128 != 64) or not torch.backends.cuda.cudnn_sdp_enabled():
        return nullcontext()
    enabled = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: True,
    }
    return sdpa_kernel([backend for backend, is_enabled in enabled.items() if is_enabled])


def _runs_custom_ops(trainer: Trainer | None) -> bool:
    callbacks = callbacks_of(trainer) if trainer else []
    return all(callback.runs_custom_ops() for callback in callbacks if isinstance(callback, Compiler))
