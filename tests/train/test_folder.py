"""A run harms no file of the user's and no other run, and resumes by content."""

import datetime
import json
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_jit import CausalLM, DataError, LoRA, RunError, SFTDataModule, finetune, run_recipe
from lit_jit.train.folder import claimed_folder
from lit_jit.train.logging.metrics_file import read_metrics
from recipes.squad import squad
from tests.data.templates import chat_tokenizer
from tests.helpers import assert_same_state, full, questions, tiny_model, trainer
from tests.train.jobs import ROWS, finish, forked, free_port, job, start, steps_run, wait_for, weights

FEW = ROWS[:8]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name",
    ["adapter/mine.bin", "model/config.json", "config.json", "summary.json", "metrics.csv", "curves.png"]
    + ["predictions.jsonl", "checkpoints/step-00000001.ckpt"],
)
def test_a_users_own_folder_is_refused_with_or_without_resume(name, tmp_path, capsys):
    (tmp_path / "mine" / name).parent.mkdir(parents=True)
    (tmp_path / "mine" / name).write_text('{"lr": 1}\n')
    before = snapshot(tmp_path / "mine")
    for flags in ([], ["--resume"]):
        with pytest.raises(SystemExit, match="2"):
            run_recipe(squad, ["--out", "mine", *flags])
        message = capsys.readouterr().err
        assert "not written by lit_jit" in message and "--resume" not in message
    assert snapshot(tmp_path / "mine") == before


def test_a_second_export_keeps_what_the_user_added(tmp_path):
    folder = job(tmp_path / "run", rows=FEW, peft=LoRA(2), max_epochs=1)
    own = [folder / name for name in ("model/model.gguf", "adapter/notes/a.txt", "checkpoints/.mine.partial")]
    for path in [*own, folder / "model/model-00001-of-00002.safetensors"]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    first = weights(folder)["model.layers.0.mlp.up_proj.weight"].clone()
    job(folder, rows=FEW, peft=LoRA(2), max_epochs=2, resume=True)
    assert [path.read_text() for path in own] == ["mine"] * 3 and len(list(folder.glob("model/*.safetensors"))) == 1
    assert not torch.equal(first, weights(folder)["model.layers.0.mlp.up_proj.weight"])
    (folder / "adapter/prompt_format.json").unlink()  # as if it were the user's own adapter
    with pytest.raises(RunError, match="adapter was not written by lit_jit"):
        job(folder, rows=FEW, peft=LoRA(2), max_epochs=3, resume=True)


def hold(folder):
    with claimed_folder(folder, None, is_leader=True):
        if not os.fork():  # as a loader's worker, which outlives a kill for a while
            time.sleep(5)
            os._exit(0)
        Path(f"{folder}.held").touch()
        time.sleep(240)


def test_a_folder_in_use_is_refused_until_its_run_is_killed(tmp_path):
    holder = forked(hold, tmp_path / "run")
    try:
        wait_for((tmp_path / "run.held").exists, [holder])
        with pytest.raises(RunError, match="in use by another run"):
            job(tmp_path / "run", resume=True)
    finally:
        holder.kill()
    while holder.exitcode is None:
        time.sleep(0.01)
    assert (job(tmp_path / "run", rows=FEW, max_steps=1, resume=True) / "model").exists()


class Signal(L.Callback):
    """Sends a signal to this process at a hook's nth call."""

    def __init__(self, hook, call, number):
        self.left = call
        self.number = number
        setattr(self, hook, self.count)

    def count(self, *arguments, **options):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), self.number)


