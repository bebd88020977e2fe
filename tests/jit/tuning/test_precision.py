"""Fewer bits are used only with permission, and only inside a network."""

import copy
import logging

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributions import Independent, Normal
from torch.utils.checkpoint import checkpoint

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.measure.profile import Shares
from lit_jit.tolerances import distance
from tests.helpers import assert_same_state, full
from tests.jit.tuning.script import train, tuned
from tests.jit.zoo import CHEAP, VECTORS, Task, fit_zoo, loader, own_warnings, stack

NO_COMPILER = {"use_torch": False, "torch_kwargs": {}}


@pytest.fixture
def search(monkeypatch):
    monkeypatch.setattr("lit_jit.jit.tuning.options.precision.has_bf16", lambda device: True)

    def run(*callbacks, allow=(), config=NO_COMPILER, batches=70, **options):
        clock, transform = tuned(
            {"bf16": 0.5}, clock={"shares": Shares(convolution=0.5, host=0.5)}, allow=allow, **config
        )
        train(clock, transform, *callbacks, build=lambda: Task(stack()), shape=VECTORS, batches=batches, **options)
        return transform.report, clock.plans

    return run


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


class Network(nn.Module):
    def __init__(self, finish=lambda network, x: x):
        super().__init__()
        self.layers = stack()
        self.register_buffer("calls", torch.tensor(0))
        self.finish = finish

    def forward(self, x):
        self.calls += 1
        return self.finish(self, self.layers[0](x))


class Watches(Task):
    def training_step(self, batch, batch_idx):
        assert not torch.is_autocast_enabled("cpu")
        output = self.model(batch)
        output = output if isinstance(output, torch.Tensor) else output.mean
        assert output.dtype == torch.float32
        return (output - 1).square().mean()

    validation_step = training_step


def test_bf16_holds_inside_the_network_only():
    inside = []
    options = {"shape": VECTORS, "batches": 6, "validate": True}
    options["build"] = lambda: Watches(Network(lambda network, x: inside.append(x.dtype) or x))
    with own_warnings() as warnings:
        module = train(JitTransform(tune="bf16 + fused optimizer"), **options)
    assert not warnings
    assert inside.count(torch.bfloat16) >= 7
    assert inside[-1] == torch.bfloat16  # in validation
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert 1e-6 < distance(weights(module), weights(train(**options))) < 1e-2


def scatters(network, x):
    return torch.zeros(x.shape).index_add(0, torch.arange(len(x)), x)


def keeps(network, x):
    network.features = x.detach()
    return x


def remembers(network, x):
    if not hasattr(network, "features"):
        network.features = x.detach()
    return x


def rebinds_a_buffer(network, x):
    network.mean = x.detach().mean(0)
    return x


def loses_digits(network, x):
    return (x + 1000) - 1000


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (scatters, "it failed: .*index_add"),
        (lambda network, x: torch.from_numpy(x.detach().numpy()) + x, "it failed: .*BFloat16"),
        (keeps, "hands out activations in bf16"),
        (lambda network, x: Normal(x, 1.0), "hands out activations in bf16"),
        (lambda network, x: Independent(Normal(x, 1.0), 1), "hands out activations in bf16"),
        (loses_digits, "it is wrong: output"),
    ],
)
def test_code_that_cannot_take_bf16_loses_no_step(finish, reason):
    options = {"build": lambda: Watches(Network(finish)), "shape": VECTORS, "batches": 3}
    with pytest.warns(UserWarning, match=f"runs without 'bf16'.*{reason}"):
        module = train(JitTransform(tune="bf16"), **options)
    assert_same_state(module, train(**options), 0)


@pytest.mark.parametrize("later", [scatters, keeps, remembers, rebinds_a_buffer, lambda network, x: Normal(x, 1.0)])
def test_a_later_branch_that_cannot_take_bf16_is_undone(later):
    def finish(network, x):
        network.queue += 1
        network.count += 1
        return later(network, x) if network.calls > 2 else x

    def build():
        network = Network(finish)
        network.register_buffer("queue", torch.zeros(20_000))
        network.register_buffer("mean", None)
        network.count = 0
        return Watches(network)

    with pytest.warns(UserWarning, match="runs without 'bf16', since it does not suit"):
        module = train(JitTransform(tune="bf16"), build=build, shape=VECTORS, batches=5)
    assert module.model.calls == module.model.count == module.model.queue[0] == 5
    assert getattr(module.model, "features", torch.ones(1)).dtype == torch.float32
    assert module.model.mean is None or module.model.mean.dtype == torch.float32


