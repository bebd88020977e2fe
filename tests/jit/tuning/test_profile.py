"""The profile of a step, and evaluation that is too short to compile for."""

import itertools

import lightning as L
import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.engine import evaluation
from lit_jit.jit.measure.profile import Profiler
from tests.helpers import assert_same_state, full
from tests.jit.tuning.script import train, tuned
from tests.jit.zoo import VECTORS, ZOO, Task, fit, loader, own_warnings, stack


class Profiles(L.Callback):
    """Each operator takes one second."""

    def on_train_batch_start(self, runner, module, *args):
        self.profiler = Profiler(module.device)
        self.profiler._now = itertools.count().__next__
        self.watching = self.profiler.around_the_step(runner)
        self.watching.__enter__()

    def on_train_batch_end(self, *args):
        self.watching.__exit__(None, None, None)


def test_each_operator_counts_for_its_kind_and_the_rest_for_the_host():
    def build():
        return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Dropout(0.5), nn.Flatten(), nn.Linear(8, 2))

    fit(build, profiles := Profiles(), shapes=[(2, 3, 4, 4)] * 2)
    shares = profiles.profiler.shares(1000)
    assert (shares.convolution, shares.matmul, shares.masks, shares.other_products) == (0.002, 0.003, 0.001, 0)
    assert shares.optimizer >= 0.004  # an update for each weight
    assert 0.9 < shares.host < 1 - shares.pointwise
    assert profiles.profiler.shares(1).host == 0


@pytest.mark.parametrize("name", [name if name in ("gan", "resnet") else full(name) for name in ZOO])
def test_a_profiled_step_trains_as_any_other(name):
    build, shape = ZOO[name]
    runs = [fit(lambda: build(0.2), *callbacks, shapes=[shape] * 2) for callbacks in ([Profiles()], [])]
    assert_same_state(*runs, 1e-6)


def test_the_users_own_profiler_goes_on_working(tmp_path):
    profiler = PyTorchProfiler(tmp_path, schedule=torch.profiler.schedule(wait=0, warmup=5, active=8, repeat=1))
    with own_warnings() as warnings:
        train(JitTransform(JitConfig(use_torch=False), tune=True), batches=16, profiler=profiler)
    assert not warnings
    assert "aten::conv" in profiler.summary()


@pytest.mark.parametrize(("seconds", "graphs"), [(0.01, 1), (100, 2)])
def test_validation_is_compiled_only_where_that_repays(seconds, graphs, monkeypatch):
    monkeypatch.setattr(evaluation, "clock", itertools.count(step=seconds).__next__)
    clock, transform = tuned({"blocks": 0.5}, module_selector="@blocks")
    options = {"build": lambda: Task(stack()), "shape": VECTORS, "batches": 80, "val_check_interval": 5}
    module = train(clock, transform, validate=True, **options)
    assert (transform.report.plan, transform.report.graphs) == ("blocks", graphs)
    assert evaluation.TOO_SHORT in transform.report.notes
    assert_same_state(module, train(**options))
    with own_warnings() as warnings:
        module.trainer.validate(module, loader([(3, 8)] * 2), verbose=False)
    assert (transform.report.graphs > graphs) == (seconds > 1)
    assert not warnings
