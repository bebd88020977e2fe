"""One call from a model, data and a Trainer to a run folder."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_jit import optim as optimizers
from lit_jit.data.hf_datamodule import HFDatasetDataModule
from lit_jit.data.order import refuse_changes
from lit_jit.data.sft_datamodule import SFTDataModule
from lit_jit.jit.swap import replaced
from lit_jit.lm.causal_lm import CausalLM
from lit_jit.lm.lora import LoRA
from lit_jit.train import hooks, memory
from lit_jit.train.checkpoint_files import newest_whole, read_checkpoint
from lit_jit.train.errors import RunError
from lit_jit.train.files import read_json
from lit_jit.train.monitor import Monitor
from lit_jit.train.resume import Resumable, describe, load_sharded
from lit_jit.train.run_folder import RunFolder, choose_folder
from lit_jit.train.wiring import wired


def finetune(
    model: LightningModule,
    data: LightningDataModule,
    trainer: Trainer,
    log: str | Path | None = None,
    resume: str | Path | bool | None = None,
    optim: Any = None,
    peft: LoRA | None = None,
    tokenizer: Any = "model",
    *,
    find_batch_size: bool = False,
) -> Path:
    """Score, train, score again and export. Returns the run folder. A Trainer with `max_epochs=0` only scores.

    Args:
        log: The run folder. `None` makes a new one under `runs/`.
        resume: A checkpoint, or `True` for the newest whole one in `log`.
        optim: A config from `lit_jit.optim`, built or not. `None` keeps the module's `configure_optimizers`.
        peft: Adapters for a `CausalLM`.
        tokenizer: `"model"` gives the model's to a datamodule that has none; `"data"` does the reverse; a tokenizer
            goes to both.
        find_batch_size: First set the datamodule's `micro_batch_size` to the largest that fits.
    """
    _check_arguments(model, data, trainer, log, optim, peft)
    folder = choose_folder(log, resume)
    _share_tokenizer(model, data, tokenizer)
    if peft is not None:
        model._adapt(peft)  # type: ignore[operator]
    settings = describe(model, trainer, optim)
    checkpoint, steps = _resume_point(folder, resume, settings)
    run = RunFolder(folder, settings, steps)
    trains = trainer.max_epochs != 0 and trainer.max_steps != 0
    with memory.explained(), ExitStack() as stack:
        if optim is not None:
            configure = partial(optimizers._configure, optim, model)
            stack.enter_context(replaced(model, "configure_optimizers", configure))
        if isinstance(data, SFTDataModule):  # before any rank is launched, so that a fault in the data is told once
            trainer.strategy.connect(model)
            data.trainer = trainer
            data.setup("fit" if trains else "validate")
        else:
            stack.enter_context(hooks.as_one_fit(data))
        stack.enter_context(hooks.as_one_fit(model))
        if isinstance(strategy := trainer.strategy, ModelParallelStrategy):
            stack.enter_context(replaced(strategy, "load_checkpoint", partial(load_sharded, strategy)))
        if find_batch_size and not checkpoint:
            memory.find_batch_size(model, data, trainer)
        checkpoints = stack.enter_context(wired(trainer, folder, [Monitor(), Resumable(settings), run]))
        run.export_after = "after" if trains and checkpoints and checkpoints._export == "best" else "fit"
        _run_stages(model, data, trainer, run, checkpoint, trains)
    return run.folder


def _run_stages(model: Any, data: Any, trainer: Trainer, run: RunFolder, checkpoint: Path | None, trains: bool) -> None:
    validates = _has_validation(model, data, trainer)
    if run.export_after == "after" and not validates:
        raise RunError("export='best' needs validation to choose by. Add validation data, or export 'last'.")
    if not trains and not validates:
        raise RunError("There is nothing to do: no training steps, and no validation data to score.")
    run.last_stage = "after" if trains or checkpoint else "before"
    if validates and not checkpoint:
        run.stage, run.scored_before = "before", True
        rank_zero_info("Scoring before training." if trains else "Scoring.")
        trainer.validate(model, datamodule=data, verbose=False)
    if trains:
        run.stage = "fit"
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        checkpoint = _best(run.folder) if run.export_after == "after" else None
    if validates and run.last_stage == "after":
        run.stage = "after"
        rank_zero_info(f"Scoring {checkpoint or 'after training'}.")
        trainer.validate(model, datamodule=data, ckpt_path=checkpoint, verbose=False, weights_only=True)


def _check_arguments(model: Any, data: Any, trainer: Any, log: Any, optim: Any, peft: Any) -> None:
    expected = {"model": (model, LightningModule), "data": (data, LightningDataModule), "trainer": (trainer, Trainer)}
    for name, (value, kind) in expected.items():
        if not isinstance(value, kind):
            hint = ", such as lit_jit.CausalLM(model)" if name == "model" else ""
            raise RunError(f"{name} is a {type(value).__name__}. Give a lightning.pytorch.{kind.__name__}{hint}.")
    if not isinstance(log, str | os.PathLike | None):
        raise RunError(f"log is a {type(log).__name__}. Give the run folder's path; loggers go to the Trainer.")
    if peft is not None and not isinstance(model, CausalLM):
        raise RunError("peft= needs a lit_jit.CausalLM. For another module, add the adapters in the module itself.")
    if optim is None and not is_overridden("configure_optimizers", model):
        raise RunError(f"{type(model).__name__} has no configure_optimizers. Give optim=, a config from lit_jit.optim.")
    if getattr(trainer.strategy, "_save_distributed_checkpoint", False) and trainer.checkpoint_callbacks:
        raise RunError(
            "Sharded checkpoints are neither atomic nor safe to load. Set save_distributed_checkpoint=False."
        )


def _share_tokenizer(model: Any, data: Any, tokenizer: Any) -> None:
    if tokenizer is None:
        return
    if not isinstance(tokenizer, str) or tokenizer not in ("model", "data"):
        model.tokenizer = data.tokenizer = tokenizer
        return
    giver, taker = (model, data) if tokenizer == "model" else (data, model)
    # SFTDataModule asks CausalLM itself, and must not keep the answer for the next model.
    asks = isinstance(taker, SFTDataModule) and isinstance(giver, CausalLM)
    if not asks and getattr(taker, "tokenizer", None) is None and getattr(giver, "tokenizer", None) is not None:
        taker.tokenizer = giver.tokenizer


def _resume_point(folder: Path, resume: Any, settings: dict[str, Any]) -> tuple[Path | None, int | None]:
    """The checkpoint, and the logger's count of steps in it."""
    if not resume:
        return None, None
    found = newest_whole(folder / "checkpoints") if resume is True else (Path(resume), read_checkpoint(Path(resume)))
    if found is None:
        if (folder / "model").exists():
            raise RunError(f"{folder} holds a model, but no whole checkpoint to resume from. Use a new folder.")
        rank_zero_info(f"There is no checkpoint to resume in {folder}, so the run starts afresh.")
        return None, None
    path, checkpoint = found
    refuse_changes(checkpoint.get("lit_jit", {}).get("settings", {}), settings)
    rank_zero_info(f"Resuming from {path}, after step {checkpoint['global_step']}.")
    return path, int(checkpoint.get("callbacks", {}).get(Monitor.__name__, {}).get("steps", checkpoint["global_step"]))


def _has_validation(model: Any, data: Any, trainer: Any) -> bool:
    if trainer.limit_val_batches == 0 or not is_overridden("validation_step", model):
        return False
    if isinstance(data, SFTDataModule):
        return "val" in data._schedules
    if isinstance(data, HFDatasetDataModule):
        return bool(data.val)
    return is_overridden("val_dataloader", data) or is_overridden("val_dataloader", model)


def _best(folder: Path) -> Path | None:
    name = read_json(folder / "summary.json").get("best_checkpoint")
    return folder / "checkpoints" / name if name else None
