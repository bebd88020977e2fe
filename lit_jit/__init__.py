"""Compile Lightning training with one line, and prove that it compiled."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lit_jit.moved import MovedModules

if TYPE_CHECKING:
    from lit_jit import optim as optim
    from lit_jit.cli.config import finetune_config as finetune_config
    from lit_jit.cli.main import run_recipe as run_recipe
    from lit_jit.data.errors import DataError as DataError
    from lit_jit.data.hf_datamodule import HFDatasetDataModule as HFDatasetDataModule
    from lit_jit.data.mix import Mix as Mix
    from lit_jit.data.sample import sample_path as sample_path
    from lit_jit.data.sft_datamodule import SFTDataModule as SFTDataModule
    from lit_jit.data.sft_datamodule import SquadDataModule as SquadDataModule
    from lit_jit.errors import LitJitError as LitJitError
    from lit_jit.jit.callback import JitTransform as JitTransform
    from lit_jit.jit.config import JitConfig as JitConfig
    from lit_jit.jit.errors import CompileError as CompileError
    from lit_jit.jit.report import JitReport as JitReport
    from lit_jit.lm.causal_lm import CausalLM as CausalLM
    from lit_jit.lm.errors import ModelError as ModelError
    from lit_jit.lm.lora import LoRA as LoRA
    from lit_jit.lm.objectives import DPO as DPO
    from lit_jit.lm.objectives import CrossEntropy as CrossEntropy
    from lit_jit.lm.objectives import Objective as Objective
    from lit_jit.train.checkpointing.callback import Checkpoints as Checkpoints
    from lit_jit.train.errors import RunError as RunError
    from lit_jit.train.finetune import finetune as finetune

# Loaded on first use, so that the callback does not pay for transformers, nor `--help` for torch.
_HOMES = {
    "CausalLM": "lm.causal_lm",
    "Checkpoints": "train.checkpointing.callback",
    "CompileError": "jit.errors",
    "CrossEntropy": "lm.objectives",
    "DPO": "lm.objectives",
    "DataError": "data.errors",
    "HFDatasetDataModule": "data.hf_datamodule",
    "JitConfig": "jit.config",
    "JitReport": "jit.report",
    "JitTransform": "jit.callback",
    "LitJitError": "errors",
    "LoRA": "lm.lora",
    "Mix": "data.mix",
    "ModelError": "lm.errors",
    "Objective": "lm.objectives",
    "RunError": "train.errors",
    "SFTDataModule": "data.sft_datamodule",
    "SquadDataModule": "data.sft_datamodule",
    "finetune": "train.finetune",
    "finetune_config": "cli.config",
    "run_recipe": "cli.main",
    "sample_path": "data.sample",
}
__all__ = sorted([*_HOMES, "optim"])

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> object:
    if name == "optim":
        return import_module("lit_jit.optim")
    if name in _HOMES:
        return getattr(import_module(f"lit_jit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'lit_jit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
