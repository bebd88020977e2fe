"""Trains on two ranks; each saves its weights and its report."""

import sys

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.helpers import trainer
from tests.jit.zoo import VECTORS, Task, cheap, loader, stack


class Sharded(Task):
    def configure_model(self):
        if self.device_mesh:
            for part in (*self.model[1:], self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, sync_dist=True)
        return loss

    def train_dataloader(self):
        return list(loader([VECTORS] * 4))[self.global_rank :: 2].__iter__()


def wide():
    """Its head is large enough for "@auto" to take it in."""
    return nn.Sequential(*stack(), nn.Linear(8, 64))


class Save(L.Callback):
    def on_train_end(self, runner, module):
        state = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in module.state_dict().items()}
        torch.save(runner.callbacks[0].report.to_dict() | {"state": state}, f"{sys.argv[2]}/{runner.global_rank}.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    strategy = ModelParallelStrategy(2, 1) if sys.argv[1] == "fsdp2" else sys.argv[1]
    transform = cheap(sys.argv[3], verify=True, on_error="raise")
    trainer(devices=2, strategy=strategy, callbacks=[transform, Save()]).fit(Sharded(wide()))
