"""The options that need no compiler, alone and beside it."""

import inspect
import json

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.measure.profile import Shares
from lit_jit.jit.tuning.options import cudnn
from lit_jit.kernels import matmul
from tests.helpers import assert_same_state, full
from tests.jit.tuning.script import outcomes, train, tuned
from tests.jit.tuning.test_options import Attends, optimized_by
from tests.jit.zoo import CHEAP, VECTORS, Task, own_warnings, stack

NO_COMPILER = {"use_torch": False, "torch_kwargs": {}}
SMALL = {"build": lambda: Task(stack()), "shape": VECTORS}


@pytest.fixture
def products(monkeypatch):
    """oneDNN wins at every size. Each of its calls notes whether it had an `out=`."""
    calls = []
    real = matmul._by_onednn
    monkeypatch.setattr(matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(matmul, "_is_faster", lambda other, usual: True)
    monkeypatch.setattr(matmul, "_by_onednn", lambda *args: calls.append(args[3] is not None) or real(*args))
    return calls


class Counts(L.Callback):
    """The calls in each kind of batch, and between them."""

    def __init__(self, calls):
        self.calls = calls
        self.found = {}

    def note(self, name):
        self.found[name] = self.found.get(name, 0) + len(self.calls)
        self.calls.clear()

    def on_train_batch_end(self, *args):
        self.note("training")
        torch.ones(8, 8) @ torch.ones(8, 8)
        self.note("between")

    def on_validation_batch_end(self, *args):
        self.note("validation")


def test_fast_matmul_serves_training_and_validation_and_nothing_else(products):
    before = torch._C._dispatch_dump("aten::mm")
    counts = Counts(products)
    with own_warnings() as warnings:
        module = train(JitTransform(tune="fast matmul"), counts, batches=5, validate=True, **SMALL)
    assert not warnings
    assert counts.found["training"] >= 5 * 3 * counts.found["validation"] - 5 > 0
    assert counts.found["between"] == 0
    assert torch._C._dispatch_dump("aten::mm") == before
    assert_same_state(module, train(batches=5, **SMALL), 1e-6)


@pytest.mark.parametrize("selector", ["whole step", full("blocks")])
def test_fast_matmul_serves_inductors_code(selector, products):
    transform = JitTransform(JitConfig(on_error="raise"), tune=f"{selector} + fast matmul")
    assert_same_state(train(transform, batches=3, **SMALL), train(batches=3, **SMALL), 1e-6)
    assert transform.report.compiled_steps == 3
    assert any(products)  # only inductor gives `out=`


@pytest.mark.parametrize("tune", [True, "fast matmul"])
def test_a_resume_repeats_the_choices_and_times_nothing(tune, products, monkeypatch, tmp_path):
    def transform():
        return tuned({"fast matmul": 0.5}, tune, {"shares": Shares(matmul=1.0)}, **NO_COMPILER)

    saver = ModelCheckpoint(tmp_path, "last")
    train(*transform(), saver, batches=70, enable_checkpointing=True, **SMALL)
    whole = train(*transform(), batches=70, max_epochs=2, **SMALL)
    stored = torch.load(saver.best_model_path, weights_only=True)["lit_jit_plan"]
    assert stored["plan"] == "eager + fast matmul"
    assert set(json.loads(json.dumps(stored))["choices"]["fast matmul"].values()) == {True}
    monkeypatch.setattr(matmul, "_is_faster", pytest.fail)
    products.clear()
    resumed = train(*transform(), batches=70, max_epochs=2, ckpt_path=saver.best_model_path, **SMALL)
    assert products
    assert_same_state(resumed, whole, 0)


def test_fast_matmul_has_no_race_where_torch_wins_every_size(products, monkeypatch):
    monkeypatch.setattr(matmul, "_is_faster", lambda other, usual: False)
    clock, transform = tuned({}, clock={"shares": Shares(matmul=1.0)}, **NO_COMPILER)
    train(clock, transform, batches=70, **SMALL)
    assert outcomes(transform)["eager + fast matmul"] == "dropped: torch's own library is as fast for these sizes"
    assert clock.plans.count("eager + fast matmul") == 1


def test_fast_dropout_draws_the_same_masks_with_and_without_a_compiler():
    options = {"build": lambda: Task(nn.Sequential(Attends(), Attends())), "shape": (4, 4, 32, 32), "batches": 3}
    eager = train(JitTransform(tune="fast dropout"), **options)
    transform = JitTransform(JitConfig(torch_kwargs=CHEAP, on_error="raise"), tune="blocks + fast dropout")
    assert_same_state(train(transform, **options), eager, 1e-6)
    assert transform.report.compiled_steps == 3
    assert not transform.report.modules[0].notes
    with pytest.raises(AssertionError):
        assert_same_state(train(**options), eager, 1e-6)


HAVE_FOREACH = [
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind) and "foreach" in inspect.signature(kind).parameters
    if kind not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
]


@pytest.mark.parametrize("kind", HAVE_FOREACH)
def test_other_stock_optimizers_and_clipping_take_their_foreach_form(kind):
    options = {"build": optimized_by(kind), "shape": VECTORS, "batches": 4, "gradient_clip_val": 0.1}
    runs = []
    for callbacks in ([JitTransform(tune="foreach optimizer")], []):
        with torch.profiler.profile() as profile, own_warnings() as warnings:
            module = train(*callbacks, **options)
        runs.append((module, [event.name for event in profile.events() if "_foreach_" in event.name]))
        assert not warnings
    assert "aten::_foreach_norm" in runs[1][1]
    assert len(runs[0][1]) > len(runs[1][1]) + 4
    assert (
        module.trainer.optimizers[0].state_dict()["param_groups"]
        == (runs[0][0].trainer.optimizers[0].state_dict()["param_groups"])
    )
    assert_same_state(runs[0][0], runs[1][0], 1e-6)


class SeesCudnn(Task):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 3))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(torch.backends.cudnn.benchmark)
        return super().training_step(batch, batch_idx)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[..., : 3 + len(self.seen) % self.widths]


@pytest.mark.parametrize("widths", [1, 10])
def test_cudnn_times_the_first_shapes_from_the_first_step_on(widths, monkeypatch):
    monkeypatch.setitem(vars(cudnn.CUDNN), "needs", cudnn.CUDNN.needs[1:])  # there is no GPU
    monkeypatch.setattr(SeesCudnn, "widths", widths, raising=False)
    clock, transform = tuned({}, **NO_COMPILER)
    module = train(clock, transform, build=SeesCudnn, shape=(2, 3, 4, 12), batches=70)
    assert transform.report.plan == "eager + cuDNN autotuning"
    assert module.seen[:20] == [step % widths < 6 for step in range(20)]
    assert any(module.seen[-10:])
    assert not torch.backends.cudnn.benchmark
