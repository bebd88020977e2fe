"""The benchmark's bookkeeping. No test here depends on how fast anything runs."""

import math

import pytest
import torch

from benchmarks import callback, clock, contenders
from benchmarks.chart import callback_chart, chart
from benchmarks.compare import summarise
from benchmarks.generated import write_model, write_squad
from benchmarks.turns import Result
from benchmarks.workload import Workload


def test_clock_leaves_out_warm_up_compiling_and_its_own_probes(monkeypatch):
    now = [100.0]

    def probe(*args):
        now[0] += 1000
        return 7.0

    monkeypatch.setattr(clock, "time", type("Time", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(clock, "matmul_rate", probe)
    monkeypatch.setattr(clock, "counters", {"frames": (frames := {"total": 0})})
    timer, answers = clock.Clock(8, "cpu", "32-true"), []
    for seconds, compiles in [(30, 1), (20, 0), (3, 0), (50, 1), (5, 0)]:
        timer.begin()
        now[0] += seconds
        frames["total"] += compiles
        answers.append(timer.step(slots=40))
    result = timer.result(slots_per_example=5)
    assert answers == [False] * 4 + [True]
    assert (result["first_two_steps_seconds"], result["examples_per_second"], result["gflops"]) == (50, 2, 7)


def run(rate, gflops, start=1):
    return {"examples_per_second": rate, "gflops": gflops, "first_two_steps_seconds": start, "peak_gb": rate}


def test_summary_has_medians_ratios_and_failures():
    ours = [run(4, 100, 30), run(8, 200, 10), run(3, 100, 12)]
    results = summarise({"baseline": [run(0.5, 100, 9)], "lit_jit": ours, "trl": [{"error": "no"}]}, 20)
    expected = {"times_baseline": 8, "share_of_ceiling": 0.8, "cold_seconds": 30, "warm_seconds": 11, "peak_gb": 8}
    assert {key: results["lit_jit"][key] for key in expected} == pytest.approx(expected)
    assert results["ceiling"]["examples_per_second"] == 5 and results["trl"]["times_baseline"] is None


def test_a_faster_machine_is_not_credited_to_the_contender():
    results = summarise({"baseline": [run(0.5, 100)], "lit_jit": [run(8, 200)]}, 20)
    assert results["lit_jit"]["times_baseline"] == 16
    assert results["lit_jit"]["times_baseline_at_equal_matmul_rate"] == pytest.approx(8)
    assert results["ceiling"]["times_baseline_at_equal_matmul_rate"] == pytest.approx(10)


@pytest.mark.parametrize("names", [["baseline", "lit_jit"], ["lit_jit"], ["matmul"], []])
def test_any_subset_has_a_chart_beside_a_failed_contender(names, tmp_path):
    results = summarise({name: [run(1, 100)] for name in names} | {"trl": [{"error": "no"}]}, 20)
    workload = {"model": "a/b", "data": "c.json", "precision": "32-true"}
    chart({"results": results, "workload": workload, "environment": {"gpu": "G"}}, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_count_the_same_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "matmul_rate", lambda *args: 1.0)
    write_model(tmp_path / "model", "tiny")
    write_squad(tmp_path / "data.json", 40)
    work = Workload(str(tmp_path / "model"), str(tmp_path / "data.json"), "cpu", "32-true", 0, profile=True)
    lengths = [len(ids) for ids, _ in work.examples()]
    baseline, shared = contenders.baseline(work), contenders.ours(work, jit="off")
    padded = contenders.ours(work, jit="off", packing="padded", micro_batch_size=1)
    assert baseline["slots_per_example"] == sum(max(lengths[at : at + 8]) for at in range(0, 40, 8)) / 5
    assert padded["slots_per_example"] == pytest.approx(sum(math.ceil(n / 16) * 16 for n in lengths) / 40)
    assert shared["slots_per_example"] < padded["slots_per_example"] / 2
    for result in (baseline, shared):
        assert len(result["shares"]) == 3 and 0 < sum(result["shares"].values()) < 1


def test_the_packed_peer_has_the_loss_of_the_separate_examples(tmp_path, monkeypatch):
    write_model(tmp_path / "model", "tiny")
    write_squad(tmp_path / "data.json", 5)
    work = Workload(str(tmp_path / "model"), str(tmp_path / "data.json"), "cpu", "32-true", 0)
    monkeypatch.setattr(contenders, "_fit", lambda work, module, batches, examples: (module, *batches))
    module, batch = contenders.torchtune_method(work)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        # Every answer has four tokens, so the mean over examples is the mean over tokens.
        alone = [module.model(torch.tensor([x]), labels=torch.tensor([y])).loss for x, y in work.examples()]
        torch.testing.assert_close(module.training_step(batch), sum(alone) / 5, atol=0, rtol=1e-5)


def test_turns_are_compared_in_pairs_so_that_drift_cancels(tmp_path):
    eager = Result({"warm_up": [1, 1]}, [2.0, 4.0, 8.0, 3.0])
    ours = Result({"warm_up": [30, 1], "coverage": 0.9}, [1.0, 2.0, 4.0, 30.0])  # its last turn was disturbed
    found = callback.figures({"eager": eager, "ours": ours})
    assert found["ours"] == {"speedup": 2, "seconds": 3, "warm_up_seconds": 31, "coverage": 0.9}
    models = {"a": found, "b": {"eager": {"speedup": 1}, "ours": {"speedup": 8}}}
    means = callback.geometric_means(models)
    assert means == pytest.approx({"eager": 1, "ours": 4})
    machine = {"gpu": None, "threads": 2, "cpu": "a CPU"}
    callback_chart({"models": models, "geometric_means": means, "environment": machine}, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 1000
