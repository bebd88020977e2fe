"""The comparison with eager that runs by default, for as long as the run lasts."""

import random

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_jit import CompileError, JitConfig, JitTransform
from lit_jit.jit.checks.comparison import Comparison, of_graph
from lit_jit.jit.checks.sketch import sketch_of
from tests.helpers import assert_same_state, full, trainer
from tests.jit.zoo import VECTORS, ZOO, Block, Task, cheap, fit, fit_zoo, loader, own_warnings, stack


def off_in_output(outputs):
    return [1.2 * out for out in outputs]


def off_in_gradient(outputs):
    return [1.2 * out - 0.2 * out.detach() for out in outputs]


def wrong_when(condition, spoil=off_in_gradient):
    def backend(graph, inputs):
        return lambda *args: spoil(graph(*args)) if condition(args) else graph(*args)

    return {"torch_kwargs": {"backend": backend}}


class Steps(L.Callback):
    now = 0

    def on_train_batch_start(self, runner, *args):
        self.now = runner.global_step


def remarks(transform):
    return " ".join(remark for module in transform.report.modules for remark in module.remarks())


@pytest.mark.parametrize(("selector", "tune"), [("@blocks", False), full("@step", False), full("@auto", "blocks")])
def test_a_backend_that_turns_wrong_at_step_200(selector, tune):
    steps = Steps()
    transform = JitTransform(JitConfig(selector, **wrong_when(lambda args: steps.now >= 200)), tune=tune)
    with own_warnings() as warnings:
        fit(stack, steps, transform, shapes=[VECTORS] * 522)
    assert len(warnings) == (3 if selector == "@step" else 1)  # the modules' own graphs follow, and are wrong too
    assert "differs from eager by 0.2 of its size" in warnings[0]
    assert "at step 516" in warnings[0]
    assert transform.report.compiled_steps <= 519


@pytest.mark.parametrize("spoil", [off_in_output, off_in_gradient])
@pytest.mark.parametrize("recomputes", [False, True])
def test_one_wrong_block_of_five_spoils_no_step(spoil, recomputes):
    class Five(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)
            return x

    def build():
        model = Five(*stack(5))
        model[4].up.bias.data.fill_(3.0)
        return model

    config = wrong_when(lambda args: any(value.shape == (16,) and value.min() > 2 for value in args), spoil)
    with own_warnings() as warnings:
        assert_same_state(fit(build, cheap(**config)), fit(build), 1e-6)
    assert len(warnings) == 1
    assert "(in model.4, at step 0)" in warnings[0]
    with pytest.raises(CompileError, match="in model.4"):
        fit(build, cheap(**config, on_error="raise"))


def test_check_false_compares_nothing():
    calls = []
    with own_warnings() as warnings:
        fit(stack, cheap(**wrong_when(lambda args: not calls.append(None)), check=False))
    assert not warnings
    assert len(calls) == 2 * 3


def test_gradients_of_large_weights_are_checked_once_the_last_steps_are_gone():
    steps = Steps()
    held = []

    def build():
        return nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 200))

    def is_wrong(args):
        held.append((steps.now, any(value.grad is not None for value in args if value.is_leaf)))
        return steps.now >= 8

    with own_warnings() as warnings:
        module = fit(build, steps, cheap("", **wrong_when(is_wrong)), shapes=[VECTORS] * 11)
    assert [has_gradients for step, has_gradients in held if step == 8][-1] is False
    assert len(warnings) == 1
    assert "gradient of 0.weight" in warnings[0]
    assert_same_state(module, fit(build, shapes=[VECTORS] * 11), 1e-6)


SCALE = [1.0]


