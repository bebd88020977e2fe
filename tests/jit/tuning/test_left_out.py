"""The report says which options the search left out, and why."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.autograd import grad

from lit_jit import JitTransform
from lit_jit.jit.tuning.options import all_options
from tests.helpers import assert_same_state
from tests.jit.tuning.script import train, tuned
from tests.jit.zoo import VECTORS, Task, cheap, fit, stack

SKIPPED = ["heap kept", "blocks", "whole step"]


def test_every_option_is_either_tried_or_has_a_reason():
    clock, transform = tuned(skip=SKIPPED)
    train(clock, transform, batches=60)
    report = transform.report
    tried = {name for plan in clock.plans for name in plan.split(" + ")} - {"eager"}
    assert tried == {"fused optimizer", "channels_last"}
    assert set(report.not_tried) == {option.name for option in all_options()} - tried
    assert [name for name, reason in report.not_tried.items() if "skip" in reason] == SKIPPED
    assert report.to_dict()["not_tried"]["autotuning"] == "the run is not on a CUDA device"


def test_a_run_that_ends_first_says_so():
    clock, transform = tuned()
    train(clock, transform, batches=3)
    assert transform.report.not_tried["fused optimizer"] == "the run ended first"


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match="skip has 'heap'.*heap kept, .*fused optimizer"):
        JitTransform(tune=True, skip="heap")


def test_a_remembered_plan_does_not_bring_a_skipped_option_back(tmp_path):
    options = {"use_torch": False, "torch_kwargs": {}, "cache_dir": tmp_path}
    saving = ModelCheckpoint(tmp_path, "first")
    train(*tuned(**options), saving, batches=60, enable_checkpointing=True)
    for resumed in ({}, {"max_epochs": 2, "ckpt_path": saving.best_model_path}):
        clock, transform = tuned(skip=["fused optimizer"], **options)
        train(clock, transform, batches=60, **resumed)
        assert len(clock.plans) == 60
        assert "fused" not in " ".join(clock.plans)


class Penalised(Task):
    def __init__(self, first_step):
        super().__init__(stack())
        self.first_step = first_step

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch.requires_grad_(), batch_idx)
        if batch_idx >= self.first_step:
            loss = loss + grad(loss, batch, create_graph=True)[0].square().sum()
        return loss


def test_a_step_that_differentiates_twice_is_not_compiled_and_the_report_names_the_line():
    clock, transform = tuned()
    train(clock, transform, build=lambda: Penalised(0), shape=VECTORS, batches=40)
    place = f"differentiates twice, at {__file__}:{Penalised.training_step.__code__.co_firstlineno + 3}"
    assert transform.report.not_tried["blocks"].endswith(place)
    assert f"Nothing was compiled, since the step {place}." in str(transform.report)


@pytest.mark.filterwarnings("ignore:JitTransform")
@pytest.mark.parametrize("first_step", [10**6, 100])
def test_a_branch_that_has_not_run_does_not_forbid_compiling(first_step):
    options = {"build": lambda: Penalised(first_step), "shape": VECTORS, "batches": 110}
    clock, transform = tuned({"blocks": 0.5, "whole step": 2})
    assert_same_state(train(clock, transform, **options), train(**options))
    assert transform.report.plan.startswith("blocks")


def test_an_error_in_the_first_step_leaves_autograd_as_it_was():
    class Fails(Task):
        def training_step(self, batch, batch_idx):
            raise KeyError("the user's own")

    before = torch.autograd._engine_run_backward
    with pytest.raises(KeyError, match="the user's own"):
        fit(lambda: Fails(stack()), JitTransform(tune=True))
    assert torch.autograd._engine_run_backward is before


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's value"),
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x * x[x > 0].sum(), "size depends on a tensor's values"),
    ],
)
def test_a_graph_break_is_told_in_the_users_terms(code, words):
    class Breaks(torch.nn.Linear):
        def forward(self, x):
            return code(super().forward(x)).sin()

    fit(lambda: Breaks(8, 8), transform := cheap(""))
    breaks = transform.report.modules[0].graph_breaks
    assert breaks
    assert all(words in text and __file__ in text for text in breaks), breaks
