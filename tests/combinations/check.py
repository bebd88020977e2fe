"""Trains one run, stops it with a signal to its group, resumes it, and compares its export with an eager run's."""

import csv
import json
import multiprocessing
import os
import random
import signal
import time
from contextlib import contextmanager, suppress

import torch
from safetensors.torch import load_file

from lit_jit.tolerances import distance
from tests.combinations import rank
from tests.combinations.rank import Job
from tests.combinations.runs import refusal
from tests.helpers import tiny_model, tiny_tokenizer
from tests.train.jobs import free_port

_PATIENCE = 600
_TOLERANCES = {"32-true": 2e-3, "bf16-mixed": 0.1, "16-mixed": 0.03}  # of all that training has changed
_TOLERANCE_WITH_TF32 = 0.03


def check(run, device, ranks, folder):
    """`ranks` is for DDP and FSDP2. Returns how far the run ends from eager's, or None for one that is refused."""
    _write_inputs(run, folder)
    ranks = 1 if run.ranks == "one" else ranks
    eager, stopped, resumed = (Job(run, device, ranks, folder, name) for name in ("eager", "stopped", "resumed"))
    if words := refusal(run, device):
        _assert_refused(resumed, words)
        return None
    with _started(eager) as processes:
        _assert_ends_with(0, eager, processes)
    with _started(stopped) as processes:
        _signal_groups(stopped, processes)
        _assert_ends_with(128 + signal.SIGTERM, stopped, processes)
    with _started(resumed) as processes:
        _assert_ends_with(0, resumed, processes)
    for number in range(ranks):
        before, after = (json.loads(job.file(number, "json").read_text()) for job in (stopped, resumed))
        assert before["steps"] == list(range(1, stopped.stops_at + 1))
        assert after["steps"] == list(range(stopped.stops_at + 1, stopped.steps + 1))
        assert before["workers"] == after["workers"] == (run.loader == "worker")
        _assert_compiled(run, before["report"], after["report"])
    return _assert_same_end(resumed, eager)


def _write_inputs(run, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    if run.model == "experts":
        model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, **sizes)
    else:
        model = tiny_model("mistral", sliding_window=20, **sizes)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder / "base")
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(["ab", "cde", "f", "gh"], k=rng.randint(1, most)))

    answers = ("chosen", "rejected") if run.objective == "dpo" else ("completion",)
    rows = [{"prompt": f"{n}: {words(8)}\n"} | {name: f"{name[0]} {words(4)}" for name in answers} for n in range(60)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


@contextmanager
def _started(job):
    """A process that has imported torchao has started CUDA, which no fork survives."""
    context = multiprocessing.get_context("forkserver" if job.device == "cpu" else "spawn")
    context.set_forkserver_preload([rank.__name__, "tests.train.jobs", "peft"])
    port = free_port()
    processes = [context.Process(target=rank.main, args=(job, number, port)) for number in range(job.ranks)]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _wait(is_done, processes):
    """Or until a rank has failed, since the others would wait for it."""
    deadline = time.monotonic() + _PATIENCE
    while not is_done() and time.monotonic() < deadline:
        if any(process.exitcode not in (None, 0, 128 + signal.SIGTERM) for process in processes):
            return
        time.sleep(0.02)


def _signal_groups(job, processes):
    waiting = [job.file(number, "waiting") for number in range(job.ranks)]
    _wait(lambda: all(path.exists() for path in waiting) or not processes[0].is_alive(), processes)
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    time.sleep(0.5)  # a worker that does not survive it has died by then
    (job.folder / "signalled").touch()


def _logs(job):
    """One rank can fail before another has opened its log."""
    logs = [job.file(number, "log") for number in range(job.ranks)]
    return "\n".join(log.read_text()[-5000:] for log in logs if log.exists())


def _assert_ends_with(status, job, processes):
    _wait(lambda: not any(process.is_alive() for process in processes), processes)
    statuses = [process.exitcode for process in processes]
    assert statuses == [status] * job.ranks, f"The {job.name} run ended with {statuses}:\n{_logs(job)}"


def _assert_refused(job, words):
    with _started(job) as processes:
        _wait(lambda: not any(process.is_alive() for process in processes), processes)
    assert words in _logs(job), _logs(job)
    assert not any(json.loads(path.read_text())["steps"] for path in job.folder.glob("*.rank*.json"))


def _assert_compiled(run, before, after):
    for report in (before, after):
        assert report["fallbacks"] == 0, report["modules"]
        assert not any(trial["outcome"].startswith("dropped") for trial in report["trials"]), report["trials"]
    if run.compiler != "tuned":
        assert (before["compiled_steps"], after["compiled_steps"]) == (before["steps"], after["steps"])
        assert min(before["coverage"], after["coverage"]) > 0.5
        return
    assert before["compiled_steps"] > 0
    assert not after["plan"].startswith("eager"), after["trials"]
    assert after["compiled_steps"] > 0 if after["trials"] else after["compiled_steps"] == after["steps"]


def _assert_same_end(job, eager):
    run = job.run
    tolerance = max(_TOLERANCES[run.precision], _TOLERANCE_WITH_TF32 * (job.device == "cuda"))
    if run.weights == "qlora":  # its base computes in bf16
        tolerance = _TOLERANCES["bf16-mixed"]
    torch.testing.assert_close(_losses(job), _losses(eager), rtol=tolerance / 5, atol=tolerance / 5)
    ours, theirs = (_flat(each.out / "model/model.safetensors") for each in (job, eager))
    change = theirs - _flat(job.folder / "base/model.safetensors")
    gaps = [distance(ours, theirs, size=float(change.norm()))]
    if run.weights != "full":  # the merged weights also hold what quantizing has changed
        ours, theirs = (_flat(each.out / "adapter/adapter_model.safetensors", "lora_B") for each in (job, eager))
        gaps.append(distance(ours, theirs))
    assert theirs.norm() > 0
    assert max(gaps) < tolerance, gaps
    return max(gaps)


def _losses(job):
    with (job.out / "metrics.csv").open() as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    assert len(losses) == job.steps
    return torch.tensor(losses)


def _flat(path, part=""):
    return torch.cat([value.float().flatten() for name, value in sorted(load_file(path).items()) if part in name])
