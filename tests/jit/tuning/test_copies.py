"""The choice goes wherever the callback goes."""

import copy
import pickle

import pytest
from torch import nn

from lit_jit import JitConfig, JitTransform
from tests.helpers import succeeds, trainer
from tests.jit.tuning.script import Clock, train, tuned
from tests.jit.zoo import VECTORS, Task, loader, stack

SMALL = {"build": lambda: Task(stack()), "shape": VECTORS}
PLAN = "eager + fused optimizer + heap kept"


@pytest.fixture
def chosen():
    clock, transform = tuned(skip=["blocks", "whole step"])
    module = train(clock, transform, batches=60, **SMALL)
    assert transform.report.plan == PLAN
    return transform, module


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_predicts_and_trains_with_the_choice(chosen, duplicate):
    transform, module = chosen
    twin = duplicate(transform)
    trainer(callbacks=[twin]).predict(module, loader([VECTORS] * 2))
    assert (twin.report.plan, twin.report.graphs) == (PLAN, 0)
    train(clock := Clock(twin, {}), twin, batches=3, **SMALL)
    assert clock.plans == [PLAN] * 3


def test_a_reloaded_model_keeps_it_and_another_model_or_batch_does_not(chosen):
    transform, module = chosen
    module.trainer.test(Task(stack()), loader([VECTORS]), verbose=False)
    assert (transform.report.plan, transform.report.graphs) == (PLAN, 0)
    for other in ({"shape": (5, 8)}, {"build": lambda: Task(nn.Linear(8, 2))}):
        twin = copy.deepcopy(transform)
        train(clock := Clock(twin, {}), twin, batches=2, **SMALL | other)
        assert clock.plans == ["eager"] * 2
    assert copy.deepcopy(transform).report.plan == PLAN


def test_a_checkpoint_does_not_make_a_short_runs_choice_bind_a_long_one():
    clock, transform = tuned(skip=["blocks", "whole step"])
    module = train(clock, transform, batches=3, **SMALL)
    module.trainer.save_checkpoint("short.ckpt")
    module.trainer.test(module, loader([VECTORS]), "short.ckpt", verbose=False)
    train(clock, transform, batches=60, **SMALL)
    assert transform.report.plan == PLAN


@pytest.mark.full
def test_a_spawned_fit_hands_it_back():
    succeeds("-m", __name__)


if __name__ == "__main__":
    transform = JitTransform(JitConfig(torch_kwargs={"backend": "aot_eager"}), tune=True)
    module = Task(stack())
    trainer(callbacks=[transform], devices=2, strategy="ddp_spawn").fit(module, loader([VECTORS] * 40))
    plan = transform.report.plan
    assert plan.startswith("eager")
    trainer(callbacks=[transform]).predict(module, loader([VECTORS]))
    assert (transform.report.plan, transform.report.graphs) == (plan, 0)
