"""What a checkpoint needs beyond Lightning's own, so that a resumed run is the same run."""

import dataclasses
import random
from typing import Any

import fiddle as fdl
import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import ModelParallelStrategy
from typing_extensions import override

from lit_jit.data.order import settle_resumed_loop
from lit_jit.lm.causal_lm import CausalLM
from lit_jit.lm.lora import base_of, has_adapters
from lit_jit.train import loop_state
from lit_jit.train.files import FORMAT_VERSION


def describe(model: Any, trainer: Any, optim: Any) -> dict[str, Any]:
    """The settings that may not change within a run. The datamodule guards its own."""
    settings = {
        "module": type(model).__name__,
        "devices": trainer.num_devices * trainer.num_nodes,
        "gradient accumulation (global_batch_size)": trainer.accumulate_grad_batches,
        "precision": trainer.precision,
        "gradient_clip_val": trainer.gradient_clip_val,
    }
    if isinstance(model, CausalLM):
        settings["model"] = base_of(model.model).name_or_path
        lora = model.model.active_peft_config if has_adapters(model.model) else None
        settings["lora"] = lora and {key: getattr(lora, key, None) for key in ("r", "lora_alpha", "lora_dropout")}
        optim = optim or model._optim
    optim = fdl.build(optim) if isinstance(optim, fdl.Buildable) else optim
    return settings | (vars(optim) if dataclasses.is_dataclass(optim) else {})


def load_sharded(strategy: ModelParallelStrategy, path: Any, weights_only: bool | None = None) -> dict[str, Any]:
    """The strategy's own loader fails on an optimizer that has no state, such as plain SGD."""
    saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)["optimizer_states"]
    optimizers = strategy.optimizers
    if not any(optimizer["state"] for optimizer in saved):
        strategy.optimizers = []
        for optimizer, state in zip(optimizers, saved, strict=False):
            for group, values in zip(optimizer.param_groups, state["param_groups"], strict=True):
                group.update(values, params=group["params"])
    try:
        return type(strategy).load_checkpoint(strategy, path, weights_only)
    finally:
        strategy.optimizers = optimizers


class Resumable(Callback):
    """Stores the settings, and every rank's random state, as values that `weights_only=True` accepts."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._random: dict[str, Any] | None = None
        self._restarts_loader = False

    @override
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        kind, keys, *rest = np.random.get_state()
        own = {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),
            "torch": torch.get_rng_state(),
        }
        if pl_module.device.type == "cuda":
            own["cuda"] = torch.cuda.get_rng_state(pl_module.device)
        states = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(states, own)
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["lit_jit"] = {"settings": self._settings, "random": states}

    @override
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "lit_jit" in checkpoint and trainer.state.fn == "fit":
            self._random = checkpoint["lit_jit"]["random"][trainer.global_rank]

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        settle_resumed_loop(trainer)
        self._restarts_loader = self._random is not None
        if state := self._random:
            stoppers = [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]
            trainer.should_stop |= any(stopper.wait_count >= max(stopper.patience, 1) for stopper in stoppers)
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
            torch.set_rng_state(state["torch"].cpu())
            if "cuda" in state and pl_module.device.type == "cuda":
                torch.cuda.set_rng_state(state["cuda"].cpu(), pl_module.device)
        self._random = None

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._restarts_loader:  # it was started, and drew its seed, before the random state was back
            loop_state.restart_loader(trainer)

    @override
    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._restarts_loader = False
