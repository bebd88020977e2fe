"""A tuned plan that runs out of memory in one of its graphs gives way to eager code, in that very call."""

import gc
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import graph_returns_tuple, make_graph_return_tuple
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import checkpoint

from lit_jit import JitConfig, JitTransform
from tests.helpers import assert_same_state, full
from tests.jit.tuning.script import outcomes, train, tuned
from tests.jit.zoo import VECTORS, Block, Task, cheap, own_warnings, stack


def running_out(direction, call):
    """A real backend whose code for that direction does all its work in one call, and then finds no memory."""
    calls = []

    def compiler(graph, inputs, is_meant):
        def run(*arguments):
            results = graph(*arguments)
            calls.extend([None] * is_meant)
            if is_meant and len(calls) == call:
                torch.empty(2**60, dtype=torch.uint8)
            return results

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=lambda graph, inputs: compiler(graph, inputs, direction == "forward"),
        bw_compiler=lambda graph, inputs: compiler(graph, inputs, direction == "backward"),
        keep_inference_input_mutations=True,
    )


class Checkpointed(nn.Sequential):
    def forward(self, hidden):
        for layer in self:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        return hidden


class Twice(Checkpointed):
    def forward(self, hidden):
        return super().forward(super().forward(hidden))


class Counting(Block):
    """It reads a buffer that it changes in place."""

    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, hidden):
        self.scale.mul_(0.9)
        return super().forward(hidden) * self.scale.clone()


MODELS = {
    "plain": lambda: Task(stack(3, dropout=0.2)),
    "checkpointed": lambda: Task(Checkpointed(*stack(3, dropout=0.2))),
    "twice": lambda: Task(Twice(*stack(3))),
    "with a buffer": lambda: Task(stack(3, Counting, dropout=0.2)),
}


def fit(model, *callbacks, batches=6):
    return train(*callbacks, build=MODELS[model], shape=VECTORS, batches=batches)


@pytest.mark.parametrize(
    ("model", "plan", "direction", "call"),
    [
        ("plain", "blocks", "forward", 8),
        ("plain", "blocks", "backward", 8),
        ("plain", "whole step", "backward", 3),
        full("plain", "whole step", "forward", 3),
        ("checkpointed", "blocks", "forward", 14),
        ("checkpointed", "blocks", "backward", 8),
        ("with a buffer", "blocks", "forward", 8),
        full("with a buffer", "blocks", "backward", 8),
    ],
)
def test_a_chosen_plan(model, plan, direction, call):
    config = JitConfig(torch_kwargs={"backend": running_out(direction, call)}, check=False)
    transform = JitTransform(config, tune=f"{plan} + fused optimizer")
    with own_warnings() as warnings:
        module = fit(model, transform)
    assert_same_state(module, fit(model), 1e-6)
    assert len(warnings) == 1
    assert "runs eagerly: it ran out of memory" in warnings[0]
    report = transform.report
    assert (report.plan, report.compiled_steps, report.fallbacks) == ("eager + fused optimizer", 3, 1)


def test_a_plan_on_trial():
    clock, transform = tuned(skip="whole step", torch_kwargs={"backend": running_out("backward", 11)})
    with own_warnings() as warnings:
        module = fit("plain", clock, transform, batches=80)
    assert_same_state(module, fit("plain", batches=80), 1e-6)
    (outcome,) = [outcome for name, outcome in outcomes(transform).items() if name.startswith("blocks")]
    assert outcome.startswith("dropped: it ran out of memory")
    assert not warnings


@pytest.mark.parametrize("call", [5, 6])
def test_a_graph_in_two_parts(call):
    """As Thunder and DDP's buckets make them. The later part's backward comes first, and may have run."""
    backend = running_out("backward", call)

    def compiled(part, examples):
        return (
            backend(part, examples) if graph_returns_tuple(part) else make_graph_return_tuple(part, examples, backend)
        )

    def in_two_parts(graph, inputs):
        nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
        split = split_module(graph, graph, lambda node: int(nodes.index(node) >= 5))
        for part in split.children():
            values = [node.meta["example_value"] for node in part.graph.find_nodes(op="placeholder")]
            examples = [torch.empty(x.shape, dtype=x.dtype, requires_grad=x.requires_grad) for x in values]
            part.forward = compiled(part, examples)
        return split

    config = JitConfig(torch_kwargs={"backend": in_two_parts}, check=False)
    with pytest.warns(UserWarning, match="ran out of memory"):
        module = fit("plain", JitTransform(config, tune="whole step"))
    assert_same_state(module, fit("plain"), 1e-6)


def test_a_checkpointed_modules_second_call_in_a_step_shows_the_true_error():
    config = JitConfig(torch_kwargs={"backend": running_out("forward", 17)}, check=False)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        fit("twice", JitTransform(config, tune="blocks"))


def test_without_tuning_the_error_is_the_users():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        fit("plain", cheap(torch_kwargs={"backend": running_out("backward", 8)}))


def test_a_plan_that_has_lost_frees_its_code_before_the_next_one_compiles():
    code = []
    alive = []

    def backend(graph, inputs):
        gc.collect()
        alive.append(sum(reference() is not None for reference in code))

        def run(*arguments):
            return graph(*arguments)

        code.append(weakref.ref(run))
        return run

    clock, transform = tuned({"blocks": 1.2, "whole step": 1.2}, torch_kwargs={"backend": backend})
    fit("plain", clock, transform, batches=130)
    assert alive == [0, 0]
