"""A module that only notes the batches that it is given, and data sets that tell who built each example."""

import os
from importlib import import_module

import torch
from torch.utils.data import DataLoader, Dataset

from lit_jit import JitTransform
from tests.helpers import QUIET

WORKERS = "eager + loader workers"
BATCHED = "eager + batched fetch"


class Numbers(Dataset):
    def __init__(self, length=48):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"value": self.value(index), "process": os.getpid()}

    def value(self, index):
        return index


def shuffled(dataset=None, **options):
    return DataLoader(dataset or Numbers(), 4, shuffle=True, **options)


class Noting:
    """For either of Lightning's packages."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = {"training": [], "validation": []}

    def training_step(self, batch):
        self.seen["training"].append(batch)
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["validation"].append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def column(self, name, stage="training"):
        """A list for each batch of each loader."""
        batches = [each for batch in self.seen[stage] for each in (batch if isinstance(batch, list) else [batch])]
        return [batch[name].tolist() for batch in batches if batch is not None]

    def workers(self, stage="training"):
        return {batch[0] for batch in self.column("process", stage)} - {os.getpid()}


def fit(plan, *loaders, callbacks=(), hooks=None, ckpt_path=None, package="lightning.pytorch", **options):
    """Returns the module, which holds the `report`. `plan` is a name, a JitTransform, or None for no callback."""
    pl = import_module(package)
    torch.manual_seed(0)
    module = type("Module", (Noting, pl.LightningModule), hooks or {})()
    transform = JitTransform(tune=plan) if isinstance(plan, str) else plan
    defaults = {"accelerator": "cpu", "max_epochs": 3, "logger": False, "enable_checkpointing": False}
    defaults |= {"num_sanity_val_steps": 2, "limit_val_batches": None if len(loaders) != 1 else 0}
    runner = pl.Trainer(callbacks=[*callbacks, *filter(None, [transform])], **QUIET | defaults | options)
    runner.fit(module, *loaders, ckpt_path=ckpt_path)
    module.report = transform and transform.report
    module.random_state = torch.get_rng_state()
    return module