@torch.compiler.assume_constant_result
def scale():
    return SCALE[0]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_value_that_went_stale_in_the_traced_graph(recomputes):
    class Scaled(Block):
        def forward(self, hidden):
            self.seen = hidden.detach()
            return super().forward(hidden) * scale()

    class Schedule(Task):
        def on_train_batch_start(self, batch, index):
            SCALE[0] = 1.0 if index < 8 else 0.5

        def training_step(self, batch, index):
            return (
                checkpoint(super().training_step, batch, index, use_reentrant=False)
                if recomputes
                else super().training_step(batch, index)
            )

    def train(*callbacks):
        return fit(lambda: Schedule(stack(block=Scaled)), *callbacks, shapes=[VECTORS] * 11)

    with own_warnings() as warnings:
        assert_same_state(train(cheap()), train(), 1e-6)
    assert len(warnings) == 1
    assert "has changed since it was traced (in model.1, at step 8)" in warnings[0]


LOG = []
TOTAL = torch.zeros(())


class Counts(Block):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.norm = nn.BatchNorm1d(8)
        self.table = nn.Embedding(3000, 8, max_norm=0.5)
        self.register_buffer("mean", torch.zeros(8))
        self.kept = {}

    def forward(self, hidden):
        self.kept["last"] = hidden.detach()
        self.mean.lerp_(hidden.detach().mean(0), 0.1)
        self.table.weight.data.mul_(0.99)
        return super().forward(self.norm(hidden)) + self.table.weight[:4]


class Appends(Block):
    def forward(self, hidden):
        LOG.append(1)
        return super().forward(hidden)


class Adds(Block):
    def forward(self, hidden):
        TOTAL.add_(1)
        return super().forward(hidden)


class Breaks(Block):
    def forward(self, hidden):
        hidden = super().forward(hidden)
        torch.compiler.disable(LOG.append)(1)
        return hidden.sin()


class Draws(Block):
    def forward(self, hidden):
        return super().forward(hidden) * random.random()


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda module, args, output: 2 * output)


class Bound(Block):
    def __init__(self):
        super().__init__()
        self.note = self._note
        self.seen = {}

    def _note(self):
        self.seen["called"] = True

    def forward(self, hidden):
        self.note()
        return super().forward(hidden)


