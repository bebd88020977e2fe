"""Settings that another setting leaves with no effect."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_jit.cli.settings import RecipeSettings

_ADAPTERS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_dora", "frozen_bf16")
_VALIDATION = ("val_every_n_steps", "early_stopping_patience", "max_new_tokens")


def idle_settings(groups: "RecipeSettings", has_adapters: bool, on_cpu: bool) -> Iterator[str]:
    """A warning for each reason."""
    compiler = groups.compiler
    validates = groups.validation.eval_examples != 0 and groups.validation.limit_val_batches != 0
    rules = [
        (not has_adapters, groups.model, _ADAPTERS, "without --lora"),
        (groups.optimizer.schedule == "flat", groups.optimizer, ("warmup_steps", "min_lr"), "with schedule=flat"),
        (compiler.jit == "off", compiler, ("verify", "cache_dir"), "with --jit off"),
        (compiler.jit != "torch" or on_cpu, compiler, ("cuda_graphs",), "without --jit torch and a GPU"),
        (groups.data.packing == "padded", groups.model, ("attention",), "with packing=padded"),
        (not validates, groups.validation, _VALIDATION, "with validation switched off"),
    ]
    for applies, group, names, reason in rules:
        defaults = {field.name: field.default for field in dataclasses.fields(group)}  # type: ignore[arg-type]
        changed = [name for name in names if getattr(group, name) != defaults[name]]
        if applies and changed:
            yield f"{', '.join(changed)} {'has' if len(changed) == 1 else 'have'} no effect {reason}."