STAGES = {
    "scoring before": ("on_validation_batch_start", 1),
    "start of fit": ("on_fit_start", 1),
    "last validation": ("on_validation_batch_start", 2),
    "export": ("teardown", 2),
    "scoring after": ("on_validation_batch_start", 3),
}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.parametrize("stage", STAGES)
def test_signal_gives_its_status_in_every_stage(stage, number, tmp_path):
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    options = {"rows": FEW, "limit_val_batches": 1, "limit_train_batches": 1}
    with pytest.raises(SystemExit) as stop:
        job(tmp_path / "run", Signal(*STAGES[stage], number), **options)
    assert stop.value.code == 128 + number
    assert handlers == [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    if number == signal.SIGTERM:
        folder = job(tmp_path / "run", resume=True, **options)
        assert weights(folder) and json.loads((folder / "summary.json").read_text())["after"]


@pytest.mark.parametrize("devices", [full(2)])
def test_sigterm_while_two_ranks_score(devices, tmp_path):
    ranks = start(tmp_path / "run", devices, rows=questions(400), data={"val_fraction": 0.9})
    wait_for((tmp_path / "run/config.json").exists, ranks)
    for rank in ranks:
        rank.terminate()
    finish(ranks, 128 + signal.SIGTERM)


def test_saved_settings_run_no_code_from_their_own_folder(tmp_path, capsys):
    def settings_of(saved, *arguments):
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run/config.json").write_text(json.dumps({"format_version": 1, "settings": saved, "resolved": {}}))
        run_recipe(squad, [*arguments, "--print-config"])
        printed = capsys.readouterr()
        found = json.loads(printed.out)["settings"]
        return found["trust_remote_code"], found["cache_dir"], printed.err

    inside = {"model": "run/base", "trust_remote_code": True, "cache_dir": str(tmp_path / "link/cache")}
    (tmp_path / "link").symlink_to("run")
    for arguments in (["--out", "run", "--resume"], ["--config", "run/config.json"]):
        trust, cache, said = settings_of(inside, *arguments)
        assert (trust, cache, said.count("inside the run's folder")) == (False, None, 2)
        assert settings_of(inside, *arguments, "trust_remote_code=true", "cache_dir=run/c") == (True, "run/c", "")
        trust, cache, said = settings_of(inside | {"model": "owner/name", "cache_dir": "c"}, *arguments)
        assert (trust, cache) == (True, "c") and "code that comes with owner/name will run" in said


@pytest.mark.parametrize("flags", [["--lora"], full([])])
def test_a_moved_project_resumes_and_a_swapped_base_does_not(flags, saved, tmp_path, monkeypatch, capsys):
    shutil.copytree(saved, tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    Path("val.jsonl").write_text(json.dumps(questions(1, seed=5)[0]))
    arguments = ["--model", "model", "--data", "data.jsonl", "--val-data", "val.jsonl", "--jit", "off", *flags]
    run_recipe(squad, [*arguments, "--out", "run", "max_steps=1", "max_new_tokens=1"])
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    resume = ["--out", "run", "--resume", "max_steps=2"]
    assert json.loads((run_recipe(squad, resume) / "summary.json").read_text())["steps"] == 2

    def refusal():
        with pytest.raises(SystemExit, match="2"):
            run_recipe(squad, resume)
        return capsys.readouterr().err

    Path("val.jsonl").write_text(json.dumps(questions(1, seed=6)[0]))
    assert "checksum of the validation data" in refusal()
    other = tiny_model(tie_word_embeddings=True)
    other.model.norm.weight.data[0] += 1e-3
    other.save_pretrained("model")
    assert "checksum of the base weights" in refusal()


def test_a_template_with_a_clock_resumes_on_another_day(tmp_path):
    def run(folder, date, steps, **options):
        rows = [{"prompt": f"q{n}", "completion": "a"} for n in range(9)]
        data = SFTDataModule(rows, chat_template=True, seq_length=64)
        data._date = date
        module = CausalLM(tiny_model(vocab_size=280), chat_tokenizer("llama"))
        return weights(finetune(module, data, trainer(max_steps=steps, enable_checkpointing=True), folder, **options))

    start_date = datetime.date(2001, 2, 3)
    run("stopped", start_date, 1)
    assert_same_state(run("stopped", datetime.date.today(), 3, resume=True), run("straight", start_date, 3), 0)


@pytest.mark.parametrize(
    ("encoding", "separator", "ending"), [("utf-8-sig", ",", "\r\n"), ("cp1252", ";", "\r\n"), ("utf-16", "\t", "")]
)
def test_metrics_that_a_spreadsheet_saved_lose_no_step(encoding, separator, ending, tmp_path):
    lines = ["step,train_loss,note", "0,1.5,é", "1,2.5E-05,", "2,0.25,"]
    text = "\r\n".join(lines).replace(",", separator) + ending
    (tmp_path / "metrics.csv").write_bytes((text if separator == "," else text.replace(".", ",")).encode(encoding))
    table = read_metrics(tmp_path)
    assert {step: float(row["train_loss"]) for step, row in table.items()} == {0: 1.5, 1: 2.5e-5, 2: 0.25}
    assert table[0]["note"] == "é"


def test_changed_data_is_still_refused(tmp_path):
    job(tmp_path / "run", rows=FEW * 2, max_steps=1)
    with pytest.raises(DataError, match="checksum of the training data"):
        job(tmp_path / "run", rows=FEW * 3, max_steps=2, resume=True)
    assert steps_run(tmp_path / "run") == [1]


def spawning(folder):
    os.environ["MASTER_PORT"] = free_port()
    job(folder, devices=2, strategy="ddp_fork", max_epochs=-1, max_steps=10**6, limit_val_batches=0)


@pytest.mark.parametrize("number", [full(signal.SIGINT), full(signal.SIGTERM)])
def test_spawned_ranks_end_before_their_folder_is_free(number, tmp_path):
    # Not from the fork server: its imports ask for CUDA, and a CUDA build of torch then refuses to fork again.
    parent = multiprocessing.get_context("spawn").Process(target=spawning, args=(tmp_path / "run",))
    parent.start()
    wait_for(lambda: len(steps_run(tmp_path / "run")) > 2, [parent])
    os.kill(parent.pid, number)
    finish([parent], 128 + number)
    steps = steps_run(tmp_path / "run")
    time.sleep(1)
    assert steps_run(tmp_path / "run") == steps and any(tmp_path.glob("run/checkpoints/*.ckpt"))
