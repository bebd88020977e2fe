"""A Python float that differs between equal blocks, or from step to step, gives eager's results."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lit_jit import JitConfig, JitTransform
from tests.helpers import assert_same_state, full
from tests.jit.zoo import CHEAP, VECTORS, Task, fit, own_warnings

# These need no compile for each value.
ARITHMETIC = {
    "clamp": lambda x, s: x.clamp(-s, s),
    "clamp with a constant": lambda x, s: torch.clamp(x, min=-1, max=s),
    "clamp_min": lambda x, s: x.clamp_min(-s),
    "alpha": lambda x, s: torch.add(x, x.sin(), alpha=1 - s),
    "alpha in place": lambda x, s: x.cos().mul(s).sub_(x, alpha=s),
    "addcmul": lambda x, s: x.addcmul(x, x.cos(), value=s),
    "lerp": lambda x, s: x.lerp(x.sin(), s),
}
OTHERS = {
    "leaky_relu": lambda x, s: F.leaky_relu(x, s),
    "softplus": lambda x, s: F.softplus(x, beta=s),
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s),
    "elu": lambda x, s: F.elu(x, s),
    "rms_norm": lambda x, s: F.rms_norm(x, x.shape[-1:], eps=s + 1e-3),
    "layer_norm": lambda x, s: F.layer_norm(x, x.shape[-1:], eps=s),
    "huber": lambda x, s: F.huber_loss(x, x.detach().sin(), reduction="none", delta=s),
    "attention": lambda x, s: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=s)[0, 0],
    "power": lambda x, s: (x.abs() + 1) ** s,
    "masked_fill": lambda x, s: x.masked_fill(x > 0.3, s),
    "threshold": lambda x, s: torch.where(x > s, x, s),
    "full_like": lambda x, s: x * torch.full_like(x, s),
}
OPERATORS = ARITHMETIC | OTHERS


class Scaled(nn.Module):
    def __init__(self, operators, value):
        super().__init__()
        self.linear, self.operators, self.value = nn.Linear(8, 8), operators, value

    def forward(self, x):
        inner = self.linear(x * 2) * self.value
        return x + sum(operator(inner, self.value) for operator in self.operators) / len(self.operators)


class Scheduled(Task):
    """`values` has a row for each step, with a value for each block."""

    def __init__(self, names, values):
        operators = [OPERATORS[name] for name in names]
        super().__init__(nn.Sequential(nn.Linear(8, 8), *(Scaled(operators, value) for value in values[0])))
        self.values = values

    def on_train_batch_start(self, batch, batch_idx):
        for block, value in zip(self.model[1:], self.values[batch_idx], strict=True):
            block.value = value


def trains_as_eager(names, values, **config):
    transform = JitTransform(JitConfig("@blocks", **config))
    options = {"shapes": [VECTORS] * len(values)}
    module = fit(lambda: Scheduled(names, values), transform, **options)
    assert_same_state(module, fit(lambda: Scheduled(names, values), **options), 1e-5)
    return transform.report


def test_equal_blocks_with_their_own_floats_under_inductor():
    report = trains_as_eager(["rms_norm"], [[2.0, 1.0, 0.25]] * 2, on_error="raise")
    assert report.compiled_steps == 2
    assert report.modules[0].eager_calls == 0


@pytest.mark.parametrize("config", [{"torch_kwargs": CHEAP}, full({})], ids=["aot_eager", "inductor"])
def test_a_schedule_in_the_commonest_operators_compiles_twice(config):
    values = [[0.9**step, 0.5 * 0.8**step] for step in range(8)]
    report = trains_as_eager(ARITHMETIC, values, on_error="raise", **config)
    assert (report.graphs, report.compiled_steps) == (2, 8)


def test_any_other_schedule_soon_stops_compiling():
    with own_warnings() as warnings:
        report = trains_as_eager(["huber"], [[0.9**step] * 2 for step in range(12)], torch_kwargs=CHEAP)
    assert report.graphs == 4
    assert "Hand it over as a tensor" in warnings[0]


def test_a_float_that_changes_seldom_stays_compiled():
    report = trains_as_eager(["huber"], [[0.9 ** (step // 11)] * 2 for step in range(45)], torch_kwargs=CHEAP)
    assert (report.graphs, report.compiled_steps, report.fallbacks) == (5, 45, 0)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
def test_floats_that_vary_across_layers_and_steps_under_inductor(seed):
    names = random.Random(0).sample(list(OPERATORS), len(OPERATORS))[seed::5]  # the seeds cover every operator
    rng = random.Random(seed)
    choices = [rng.uniform(0.1, 1.5) for _ in range(4)]
    values = [choices[:3], *([rng.choice(choices) for _ in range(3)] for _ in range(3))]
    report = trains_as_eager(names, values, on_error="raise")
    assert report.modules[0].eager_calls == 0
