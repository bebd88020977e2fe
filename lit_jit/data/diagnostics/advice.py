"""Warnings about data and settings that are valid, but will probably not train or score as the user expects."""

import math
from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc
from lightning.pytorch import Trainer

from lit_jit.data.diagnostics.notices import Notices
from lit_jit.data.layouts.base import Layout
from lit_jit.data.packing.rows import Members
from lit_jit.data.prepare.hold_out import HeldOut
from lit_jit.data.prepare.prepared import PreparedSplit
from lit_jit.data.prepare.store import TokenTable

_FEWEST_STEPS = 10
_FAR = 1.5  # a ratio


def on_chat_template(layouts: list[Layout], has_idle_template: bool, notices: Notices) -> None:
    flat = [layout for layout in layouts if layout.is_flat]
    if layouts[0].as_chat and not any(layout.is_flat or layout.name == "chat" for layout in layouts):
        notices.add(f"chat_template has no effect on the {layouts[0].name} layout, which has no turns.")
    if not flat or not has_idle_template:
        return
    text = (
        f"The tokenizer has a chat template, but prompts are trained as {flat[0].prompt_template!r}, without it. "
        "To train them as chats, set chat_template=True; chat_template=False silences this."
    )
    if flat[0].has_own_format:
        notices.add(text)
    else:
        notices.remark(text)


def on_share_held_out(held_out: HeldOut, fraction: float, notices: Notices) -> None:
    wanted = fraction * held_out.total
    if abs(held_out.count - wanted) > 1 and not 1 / _FAR <= held_out.count / wanted <= _FAR:
        notices.add(
            f"{held_out.count:,} of {held_out.total:,} examples ({held_out.count / held_out.total:.1%}) were held out "
            f"for val_fraction={fraction}, because those with the same passage or prompt stay together. "
            "Give validation data of your own."
        )


def on_overlap(tables: Mapping[str, TokenTable]) -> list[str]:
    if "train" not in tables or not tables.get("val"):
        return []
    training = tables["train"].ids
    validation = tables["val"].ids
    in_both = training.filter(pc.is_in(training, value_set=validation.combine_chunks())).unique()
    count = pc.sum(pc.is_in(validation, value_set=in_both)).as_py()
    if not count:
        return []
    return [
        f"{count:,} of {len(validation):,} validation examples also occur in the training data, so the validation "
        "scores will look better than they are. Remove them from one side."
    ]


def on_steps(
    split: PreparedSplit, batches: int, batch_size: int, is_chosen: bool, trainer: Trainer | None
) -> list[str]:
    """`batches` are one rank's in an epoch, and `is_chosen` says that the user set their size."""
    accumulation = trainer.accumulate_grad_batches if trainer else 1
    rows_per_step = batch_size * accumulation * (trainer.world_size if trainer else 1)
    rows = split.schedule.rows.members
    found = []
    if (is_chosen and batch_size > 1) or accumulation > 1:
        found += _on_few_steps(len(rows), rows_per_step, math.ceil(batches / accumulation))
    if trainer and trainer.gradient_clip_val:
        found += _on_clipped_weights(split.table, rows, rows_per_step, trainer.gradient_clip_val)
    return found


def _on_few_steps(rows: int, rows_per_step: int, steps: int) -> list[str]:
    if steps >= _FEWEST_STEPS:
        return []
    return [
        f"An epoch has only {steps} step(s), because a step takes {rows_per_step:,} of the {rows:,} rows, and a packed "
        "row holds many examples. Lower micro_batch_size or global_batch_size, or train for more epochs."
    ]


def _on_clipped_weights(table: TokenTable, rows: list[Members], rows_per_step: int, clip: float) -> list[str]:
    """A step's gradient grows with its examples' weights, and clipping scales it back."""
    targets = table.column("targets")
    weights = table.column("target_weight")
    if np.allclose(weights, targets * table.stats.target_weight / table.stats.targets):
        return []
    step_of = np.zeros(len(table), np.int64)
    for place, row in enumerate(np.random.default_rng(0).permutation(len(rows))):
        step_of[rows[row]] = place // rows_per_step
    means = np.bincount(step_of, weights) / np.bincount(step_of, targets).clip(min=1)
    means = means[means > 0]
    low = np.quantile(means, 0.05, method="lower")
    high = np.quantile(means, 0.95, method="higher")
    if high <= _FAR * low:
        return []
    return [
        f"The mean weight of a step ranges from {low:.3g} to {high:.3g}, and gradient_clip_val={clip} scales the "
        "heavy steps back whenever it clips them, which undoes the weights. Raise global_batch_size so that each "
        "step mixes weights, or set gradient_clip_val=none."
    ]
