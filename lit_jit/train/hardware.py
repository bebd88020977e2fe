"""What a recipe chooses from the machine."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch._functorch.config
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lit_jit.jit.tuning.heap import keep_freed_memory
from lit_jit.train.errors import RunError

# A rank with a cold cache compiles while the others wait for it in their first collective.
_PATIENCE = timedelta(hours=2)


def choose_accelerator(name: str) -> str:
    return ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name


def choose_precision(accelerator: str) -> str:
    """bf16 where it is native; emulated, it is several times slower than fp32."""
    if accelerator in ("cuda", "gpu"):
        return "bf16-mixed" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else "16-mixed"
    native = torch.cpu._is_avx512_bf16_supported() if hasattr(torch.cpu, "_is_avx512_bf16_supported") else False
    if hasattr(torch.cpu, "get_capabilities"):
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bf16-mixed" if accelerator == "cpu" and native else "32-true"


def launched_as(devices: int | None, nodes: int | None) -> tuple[int, int]:
    """Devices a node, and nodes. Left unset, they are what torchrun or SLURM started, else one."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        found = int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    elif "SLURM_NTASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        found = int(env["SLURM_NTASKS"]) // int(env.get("SLURM_NNODES", 1)), int(env.get("SLURM_NNODES", 1))
    else:
        found = 1, 1
    devices, nodes = found[0] if devices is None else devices, found[1] if nodes is None else nodes
    if min(devices, nodes) < 1:
        raise RunError(f"devices is {devices} and num_nodes is {nodes}. Give numbers from 1 up.")
    return devices, nodes


def make_strategy(name: str, ranks: int) -> Any:
    if name == "fsdp":
        return ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=False, timeout=_PATIENCE)
    if ranks == 1:
        return "auto"
    # Buffers are constants of a language model, and broadcasting them would add a collective to every forward.
    return DDPStrategy(timeout=_PATIENCE, gradient_as_bucket_view=True, broadcast_buffers=False)


def tune_process() -> None:
    """Process-wide settings, for a process that is ours: a recipe's, never a library caller's."""
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")  # TF32
        return
    _recompute_pointwise()
    keep_freed_memory()


def _recompute_pointwise() -> None:
    """Any budget under 1 lets a compiled backward redo norms and activations, and one this high leaves matmuls and
    attention saved. On a CPU that keeps less at the same speed. torch has no public name for it."""
    torch._functorch.config.activation_memory_budget = 0.99