class Fills(nn.Linear):
    def forward(self, x, features):
        features.append(super().forward(x))
        return x


class Doubles(nn.Linear):
    def forward(self, x, features):
        return super().forward(x.mul_(2))


class ReturnsBoth(nn.Linear):
    def forward(self, x, features):
        hidden = super().forward(x)
        return super().forward(hidden), hidden


class Inspects(Task):
    def training_step(self, batch, batch_idx):
        features = []
        outputs = self.model(batch.clone(), features)
        if isinstance(outputs, tuple):
            outputs[1].register_hook(torch.neg)
        return sum(tensor.square().mean() for tensor in (outputs[0], *features))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Fills, "hands out activations"), (Doubles, "input in place"), (ReturnsBoth, "gradient of one output by another")],
)
def test_bf16_is_dropped_where_the_step_would_notice(kind, reason):
    options = {"build": lambda: Inspects(kind(8, 8)), "shape": VECTORS, "batches": 3}
    with pytest.warns(UserWarning, match=f"runs without 'bf16'.*{reason}"):
        module = train(JitTransform(tune="bf16"), **options)
    assert_same_state(module, train(**options), 0)


@pytest.mark.filterwarnings("ignore:JitTransform. the plan runs without")
@pytest.mark.parametrize("finish", [lambda network, x: x, keeps])
def test_a_checkpoint_repeats_a_call_as_it_ran(finish):
    class Recomputes(Task):
        def training_step(self, batch, batch_idx):
            hidden = checkpoint(self.model[0], batch, use_reentrant=False)
            with torch.autocast("cpu", enabled=False):
                hidden = hidden + self.model[0](batch)
            return self.model[1](hidden).square().mean()

    options = {"build": lambda: Recomputes(nn.ModuleList([nn.Linear(8, 8), Network(finish)])), "batches": 3}
    runs = [train(*extra, shape=VECTORS, **options) for extra in ([JitTransform(tune="bf16")], [])]
    assert 0 < distance(*map(weights, runs)) < 1e-2


def test_a_hook_that_the_step_adds_sees_one_call_in_fp32():
    class Hooks(Task):
        def training_step(self, batch, batch_idx):
            seen = []
            with self.model[0].register_forward_hook(lambda module, inputs, output: seen.append(output)):
                self.model(batch)
            assert [tensor.dtype for tensor in seen] == [torch.float32]
            return seen[0].square().mean()

    options = {"build": lambda: Hooks(stack()), "shape": VECTORS, "batches": 3}
    assert_same_state(train(JitTransform(tune="bf16"), **options), train(**options), 0)


def test_trouble_in_evaluation_costs_training_nothing_and_a_dropped_option_stays_dropped():
    inside = []

    def finish(network, x):
        inside.append(x.dtype)
        return x if network.training == is_fit_for_training else scatters(network, x)

    options = {"build": lambda: Watches(Network(finish)), "shape": VECTORS, "batches": 2}
    is_fit_for_training = True
    with own_warnings() as warnings:
        train(JitTransform(tune="bf16"), validate=True, max_epochs=2, **options)
    assert not warnings
    assert inside[-3:] == [torch.bfloat16, torch.bfloat16, torch.float32]
    is_fit_for_training = False
    with pytest.warns(UserWarning, match="runs without 'bf16'.*in Network"):
        module = train(JitTransform(tune="bf16"), **options)
    module.trainer.validate(module, loader([VECTORS]), verbose=False)
    assert inside[-1] == torch.float32


def test_a_step_that_bypasses_forward_is_told_so():
    class Bypasses(Task):
        def training_step(self, batch, batch_idx):
            return self.model.forward(batch).sum()

    with pytest.warns(UserWarning, match="runs without 'bf16', since the step calls no network through its forward"):
        train(JitTransform(tune="bf16"), build=lambda: Bypasses(stack()), shape=VECTORS, batches=2)


def test_the_steps_own_autocast_block_decides():
    class Insists(Task):
        def training_step(self, batch, batch_idx):
            with torch.autocast("cpu", enabled=False):
                return super().training_step(batch, batch_idx)

    options = {"build": lambda: Insists(stack()), "shape": VECTORS, "batches": 3}
    assert_same_state(train(JitTransform(tune="bf16"), **options), train(**options), 0)


