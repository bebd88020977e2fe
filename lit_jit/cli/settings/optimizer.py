"""The optimizer and its schedule."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import fiddle as fdl

import lit_jit
from lit_jit.cli.settings.base import setting


@dataclass(frozen=True)
class OptimizerSettings:
    """Optimizer"""

    optimizer: Literal["adam", "adam8bit", "sgd"] = setting("adam", "fused AdamW, AdamW with 8-bit state, or SGD")
    lr: float | None = setting(None, "the peak learning rate; none is 1e-4, or 1e-3 with adapters")
    schedule: Literal["cosine", "flat"] = setting("cosine", "of the learning rate")
    warmup_steps: float = setting(0.1, "below 1, a share of the run")
    min_lr: float | None = setting(None, "where the cosine ends; none is a tenth of lr")
    weight_decay: float = setting(0.01, "AdamW applies none to norms and biases")
    gradient_clip_val: float | None = setting(1.0, "the largest gradient norm")

    def optim(self, has_adapters: bool) -> fdl.Config:
        if self.optimizer == "adam8bit":
            return fdl.copy_with(dataclasses.replace(self, optimizer="adam").optim(has_adapters), optimizer="adam8bit")
        optim = lit_jit.optim
        default_lr = 1e-3 if has_adapters else 1e-4
        lr = default_lr if self.lr is None else self.lr
        if self.schedule == "flat":
            flat = {"adam": optim.pytorch_adam_with_flat_lr, "sgd": optim.pytorch_sgd_with_flat_lr}
            return flat[self.optimizer](lr, self.weight_decay)
        cosine = {"adam": optim.pytorch_adam_with_cosine_annealing, "sgd": optim.pytorch_sgd_with_cosine_annealing}
        return cosine[self.optimizer](self.warmup_steps, 0, lr, self.min_lr, self.weight_decay)
