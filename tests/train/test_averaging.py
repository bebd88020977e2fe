import json

import pytest
import torch

from lit_jit import LoRA, SquadDataModule
from lit_jit.optim import pytorch_sgd_with_flat_lr
from tests.helpers import assert_same_state, full, own_loss, pairs, questions, tiny_model
from tests.train.jobs import ROWS, finish, job, start, weights

SGD = pytorch_sgd_with_flat_lr(lr=0.1, wd=0)
COMMON = {"optim": SGD, "max_epochs": 2, "gradient_clip_val": 2.0}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_steps_follow_the_token_mean_with_a_short_last_window(tmp_path, tokenizer):
    rows, model = questions(7), tiny_model()
    data = {"packing": "padded", "shuffle": False, "val_fraction": 0, "micro_batch_size": 2}
    assert len(rows) % 8
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for at in range(0, len(rows), 8):
        optimizer.zero_grad()
        own_loss(model, tokenizer, pairs(rows[at : at + 8])).backward()
        optimizer.step()
    folder = job(tmp_path / "run", rows=rows, data=data, optim=SGD, accumulate_grad_batches=4)
    assert_same_state(weights(folder), dict(sorted(model.state_dict().items())), 1e-5)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tokenizer):
    data = SquadDataModule(ROWS, tokenizer, seq_length=160, micro_batch_size=1, val_fraction=0.2)
    assert len(data.train_dataloader()) % 2 == 1, "the rows must not divide evenly"
    return job(tmp_path_factory.mktemp("alone") / "run", data={"micro_batch_size": 4}, **COMMON)


@pytest.mark.parametrize(
    "split",
    [
        {"accumulate_grad_batches": 4},
        {"devices": 2, "accumulate_grad_batches": 2, "compiled": True},
        full({"devices": 2, "data": {"micro_batch_size": 2}, "use_distributed_sampler": False}),
        {"devices": 2, "accumulate_grad_batches": 2, "fsdp": True, "compiled": True},
    ],
    ids=["accumulation", "ddp", "ddp without sampler", "fsdp2"],
)
def test_any_split_of_the_global_batch_gives_the_same_run(split, alone, tmp_path):
    finish(start(folder := tmp_path / "run", **COMMON | split))
    assert_same_state(weights(folder), weights(alone), 1e-5)
    actual, expected = summary(folder), summary(alone)
    assert (actual["steps"], actual["examples"]) == (expected["steps"], expected["examples"])
    assert actual["after"] == pytest.approx(expected["after"], rel=1e-5)
    assert sorted((folder / "predictions.jsonl").open()) == sorted((alone / "predictions.jsonl").open())
    assert (actual["jit"]["graphs"] > 0) == ("compiled" in split) and not actual["jit"]["fallbacks"]


@pytest.mark.full
def test_lora_under_fsdp2_resumes_and_exports_whole(tmp_path):
    options = {"optim": SGD, "peft": LoRA(rank=2), "devices": 2, "resume": True, "max_epochs": -1}
    finish(start(tmp_path / "ddp", max_steps=4, **options))
    for steps in (2, 4):
        finish(start(tmp_path / "fsdp", fsdp=True, max_steps=steps, **options))
    assert_same_state(weights(tmp_path / "fsdp"), weights(tmp_path / "ddp"), 1e-5)
