"""Each option does what its name says, and stands down where it would be wrong."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.checks.comparison import aside, of_graph
from lit_jit.jit.checks.graphs import comparison_for
from lit_jit.jit.tuning.options import fast_dropout
from tests.helpers import assert_same_state
from tests.jit.tuning.script import Images, outcomes, train, tuned
from tests.jit.zoo import CHEAP, VECTORS, Task, own_warnings, stack


class Convolutions(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 4, 3))
        self.register_buffer("calls", torch.tensor(0))
        self.finish = finish

    def forward(self, images):
        self.calls += 1
        return self.finish(self, self.layers(images))


def views_inside(network, features):
    return features.view(len(features), -1)


def views_later(network, features):
    return features.view(len(features), -1) if network.layers[1].num_batches_tracked > 2 else features


def reads_memory(network, features):
    return features.as_strided((8,), (1,))


def keeps_features(network, features):
    network.features = features.detach()
    return features


@pytest.mark.parametrize(
    ("finish", "reason"),
    [(views_inside, "view size"), (reads_memory, "it is wrong: output"), (keeps_features, "hands out activations")],
)
def test_channels_last_is_dropped_where_the_code_depends_on_the_layout(finish, reason):
    options = {"build": lambda: Task(Convolutions(finish)), "batches": 70}
    clock, transform = tuned(use_torch=False, torch_kwargs={})
    module = train(clock, transform, **options)
    assert reason in outcomes(transform)["eager + fused optimizer + channels_last + heap kept"]
    assert_same_state(module, train(**options), 1e-6)


def test_a_branch_that_the_check_did_not_meet_is_undone():
    def build():
        network = Convolutions(views_later)
        network.layers[2].p = 0
        return Task(network)

    with pytest.warns(UserWarning, match="runs without 'channels_last', since it does not suit"):
        module = train(JitTransform(tune="channels_last"), build=build, batches=5)
    assert_same_state(module, train(build=build, batches=5))


def test_channels_last_holds_inside_the_network_only():
    inside = []

    class Views(Task):
        def training_step(self, batch, batch_idx):
            return self.model(batch).view(len(batch), -1).square().mean() + batch.view(-1)[0]

    def finish(network, features):
        inside.append(features.is_contiguous(memory_format=torch.channels_last))
        return features

    with own_warnings() as warnings:
        train(JitTransform(tune="channels_last"), build=lambda: Views(Convolutions(finish)), batches=3)
    assert inside[-3:] == [True] * 3 and not warnings


def optimized_by(make, model=stack):
    return lambda: type("Own", (Task,), {"configure_optimizers": lambda self: make(self.parameters())})(model())


def transposed():
    model = stack()
    model[0].weight = nn.Parameter(model[0].weight.detach().T)
    return model


def sparse():
    class Lookup(nn.Embedding):
        def forward(self, x):
            return super().forward(x.argmax(1))

    return Lookup(8, 4, sparse=True)


@pytest.mark.parametrize(
    ("build", "fuses"),
    [
        (optimized_by(lambda p: torch.optim.Adam(p, weight_decay=0.1, amsgrad=True, maximize=True)), True),
        (optimized_by(lambda p: torch.optim.AdamW([{"params": [x], "lr": 0.01 * x.dim()} for x in p])), True),
        (optimized_by(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True)), True),
        (optimized_by(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5)), True),
        (optimized_by(torch.optim.AdamW, transposed), False),
        (optimized_by(torch.optim.SGD, sparse), False),
        (optimized_by(lambda p: torch.optim.AdamW(p, foreach=True)), False),
        (optimized_by(type("Subclass", (torch.optim.AdamW,), {})), False),
    ],
)
@pytest.mark.filterwarnings("ignore:JitTransform. the plan runs without")
def test_the_fused_optimizer_makes_the_plain_ones_updates(build, fuses):
    with torch.profiler.profile() as profile:
        module = train(JitTransform(tune="fused optimizer"), build=build, shape=VECTORS, batches=4)
    assert (sum(event.name.startswith("aten::_fused_") for event in profile.events()) > 3) == fuses
    assert_same_state(module, train(build=build, shape=VECTORS, batches=4), 1e-6)


def test_a_wrong_fused_kernel_never_updates(monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: None)
    with pytest.warns(UserWarning, match="its update differs"):
        module = train(JitTransform(tune="fused optimizer"), build=lambda: Images("adamw"), batches=3)
    assert_same_state(module, train(build=lambda: Images("adamw"), batches=3), 0)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_fast_dropout_has_dropouts_distribution_and_follows_the_seed(rate):
    values = torch.ones(999, 1001)
    torch.manual_seed(0)
    first, second = fast_dropout.dropout(values, rate), fast_dropout.dropout(values, rate)
    error = 4 * (rate * (1 - rate) / values.numel()) ** 0.5
    assert (first == 0).float().mean() == pytest.approx(rate, abs=error)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=error)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    torch.manual_seed(0)
    assert torch.equal(fast_dropout.dropout(values, rate), first)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.arange(35).view(5, 7) % 3 < torch.arange(5)[:, None]},  # its first row sees nothing
        {"attn_mask": torch.linspace(-2, 2, 7)[None]},
        {"enable_gqa": True},
    ],
)
def test_attention_for_fast_dropout_is_torchs(options, monkeypatch):
    monkeypatch.setattr(fast_dropout, "dropout", lambda weights, rate: weights)
    torch.manual_seed(0)
    shapes = [(2, 4, 5, 8), *[(2, 2 if "enable_gqa" in options else 4, 7, 8)] * 2]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = [attend(*inputs, **options) for attend in (fast_dropout.attention, F.scaled_dot_product_attention)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        x = F.dropout(self.linear(x), 0.1, self.training)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * self.training)


def test_fast_dropout_passes_its_check_and_replaces_both_kinds():
    transform = JitTransform(JitConfig(torch_kwargs=CHEAP, on_error="raise"), tune="whole step + fast dropout")
    with torch.profiler.profile() as profile:
        train(transform, build=lambda: Task(Attends()), shape=(4, 4, 32, 32), batches=2)
    names = {event.name for event in profile.events()}
    assert "lit_jit::random_integers" in names and "aten::bernoulli_" not in names
    assert transform.report.compiled_steps == 2


def test_other_random_numbers_are_no_fault_but_a_wrong_gradient_beside_them_is():
    def source(x, weight):
        return [F.dropout(x @ weight, 0.1).tanh()]

    def other_draws(x, weight, error=1):
        torch.rand(1)
        (output,) = source(x, weight)
        return [error * output - (error - 1) * output.detach()]

    torch.manual_seed(0)
    inputs = [torch.randn(64, 32), nn.Parameter(torch.randn(32, 32) / 8)]
    graph = torch.fx.symbolic_trace(source)
    before = copy.deepcopy(inputs), torch.get_rng_state()
    comparison = comparison_for(graph, inputs)
    with aside(comparison.device):
        assert comparison.mismatch(of_graph(other_draws), None) is None
        assert "gradient" in comparison.mismatch(of_graph(lambda *args: other_draws(*args, error=2.5)), None)
    torch.testing.assert_close((inputs, torch.get_rng_state()), before, atol=0, rtol=0)


def test_channels_last_leaves_a_nested_lightning_module_alone():
    def build():
        return Task(nn.Sequential(Nested(Convolutions(lambda network, features: features))))

    class Nested(Task):
        def forward(self, images):
            return self.model(images)

    with pytest.warns(UserWarning, match="runs without 'channels_last'"):
        module = train(JitTransform(tune="channels_last"), build=build, batches=3)
    assert_same_state(module, train(build=build, batches=3), 0)


def test_cuda_graphs_hand_out_copies_and_stand_down_for_accumulation():
    given = []

    def reuses_its_memory(graph, inputs):
        def run(*args):
            given[:] = graph(*args)
            return given

        return run

    class Keeps(Task):
        def on_before_backward(self, loss):
            self.is_shared = any(loss.data_ptr() == output.data_ptr() for output in given)

    options = {"build": lambda: Keeps(stack()), "shape": VECTORS, "batches": 2}
    config = JitConfig(torch_kwargs={"backend": reuses_its_memory})
    module = train(JitTransform(config, tune="whole step + CUDA graphs"), **options)
    assert given and not module.is_shared
    assert_same_state(module, train(**options))
    with pytest.warns(UserWarning, match="CUDA graphs cannot accumulate"):
        train(JitTransform(config, tune="whole step + CUDA graphs"), accumulate_grad_batches=2, **options)


@pytest.mark.parametrize("plan", ["whole step + channels_last + fused optimizer", "blocks + Thunder"])
def test_real_compilers_pass_the_check(plan):
    transform = JitTransform(JitConfig(on_error="raise"), tune=plan)
    assert_same_state(train(transform, batches=3), train(batches=3))
    assert transform.report.compiled_steps == 3
    assert transform.report.modules[0].backend == ("thunder" if "Thunder" in plan else "inductor")


def test_rounding_in_a_deep_network_is_no_fault():
    """Behind another batch norm a running mean is all rounding, and a few ReLUs flip."""

    def build():
        stages = [
            (nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU() if i % 2 else nn.Identity())
            for i in range(40)
        ]
        return Task(nn.Sequential(*(layer for stage in stages for layer in stage)))

    with own_warnings() as warnings:
        train(JitTransform(tune="channels_last"), build=build, shape=(8, 16, 24, 24), batches=1)
    assert not warnings


class Rounded(nn.Linear):
    seen = None

    def forward(self, x):
        if self.seen != self.weight._version:
            self.seen, self.rounded = self.weight._version, (self.weight.detach() * 64).round() / 64
        return F.linear(x, self.rounded + (self.weight - self.weight.detach()), self.bias)


def transpose_weight(weight, state):
    weight.data = weight.data.T.contiguous().T


def transpose_state(weight, state):
    name = list(state[weight])[-1]
    state[weight][name] = state[weight][name].T.contiguous().T


def reset_state(weight, state):
    state[weight] = {}


@pytest.mark.parametrize("change", [lambda *_: None, transpose_weight, transpose_state, reset_state])
@pytest.mark.parametrize("make", [partial(torch.optim.AdamW, lr=0.02), partial(torch.optim.SGD, lr=0.05, momentum=0.9)])
def test_the_fused_optimizer_follows_changes_and_counts_its_writes(change, make):
    class Changes(Task):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 4:
                change(self.model[0].weight, optimizer.state)

        def configure_optimizers(self):
            return make(self.parameters())

    options = {"build": lambda: Changes(nn.Sequential(Rounded(8, 16), Rounded(16, 8))), "shape": VECTORS, "batches": 8}
    with torch.profiler.profile() as profile:
        module = train(JitTransform(tune="fused optimizer"), **options)
    assert sum(event.name.startswith("aten::_fused_") for event in profile.events()) > 3
    assert_same_state(module, train(**options), 1e-5)


@pytest.mark.parametrize("frozen_from", [0, 3])
def test_group_norm_behind_a_frozen_layer(frozen_from):
    class Freezes(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.model[0].requires_grad_(batch_idx < frozen_from)

    def build():
        return Freezes(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 2, 3)))

    with pytest.warns(UserWarning, match="runs without 'channels_last'.*GroupNorm"):
        module = train(JitTransform(tune="channels_last"), build=build, batches=5)
    assert_same_state(module, train(build=build, batches=5))
