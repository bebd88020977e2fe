"""The settings that recipes share, as one function from flat keywords to a fiddle config."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lit_jit.train.errors import RunError

_QUICK_EVAL = 32


def finetune_config(
    model: str,
    datamodule: Any,
    *,
    out: str | None = None,
    resume: bool = False,
    epochs: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    # Data
    packing: Literal["shared", "packed", "padded"] = "shared",
    seq_length: int | None = None,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
    find_batch_size: bool = False,
    val_fraction: float = 0.1,
    shuffle: bool = True,
    weight_column: str | None = None,
    encoding: str | None = None,
    special_tokens: bool = False,
    # Optimizer
    optimizer: Literal["adam", "sgd"] = "adam",
    lr: float | None = None,
    schedule: Literal["cosine", "flat"] = "cosine",
    warmup_steps: float = 0.1,
    min_lr: float | None = None,
    weight_decay: float = 0.01,
    gradient_clip_val: float | None = 1.0,
    # Model
    lora: bool = False,
    lora_rank: int = 16,
    lora_alpha: float = 32,
    lora_dropout: float = 0.0,
    lora_target_modules: str = "all-linear",
    frozen_bf16: bool = False,
    activation_checkpointing: bool = False,
    attention: Literal["auto", "tiled", "sdpa", "flex"] = "auto",
    trust_remote_code: bool = False,
    # Compiler
    jit: Literal["torch", "thunder", "onnxruntime", "off"] = "torch",
    tune: bool = False,
    cuda_graphs: bool = False,
    verify: bool = False,
    cache_dir: str | None = None,
    # Hardware
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    devices: int | None = None,
    num_nodes: int | None = None,
    strategy: Literal["ddp", "fsdp"] = "ddp",
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto",
    # Validation, checkpoints and logs
    eval_examples: int | None = None,
    max_new_tokens: int | None = None,
    val_every_n_steps: int | None = None,
    limit_val_batches: int | None = None,
    early_stopping_patience: int | None = None,
    checkpoint_every_n_steps: int | None = None,
    checkpoint_every_n_epochs: int | None = 1,
    checkpoint_every_n_minutes: float | None = 30,
    keep_checkpoints: int = 2,
    export: Literal["last", "best"] = "last",
    logger: Literal["csv", "tensorboard", "wandb"] = "csv",
    log_every_n_steps: int | None = None,
) -> Any:
    """An unbuilt `fdl.Config` of `finetune`. docs/recipes.md describes each setting.

    Args:
        model: A name or a folder.
        datamodule: An `fdl.Config` of `SFTDataModule` or `SquadDataModule` that names the source. What it sets stays.
    """
    # Imported here, so that `--help` can read the signature without waiting for torch.
    import fiddle as fdl
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import EarlyStopping

    import lit_jit
    from lit_jit.data.needs import rows_per_device
    from lit_jit.train import hardware
    from lit_jit.train.validation import ValidateEvery

    if epochs is not None and max_steps is not None:
        raise RunError("epochs and max_steps are both set. Keep one.")
    if min(epochs or 0, max_steps or 0) < 0:
        raise RunError("epochs and max_steps cannot be negative. Use 0 to score without training.")
    counts = {"global_batch_size": global_batch_size, "val_every_n_steps": val_every_n_steps}
    for name, count in (counts | {"log_every_n_steps": log_every_n_steps}).items():
        if count is not None and count < 1:
            raise RunError(f"{name} is {count}. Give a number from 1 up.")
    accelerator = hardware.choose_accelerator(accelerator)  # type: ignore[assignment]
    devices, num_nodes = hardware.launched_as(devices, num_nodes)
    if precision == "auto":  # ONNX Runtime's CPU kernels have no bf16
        precision = "32-true" if jit == "onnxruntime" else hardware.choose_precision(accelerator)  # type: ignore[assignment]
    accumulate = 1
    if global_batch_size:
        if find_batch_size:
            raise RunError(
                "find_batch_size and global_batch_size exclude each other. Search first, then set both sizes."
            )
        preferred = rows_per_device(accelerator == "cpu", packing)
        micro_batch_size, accumulate = split_batch(global_batch_size, micro_batch_size, devices * num_nodes, preferred)

    data: dict[str, Any] = {
        "packing": packing,
        "seq_length": seq_length,
        "micro_batch_size": micro_batch_size,
        "seed": seed,
    }
    data |= {"val_fraction": val_fraction, "shuffle": shuffle, "weight_column": weight_column, "encoding": encoding}
    data["special_tokens"] = special_tokens
    data["eval_examples"] = _QUICK_EVAL if eval_examples is None and max_steps else eval_examples

    adapters = None
    if lora or Path(model, "adapter_config.json").exists():
        targets = lora_target_modules if lora_target_modules == "all-linear" else lora_target_modules.split(",")
        adapters = fdl.Config(lit_jit.LoRA, lora_rank, lora_alpha, targets, lora_dropout, frozen_bf16)
    lr = (1e-3 if adapters else 1e-4) if lr is None else lr
    factory = getattr(
        lit_jit.optim, f"pytorch_{optimizer}_with_{'flat_lr' if schedule == 'flat' else 'cosine_annealing'}"
    )
    optim = factory(lr, weight_decay) if schedule == "flat" else factory(warmup_steps, 0, lr, min_lr, weight_decay)

    compiler = fdl.Config(lit_jit.JitConfig, verify=verify, cache_dir=cache_dir)
    setattr(compiler, "use_torch" if jit == "off" else f"use_{jit}", jit != "off")
    if cuda_graphs:
        compiler.torch_kwargs = {"mode": "reduce-overhead"}
    callbacks: list[Any] = [
        fdl.Config(lit_jit.JitTransform, compiler, tune=tune),
        fdl.Config(
            lit_jit.Checkpoints,
            every_n_steps=checkpoint_every_n_steps,
            every_n_epochs=checkpoint_every_n_epochs,
            every_n_minutes=checkpoint_every_n_minutes,
            keep=keep_checkpoints,
            export=export,
        ),
        fdl.Config(_progress_bar),
    ]
    if val_every_n_steps:
        callbacks.append(fdl.Config(ValidateEvery, val_every_n_steps))
    if early_stopping_patience:
        callbacks.append(
            fdl.Config(EarlyStopping, "val_loss", patience=early_stopping_patience, check_on_train_epoch_end=False)
        )

    trainer = fdl.Config(
        Trainer,
        accelerator=accelerator,
        devices=devices,
        num_nodes=num_nodes,
        strategy=fdl.Config(hardware.make_strategy, strategy, devices * num_nodes),
        precision=precision,
        max_epochs=-1 if max_steps is not None else 1 if epochs is None else epochs,
        max_steps=-1 if max_steps is None else max_steps,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=gradient_clip_val,
        limit_val_batches=limit_val_batches,
        num_sanity_val_steps=0,
        log_every_n_steps=log_every_n_steps or (1 if accelerator == "cpu" else 10),  # a logged step waits for the GPU
        logger=fdl.Config(_logger, logger, out),
        callbacks=callbacks,
        enable_model_summary=False,
    )
    module = fdl.Config(
        lit_jit.CausalLM,
        model,
        peft=adapters,
        max_new_tokens=max_new_tokens,
        generate_in_fit=False,
        activation_checkpointing=activation_checkpointing,
        attention=attention,
        trust_remote_code=trust_remote_code,
    )
    datamodule = fdl.copy_with(
        datamodule, **{k: v for k, v in data.items() if k not in fdl.ordered_arguments(datamodule)}
    )
    return fdl.Config(
        lit_jit.finetune, module, datamodule, trainer, out, resume, optim, find_batch_size=find_batch_size
    )


def split_batch(total: int, micro: int | None, ranks: int, preferred: int) -> tuple[int, int]:
    """Rows per device, and batches to accumulate, for `total` rows an optimizer step."""
    if total % (ranks * (micro or 1)):
        raise RunError(
            f"global_batch_size={total} is not a multiple of {ranks} device(s) x "
            f"micro_batch_size={micro or 1}. Change one."
        )
    micro = micro or max(size for size in range(1, preferred + 1) if total // ranks % size == 0)
    return micro, total // (ranks * micro)


def _progress_bar() -> Any:
    from lightning.pytorch.callbacks import TQDMProgressBar

    return TQDMProgressBar()  # the Rich one shows nothing until the end when the output is a file


def _logger(name: str, out: str | None) -> Any:
    """`finetune` adds metrics.csv to whichever this is."""
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

    if name == "csv":
        return True
    if find_spec(name) is None:
        raise RunError(
            f"logger={name} needs a package that is not installed. Run: pip install {name} (lit_jit[{name}])"
        )
    if name == "wandb":
        return WandbLogger(project="lit_jit", save_dir=out or "runs")
    return TensorBoardLogger(out or "runs", name="tensorboard", version="" if out else None)