class Averages(Block):
    """It changes a large weight inside blocks that a graph must leave again."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.ones(3000, 8), requires_grad=False)

    def forward(self, hidden):
        hidden = super().forward(hidden)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.codes.lerp_(hidden.mean(0), 0.1)
        return hidden * self.codes[0]


class Closes(Block):
    def __del__(self):
        if vars(self).get("_compiled_call_impl", "none of its own") is None:
            LOG.append("a copy")


class LooksUp(Block):
    def __init__(self):
        super().__init__()
        self.up.weight.factor = 0.5
        self.factors = {self.down: 3.0}

    def forward(self, hidden):
        return super().forward(hidden) * getattr(self.up.weight, "factor", 1.0) * self.factors.get(self.down, 1.0) / 2


@pytest.mark.parametrize(
    ("block", "remark"),
    [
        (Averages, None),
        (Closes, "has a __del__"),
        (LooksUp, None),
        (Counts, None),
        (Appends, "side effects outside the module"),
        (Adds, "changes a tensor that is not its own"),
        (Breaks, "a graph break may hide a side effect"),
        (Draws, "not against forward"),
        (Hooked, "holds hooks"),
        (Bound, "changes an object that cannot be copied"),
    ],
)
def test_a_check_leaves_no_trace(block, remark):
    def train(transform):
        LOG.clear()
        TOTAL.zero_()
        random.seed(0)
        hooked = []

        def build():
            model = stack(block=block)
            model[1].register_forward_hook(lambda *_: hooked.append(1))
            model[1].down.weight.register_hook(lambda _: hooked.append(2))
            return model

        module = fit(build, transform, shapes=[VECTORS] * 10)
        return module, (hooked, len(LOG), float(TOTAL), random.random(), float(torch.rand(())))

    transform = cheap(on_error="raise")
    module, effects = train(transform)
    expected, expected_effects = train(cheap(check=False))
    assert_same_state(module, expected, 0)
    assert effects == expected_effects
    assert remark in remarks(transform) if remark else "checked" not in remarks(transform)


def test_weights_that_are_frozen_for_one_call():
    class Critic(Task):
        def training_step(self, batch, index):
            self.model[2].requires_grad_(False)
            loss = super().training_step(batch, index)
            self.model[2].requires_grad_(True)
            return loss

    def build():
        return Critic(nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 200), nn.Linear(200, 8)))

    fit(build, transform := cheap("", on_error="raise"), shapes=[VECTORS] * 10)
    assert transform.report.compiled_steps == 10


def test_an_input_that_is_changed_in_place():
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)))

    assert_same_state(fit(build, transform := cheap("1", on_error="raise")), fit(build))
    assert transform.report.compiled_steps == 3


def test_a_graph_that_raises_leaves_no_mode_behind():
    def source(values):
        torch.set_grad_enabled(False)
        torch.autocast("cpu").__enter__()
        raise torch.OutOfMemoryError

    comparison = Comparison(nn.Module(), (torch.ones(2),), {}, of_graph(source))
    with pytest.raises(torch.OutOfMemoryError):
        comparison.mismatch(comparison.eager, None)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


def test_an_error_in_a_check_costs_the_checks(monkeypatch):
    monkeypatch.setattr("lit_jit.jit.checks.checker.comparison_for", lambda *args: {}["ours"])
    with own_warnings() as warnings:
        assert_same_state(fit(stack, transform := cheap()), fit(stack))
    assert len(warnings) == 1
    assert "goes on without comparing compiled code with eager, which raised KeyError" in warnings[0]
    assert transform.report.compiled_steps == 3


@pytest.mark.filterwarnings("ignore:JitTransform.*(no graph|runs eagerly where|coverage|ran in compiled)")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", [name if name in ("resnet", "vae") else full(name) for name in ZOO if name != "lstm"])
def test_no_false_alarm_on_the_zoo(name, precision):
    transform = cheap("@auto", torch_kwargs={"backend": "aot_eager_decomp_partition"})
    fit_zoo(name, transform, dropout=0.2, precision=precision)
    assert transform.report.compiled_steps == 3
    assert "it is wrong" not in remarks(transform)
    assert "not checked" not in remarks(transform)


@pytest.mark.filterwarnings("ignore:JitTransform.*(no graph|runs eagerly where|coverage|ran in compiled)")
@pytest.mark.parametrize("name", [name if name == "resnet" else full(name) for name in ZOO if name != "wgan-gp"])
def test_checks_in_inference_mode(name):
    build, shape = ZOO[name]
    scores = []
    for callbacks in ([], [transform := cheap("@auto")]):
        torch.manual_seed(0)
        scores += trainer(callbacks=callbacks).validate(build(0.0), loader([shape] * 2), verbose=False)
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
    assert "it is wrong" not in remarks(transform)
    assert "not checked" not in remarks(transform)


@pytest.mark.parametrize("seed", range(10))
def test_a_sketch_keeps_distances(seed):
    torch.manual_seed(seed)
    tensor = torch.randn(random.Random(seed).randrange(100, 3000), 256)
    changed = tensor.clone()
    changed[[(slice(None), 5), 7, (slice(None, None, 2),)][seed % 3]] += 1
    assert sketch_of(changed).apart(sketch_of(tensor), 1.0) == pytest.approx(float((changed - tensor).norm()), rel=0.6)
    changed[3, 3] = torch.nan
    assert sketch_of(changed.bfloat16().t()).not_finite == 1


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 8)

    def forward(self, points):
        x = self.embed(points)
        x = x + self.mix(x)
        return x + self.head(x.amax(1, keepdim=True).expand(-1, 10, -1))


@pytest.mark.full
def test_amax_in_half_precision_is_right_and_compiled():
    options = {"shapes": [(2, 10, 8)] * 4, "precision": "bf16-mixed"}
    transform = JitTransform(JitConfig(on_error="raise"))
    assert_same_state(fit(Pooled, transform, **options), fit(Pooled, **options), 1e-2)
    assert transform.report.compiled_steps == 4
