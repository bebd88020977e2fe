"""The callback beside the habits of other people's libraries."""

import dataclasses
from types import MappingProxyType

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.measure.sizes import batch_tensors
from tests.helpers import assert_same_state, trainer
from tests.jit.zoo import CHEAP, VECTORS, Block, Task, cheap, fit, stack


@dataclasses.dataclass(slots=True)
class Fields:
    x: torch.Tensor


class Slots:
    __slots__ = ("x", "never_set")

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("kind", [Fields, Slots])
@pytest.mark.parametrize("options", [{"tune": True}, {"config": JitConfig("", torch_kwargs=CHEAP, verify=True)}])
def test_a_batch_with_slots(kind, options):
    class Doubles(Block):
        def forward(self, batch):
            return super().forward(batch.x.mul_(2))  # a check must do this to a copy

    class Wrapped(Task):
        def training_step(self, batch, batch_idx):
            return self.model(batch).square().mean()

    def trained(*callbacks):
        torch.manual_seed(0)
        module = Wrapped(Doubles())
        batches = [kind(torch.randn(VECTORS)) for _ in range(4)]
        assert batch_tensors(batches[0]) == [batches[0].x]
        trainer(callbacks=list(callbacks)).fit(
            module, torch.utils.data.DataLoader(batches, None, collate_fn=lambda x: x)
        )
        return module

    transform = JitTransform(**options)
    assert_same_state(trained(transform), trained())
    assert [module.verify["result"] for module in transform.report.modules] == ["matches eager"] * ("config" in options)


def test_a_step_that_is_switched_off():
    class Off(Task):
        validation_step = None

    transform = cheap("@step")
    assert_same_state(fit(lambda: Off(stack()), transform), fit(stack))
    assert transform.report.compiled_steps == 3


def test_any_mapping_is_a_config():
    options = MappingProxyType({"options": MappingProxyType({"max_autotune": False})})
    expected = JitConfig("@blocks", torch_kwargs={"options": {"max_autotune": False}})
    given = MappingProxyType({"module_selector": "@blocks", "torch_kwargs": options})
    assert JitTransform(given).config == expected
    assert JitTransform((given,)).config == [expected]
    assert type(JitTransform(given).config.torch_kwargs["options"]) is dict
    with pytest.raises(ValueError, match="has 'selector', but JitConfig takes module_selector"):
        JitTransform({"selector": "@blocks"})


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.zeros_like(x)]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Gathering(nn.Linear):
    def forward(self, x):
        return Gather.apply(super().forward(x))


@pytest.mark.filterwarnings("ignore:JitTransform")
@pytest.mark.parametrize(("selector", "tune"), [("@auto", "whole step"), ("@step", False), ("", False)])
def test_no_check_repeats_a_collective(selector, tune):
    transform = JitTransform(JitConfig(selector, torch_kwargs=CHEAP, verify=not tune), tune=tune)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch.profiler.profile() as profile:
            fit(lambda: Gathering(8, 8), transform)
    finally:
        dist.destroy_process_group()
    assert sum(event.name().startswith("gloo:") for event in profile.profiler.kineto_results.events()) == 2 * 3
    assert "collective" in str(transform.report)


def test_nor_one_inside_a_custom_operator():
    @torch.library.custom_op("tests::total", mutates_args=())
    def total(values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values := values.clone())
        return values

    total.register_fake(torch.empty_like)

    class Sums(nn.Linear):
        def forward(self, values):
            return super().forward(total(values))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch.profiler.profile() as profile:
            fit(lambda: Sums(8, 8), transform := JitTransform(JitConfig("", torch_kwargs=CHEAP)))
    finally:
        dist.destroy_process_group()
    assert sum(event.name().startswith("gloo:") for event in profile.profiler.kineto_results.events()) == 3
    assert "may hide a collective" in str(transform.report)
