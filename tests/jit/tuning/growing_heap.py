"""Changes the real heap, and so has a process of its own."""

import json

import torch
from torch import nn

from lit_jit import JitTransform
from lit_jit.heap import keeps_freed_memory
from tests.jit.zoo import VECTORS, Task, fit, own_warnings


class Leaves(Task):
    """Each step frees a block that is too small for the next, and something stays behind it."""

    def __init__(self, growth):
        super().__init__(nn.Linear(8, 8))
        self.growth = growth
        self.size = 2**27 if growth else 2**20  # even equal blocks are not always reused
        self.kept = []

    def training_step(self, batch, index):
        torch.empty(self.size + self.growth * index, dtype=torch.uint8).fill_(1)
        return super().training_step(batch, index)

    def on_train_batch_start(self, batch, index):
        block = torch.empty(self.size + self.growth * index, dtype=torch.uint8)
        self.kept.append(torch.empty(2**28 if self.growth else 0, dtype=torch.uint8))  # never touched
        del block

    def on_train_epoch_end(self):
        self.was_kept = keeps_freed_memory()


def run(growth):
    transform = JitTransform(tune="heap kept")
    with own_warnings() as warnings:
        module = fit(lambda: Leaves(growth), transform, shapes=[VECTORS] * 16)
    return {"plan": transform.report.plan, "kept": [module.was_kept, keeps_freed_memory()], "warnings": len(warnings)}


if __name__ == "__main__":
    print(json.dumps({"steady": run(0), "growing": run(2**24)}))
