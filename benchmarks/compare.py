"""Runs the contenders one at a time, in turns, and writes their figures as JSON and a chart."""

import argparse
import dataclasses
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, ON_REQUEST
from benchmarks.process import environment, measure
from benchmarks.workload import GFLOP_PER_EXAMPLE, MODEL, Workload
from lit_jit.train.hardware import choose_accelerator, choose_precision

_REPEATED = ("baseline", "lit_jit", "matmul")


def compare(work: Workload, names: list[str], repeats: int, deadline: float | None = None) -> dict[str, Any]:
    """A contender's first run is cold, and its later ones find the compiler's cache warm.

    With a `deadline`, by `time.perf_counter`, each run may take its equal part of the time that is left.
    """
    once = [name for name in names if name not in _REPEATED]
    share = -(-len(once) // repeats)
    turns = [[name for name in names if name in _REPEATED] + once[i * share : (i + 1) * share] for i in range(repeats)]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        order = [name for turn in turns for name in turn]
        for done, name in enumerate(order):
            timeout = max(deadline - time.perf_counter(), 1) / (len(order) - done) if deadline else None
            arguments = ("benchmarks.contenders", name, json.dumps(dataclasses.asdict(work)))
            runs[name].append(measure(*arguments, scratch=Path(scratch, name), timeout=timeout))
            print(f"[{time.perf_counter() - start:4.0f} s] {name}: {runs[name][-1]}", flush=True)
    results = summarise(runs, GFLOP_PER_EXAMPLE.get(Path(work.data).name) if work.model == MODEL else None)
    workload = dataclasses.asdict(work) | {"data": Path(work.data).name}
    return {
        "environment": environment(),
        "workload": workload,
        "minutes": (time.perf_counter() - start) / 60,
        "results": results,
    }


def summarise(runs: dict[str, list[dict[str, Any]]], gflop_per_example: float | None) -> dict[str, Any]:
    rates = [run["gflops"] for found in runs.values() for run in found if "gflops" in run]
    results = {name: _summary(found) for name, found in runs.items() if name != "matmul"}
    # Each run against the matmul rate between its own steps, which takes out much of the machine's drift.
    per_gflop = {
        name: statistics.median(run["examples_per_second"] / run["gflops"] for run in result["runs"])
        for name, result in results.items()
        if "error" not in result
    }
    if rates and gflop_per_example:
        for name, examples in per_gflop.items():
            results[name]["share_of_ceiling"] = examples * gflop_per_example
        results["ceiling"] = {"examples_per_second": statistics.median(rates) / gflop_per_example, "gflops": rates}
        per_gflop["ceiling"] = 1 / gflop_per_example
    if base := results.get("baseline", {}).get("examples_per_second"):
        for name, result in results.items():
            result["times_baseline"] = result.get("examples_per_second", 0) / base or None
            result["times_baseline_at_equal_matmul_rate"] = per_gflop.get(name, 0) / per_gflop["baseline"] or None
    return results


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    if failed := [run for run in runs if "error" in run]:
        return failed[0]
    rates, (cold, *warm) = (
        [run["examples_per_second"] for run in runs],
        [run["first_two_steps_seconds"] for run in runs],
    )
    return {
        "examples_per_second": statistics.median(rates),
        "spread": [min(rates), max(rates)],
        "cold_seconds": cold,
        "warm_seconds": statistics.median(warm) if warm else None,
        "peak_gb": max(run["peak_gb"] for run in runs),
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="nested SQuAD (.json), or JSON Lines with question and answer")
    parser.add_argument(
        "--only", nargs="+", choices=[*CONTENDERS, *ON_REQUEST], default=list(CONTENDERS), metavar="NAME"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="of steady steps for each run, in whole steps")
    parser.add_argument("--profile", action="store_true", help="add the shares of a CPU step; this inflates memory")
    parser.add_argument("--tune-peers", action="store_true", help="give them the recipes' allocator and TF32 settings")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="gets the endings .json and .png")
    arguments = parser.parse_args()
    accelerator = choose_accelerator("auto")
    timing = (arguments.seconds, arguments.profile, arguments.tune_peers)
    work = Workload(arguments.model, arguments.data, accelerator, choose_precision(accelerator), *timing)
    report = compare(work, arguments.only, arguments.repeats)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.with_suffix(".json").write_text(json.dumps(report, indent=2))
    chart(report, arguments.out.with_suffix(".png"))
    if failed := [name for name, result in report["results"].items() if "error" in result]:
        raise SystemExit(f"These did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
