"""A project in which time passes only where a test has planted a wait."""

from collections import Counter
from importlib import import_module
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, Dataset

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.accounting import timesheet

BATCHES = 20
EPOCHS = 2
STEPS = BATCHES * EPOCHS


class Waits:
    """Seconds for each visit to a place. `spent` is what they have come to."""

    def __init__(self, **seconds):
        self.seconds = {"forward": 1.0} | seconds
        self.spent = Counter()

    def at(self, place):
        self.spent[place] += self.seconds.get(place, 0.0)

    def now(self):
        return float(self.spent.total())

    def as_the_clock(self):
        return patch.object(timesheet, "clock", self.now)


class Rows(Dataset):
    def __init__(self, waits, place, length):
        self.waits = waits
        self.place = place
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.waits.at(self.place)
        if self.place == "loader" and index % 10 == 5:
            self.waits.at("burst")
        return torch.ones(2)


def parts(waits, package):
    """The module, a logger and a callback, from either of Lightning's packages."""
    pl = import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            waits.at("forward")
            loss = self.model(batch).square().mean()
            loss.register_hook(lambda gradient: waits.at("backward"))
            self.log("loss", loss, prog_bar=True)
            return loss

        def validation_step(self, batch):
            waits.at("validation")

        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.trainer.training:
                waits.at("transfer")
            return batch

        def on_save_checkpoint(self, checkpoint):
            waits.at("checkpoint")

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            optimizer.register_step_post_hook(lambda *_: waits.at("update"))
            return optimizer

    class Logger(pl.loggers.logger.DummyLogger):
        def __init__(self):
            super().__init__()
            self.values = {}

        def log_metrics(self, metrics, step=None):
            waits.at("logger")
            self.values |= metrics

    class Plots(pl.Callback):
        def on_train_epoch_end(self, *args):
            waits.at("callback")

    return Module(), Logger(), Plots()


def fit(waits, transform=None, *callbacks, package="lightning.pytorch", **options):
    """Under Lightning's defaults, but for a logger that hears of every step."""
    transform = transform or JitTransform(JitConfig(use_torch=False))
    module, logger, plots = parts(waits, package)
    options = {"max_epochs": EPOCHS, "accelerator": "cpu", "log_every_n_steps": 1} | options
    runner = import_module(package).Trainer(callbacks=[plots, transform, *callbacks], logger=logger, **options)
    loaders = [DataLoader(Rows(waits, "loader", BATCHES)), DataLoader(Rows(waits, "validation loader", 4))]
    with waits.as_the_clock():
        runner.fit(module, *loaders)
    return transform.report, runner
