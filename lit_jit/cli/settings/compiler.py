"""The callback."""

from dataclasses import dataclass
from typing import Literal

import fiddle as fdl

import lit_jit
from lit_jit.cli.settings.base import setting


@dataclass(frozen=True)
class CompilerSettings:
    """Compiler"""

    jit: Literal["torch", "thunder", "onnxruntime", "off"] = setting("torch", "torch, thunder, onnxruntime or off")
    tune: bool = setting(False, "time several plans on this run, and keep the fastest")
    cuda_graphs: bool = setting(False, "torch.compile's reduce-overhead mode")
    verify: bool = setting(False, "check each compiled module against eager")
    cache_dir: str | None = setting(None, "a folder that keeps compiled code between runs")

    def callback(self) -> fdl.Config:
        backend = {"use_torch": False} if self.jit == "off" else {f"use_{self.jit}": True}
        config = fdl.Config(lit_jit.JitConfig, verify=self.verify, cache_dir=self.cache_dir, **backend)
        if self.cuda_graphs:
            config.torch_kwargs = {"mode": "reduce-overhead"}
        return fdl.Config(lit_jit.JitTransform, config, tune=self.tune)
