import gc
import weakref
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from lit_jit import JitTransform
from lit_jit.jit.tuning.options import trimming
from tests.helpers import needs, trainer
from tests.jit.zoo import VECTORS, Task, loader, stack

RICH = needs("lightning", "2.5.3", "its own bar fails beside a new rich")


class Logging(Task):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, prog_bar=True, on_epoch=True, batch_size=1)
        return loss


def fit(folder, *callbacks):
    torch.manual_seed(0)
    logger = CSVLogger(folder)
    runner = trainer(callbacks=list(callbacks), enable_progress_bar=True, logger=logger, log_every_n_steps=3)
    runner.fit(Logging(stack()), loader([VECTORS] * 40), loader([VECTORS] * 9))
    return Path(logger.log_dir, "metrics.csv").read_text()


@pytest.mark.parametrize("kind", [TQDMProgressBar, pytest.param(RichProgressBar, marks=RICH)])
def test_fewer_redraws_change_no_logged_value_and_the_bar_still_ends_full(kind, tmp_path, monkeypatch, capsys):
    if kind is RichProgressBar:
        pytest.importorskip("rich")

    class Counted(kind):
        draws = 0

        def get_metrics(self, *args):
            self.draws += 1
            return super().get_metrics(*args)

    plain, trimmed = Counted(), Counted()
    expected = fit(tmp_path, plain)
    capsys.readouterr()
    monkeypatch.setattr(trimming, "clock", lambda: 0.02 * trimmed.trainer.global_step)
    transform = JitTransform(tune="eager + fewer redraws", log=False)
    assert fit(tmp_path, trimmed, transform) == expected
    assert "40/40" in capsys.readouterr().out
    assert 4 <= trimmed.draws <= plain.draws - 30
    assert transform.report.plan == "eager + fewer redraws"
    assert "on_train_batch_end" not in vars(trimmed)


def test_a_bar_with_hooks_of_its_own_hears_of_every_batch(tmp_path):
    batches = []

    class Own(TQDMProgressBar):
        def on_train_batch_end(self, *args):
            batches.append(args[-1])

    transform = JitTransform(tune="eager + fewer redraws")
    fit(tmp_path, Own(), transform)
    assert batches == list(range(40))
    assert "hooks of its own" in transform.report.not_tried["fewer redraws"]


class Cycle:
    def __init__(self):
        self.itself = self


def as_python_starts_one():
    """Keeps new objects until Python makes a full collection."""
    before = gc.get_stats()[2]["collections"]
    kept = []
    while gc.get_stats()[2]["collections"] == before:
        kept += [[] for _ in range(100)]


def test_survivors_are_frozen_only_between_automatic_collections(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(trimming, "clock", lambda: next(ticks))
    seen = {}

    class Collects(L.Callback):
        def on_train_batch_end(self, runner, module, outputs, batch, index):
            if index == 1:
                old = Cycle()
                as_python_starts_one()
                as_python_starts_one()
                seen["frozen"] = gc.get_freeze_count()
                old = weakref.ref(old)
                new = weakref.ref(Cycle())
                as_python_starts_one()
                seen["after an automatic one"] = (old() is None, new() is None)
                for _ in range(gc.get_threshold()[2] + 1):  # the counts are nearly those of an automatic one
                    gc.collect(1)
                seen["young"] = [[] for _ in range(gc.get_threshold()[0] * 3 // 4)]
                gc.collect()
                seen["after the user's"] = old() is None

    before = (gc.get_freeze_count(), list(gc.callbacks))
    transform = JitTransform(tune="eager + fewer collections")
    trainer(callbacks=[transform, Collects()]).fit(Task(stack()), loader([VECTORS] * 3))
    assert seen["frozen"] > 10_000
    assert seen["after an automatic one"] == (False, True)
    assert seen["after the user's"]
    assert transform.report.plan == "eager + fewer collections"
    assert (gc.get_freeze_count(), gc.callbacks) == before


def test_a_program_that_freezes_its_own_objects_is_left_alone():
    transform = JitTransform(tune="eager + fewer collections")
    gc.freeze()
    try:
        trainer(callbacks=[transform]).fit(Task(stack()), loader([VECTORS] * 3))
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert "gc.freeze()" in transform.report.not_tried["fewer collections"]