def test_a_copy_that_a_step_makes_runs_its_own_weights():
    class Copies(Task):
        def training_step(self, batch, batch_idx):
            vars(self).setdefault("teacher", copy.deepcopy(self.model))
            return self.model(batch)[0].sum()

    options = {"build": lambda: Copies(nn.LSTM(8, 8)), "shape": VECTORS, "batches": 3}
    outputs = [train(*extra, **options).teacher(torch.ones(VECTORS)) for extra in ([JitTransform(tune="bf16")], [])]
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:JitTransform.*(no graph|runs eagerly where)")
@pytest.mark.parametrize("plan", ["bf16 + fast dropout", "blocks + bf16"])
@pytest.mark.parametrize(
    "name", [name if name == "resnet" else full(name) for name in ("resnet", "vit", "bert", "llama", "t5")]
)
def test_bf16_passes_its_check_on_the_zoo(name, plan):
    plan += " + channels_last" * (name == "resnet")
    transform = JitTransform(JitConfig(torch_kwargs=CHEAP, on_error="raise"), tune=plan)
    with own_warnings() as warnings:
        module = fit_zoo(name, transform)
    assert not warnings
    assert 1e-7 < distance(weights(module), weights(fit_zoo(name))) < 2e-2


def test_the_search_needs_permission_and_says_what_it_would_gain(search, caplog):
    caplog.set_level(logging.INFO)
    report, plans = search()
    assert report.not_tried["bf16"] == "allow= does not name it"
    assert report.not_tried["tf32"] == "the run is not on a CUDA device"
    assert "bf16" not in " ".join(plans)
    assert caplog.text.count("JitTransform: allow=['bf16'] would probably make the step 1.2 times as fast") == 1
    report, _ = search(allow=["bf16"])
    assert (report.plan, report.speedup) == ("eager + bf16", pytest.approx(2))
    assert "would probably" not in str(report)


def test_bf16_is_left_out_where_the_trainer_or_the_hardware_decides(search, monkeypatch):
    report, _ = search(allow="bf16", precision="bf16-mixed", batches=10)
    assert report.not_tried["bf16"] == "the Trainer does not run in fp32"
    monkeypatch.setattr("lit_jit.jit.tuning.options.precision.has_bf16", lambda device: False)
    report, _ = search(batches=10)
    assert report.not_tried["bf16"] == "the hardware has no bf16 of its own"
    assert "would probably" not in str(report)


def test_a_remembered_plan_obeys_allow(search, tmp_path):
    config = NO_COMPILER | {"cache_dir": tmp_path}
    saver = ModelCheckpoint(tmp_path, "first")
    search(saver, allow="bf16", config=config, enable_checkpointing=True)
    for resumed in ({}, {"max_epochs": 2, "ckpt_path": saver.best_model_path}):
        assert set(search(allow="bf16", config=config, **resumed)[1]) == {"eager + bf16"}
        assert "bf16" not in " ".join(search(config=config, **resumed)[1])


def test_the_whole_step_is_not_compiled_around_bf16(search):
    report, _ = search(allow="bf16", config={})
    assert report.not_tried["whole step"] == "it cannot be combined with 'bf16'"
    with pytest.raises(ValueError, match="joins 'bf16' with 'whole step'"):
        JitTransform(tune="whole step + bf16")


def test_wrong_permissions_are_named():
    with pytest.raises(ValueError, match="allow has 'fp8'.*tf32, bf16"):
        JitTransform(tune=True, allow=["fp8"])
    with pytest.warns(UserWarning, match="no effect without tune"):
        JitTransform(allow="bf16")


def test_tf32_lasts_through_the_backward_pass_and_no_longer():
    seen = []

    class Looks(Task):
        def on_train_batch_start(self, *args):
            seen.append(torch.get_float32_matmul_precision())

        def on_train_epoch_end(self):
            seen.append(torch.get_float32_matmul_precision())

        def on_after_backward(self):
            seen.append(torch.get_float32_matmul_precision())

    before = torch.backends.mkldnn.matmul.fp32_precision
    train(JitTransform(tune="tf32"), build=lambda: Looks(stack()), shape=VECTORS, batches=2)
    assert seen == ["highest", "high", "highest", "high", "highest"]
    assert torch.backends.mkldnn.matmul.fp32_precision == before
