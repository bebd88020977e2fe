"""A choice is made once."""

import json
import logging
import shutil

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_jit import JitTransform
from tests.helpers import assert_same_state
from tests.jit.tuning.script import Images, train, tuned

NO_COMPILER = {"use_torch": False, "torch_kwargs": {}}
WINNER = "eager + fused optimizer + channels_last + heap kept"


@pytest.fixture
def deterministic():
    yield {"deterministic": True}
    torch.use_deterministic_algorithms(False)


def test_a_resume_does_not_search_again(tmp_path):
    saver = ModelCheckpoint(tmp_path, "last")
    train(*tuned(module_selector="@blocks"), saver, batches=100, enable_checkpointing=True)
    clock, transform = tuned(module_selector="@blocks")
    resumed = train(clock, transform, batches=100, max_epochs=2, ckpt_path=tmp_path / "last.ckpt")
    assert set(clock.plans) == {"blocks + fused optimizer + channels_last + heap kept"} == {transform.report.plan}
    assert transform.report.compiled_steps == 100 and not transform.report.trials and transform.report.speedup > 2
    assert_same_state(resumed, train(batches=100, max_epochs=2))


def test_cache_dir_serves_the_same_run_and_no_other(tmp_path):
    def searches(**options):
        clock, transform = tuned(cache_dir=tmp_path / "cache", **NO_COMPILER)
        train(clock, transform, **{"batches": 3} | options)
        assert transform.report.trials or set(clock.plans) == {WINNER}
        return bool(transform.report.trials)

    assert searches(batches=80)
    assert not searches()
    assert searches(shape=(5, 3, 6, 6))
    assert searches(precision="bf16-mixed")
    for path in (tmp_path / "cache/plans").iterdir():
        path.write_text('{"plan": "warp drive", "speedup": 9, "device": "cpu"}')
    assert searches()


def test_a_short_runs_choice_does_not_bind_a_long_one(tmp_path):
    plans = []
    for batches in (10, 12, 80):
        clock, transform = tuned(cache_dir=tmp_path, **NO_COMPILER)
        train(clock, transform, batches=batches)
        plans.append((transform.report.plan, bool(transform.report.trials)))
    assert plans == [("eager", True), ("eager", False), (WINNER, True)]


def test_deterministic_uses_only_a_remembered_choice(tmp_path, caplog, deterministic):
    caplog.set_level(logging.INFO)
    train(*tuned(cache_dir=tmp_path, **NO_COMPILER), batches=80)
    _, transform = tuned(cache_dir=tmp_path, **NO_COMPILER)
    train(transform, batches=3, **deterministic)
    assert transform.report.plan == WINNER and "from cache_dir, since deterministic=True" in caplog.text
    _, transform = tuned()
    train(transform, batches=20, **deterministic)
    assert (transform.report.plan, transform.report.trials, transform.report.compiled_steps) == (None, [], 20)
    assert "no plan is remembered for this run" in caplog.text


@pytest.mark.parametrize(
    ("tune", "advice"),
    [("fastest", "'fastest' is unknown"), ("C++ wrapper", "once what to compile"), (3, "Use True, False")],
)
def test_a_wrong_name_is_refused(tune, advice):
    with pytest.raises(ValueError, match=advice):
        JitTransform(tune=tune)


def test_a_search_that_was_stopped_binds_neither_a_second_fit_nor_a_second_run(tmp_path):
    class Stop(L.Callback):
        def on_train_batch_end(self, runner, *args):
            runner.should_stop = runner.global_step == 9

    module = Images()
    first = tuned(cache_dir=tmp_path / "first", **NO_COMPILER)
    train(*first, Stop(), build=lambda: module, batches=80)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert first[1].report.plan == "eager"
    for clock, transform in (first, tuned(cache_dir=tmp_path / "second", **NO_COMPILER)):
        train(clock, transform, build=lambda: module, batches=80)
        assert transform.report.plan == WINNER


@pytest.mark.parametrize(
    "damage",
    [{"short_run": "x"}, {"speedup": [2]}, {"plan": 3}, {"speedup": -1}, "[" * 10**5],
    ids=lambda damage: str(damage)[:20],
)
def test_a_damaged_plan_means_a_new_search(tmp_path, damage):
    train(*tuned(cache_dir=tmp_path), batches=2)
    (path,) = tmp_path.glob("plans/*")
    whole = json.loads(path.read_text()) | {"plan": "blocks"}
    path.write_text(damage if isinstance(damage, str) else json.dumps(whole | damage))
    clock, transform = tuned(cache_dir=tmp_path)
    train(clock, transform, batches=2)
    assert clock.plans == ["eager", "eager"]
