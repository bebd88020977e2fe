"""lit_jit and one peer at a time take turns. Writes their figures as JSON and a chart."""

import argparse
import dataclasses
import json
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, ON_REQUEST, contend
from benchmarks.process import environment
from benchmarks.turns import Arena, ContenderError, Result
from benchmarks.workload import MODEL, Workload
from lit_jit.train.hardware import choose_accelerator, choose_precision

OURS = "lit_jit"


@dataclasses.dataclass
class Meeting:
    """The turns of a peer, and those that lit_jit took between them, in seconds for one token slot."""

    peer: Result
    ours: Result


def compare(work: Workload, names: list[str], rounds: int, deadline: float | None = None) -> dict:
    """Each contender starts with empty caches. lit_jit starts once more at the end, and finds them warm."""
    start = time.perf_counter()
    meetings = {}
    failures = {}
    with Arena(deadline=deadline) as arena:
        ours = arena.add(OURS, partial(contend, OURS, work))
        alone = arena.take_turns(1, work.seconds)[OURS]
        for name in (name for name in names if name != OURS):
            try:
                arena.add(name, partial(contend, name, work))
                results = arena.take_turns(rounds, work.seconds)
                results[name].details |= arena.finish(name)
                meetings[name] = Meeting(results[name], results[OURS])
            except ContenderError as error:
                arena.remove(name)
                failures[name] = {"error": str(error)[-1500:]}
            print(f"[{time.perf_counter() - start:4.0f} s] {name}: {failures.get(name, 'done')}", flush=True)
        ours |= arena.finish(OURS)
        ours["warm_seconds"] = arena.add(OURS, partial(contend, OURS, work))["first_two_steps_seconds"]
    return {
        "environment": environment(),
        "workload": dataclasses.asdict(work) | {"data": Path(work.data).name},
        "minutes": (time.perf_counter() - start) / 60,
        "results": summarise(Result(ours, alone.turns), meetings) | failures,
    }


def summarise(alone: Result, meetings: dict[str, Meeting]) -> dict[str, dict]:
    """Two peers never met, so they are compared through lit_jit."""
    turns = alone.turns + [turn for meeting in meetings.values() for turn in meeting.ours.turns]
    results = {OURS: _figures(Result(alone.details, turns)) | {"lit_jit_faster_by": 1.0}}
    for name, meeting in meetings.items():
        slots = meeting.peer.details["slots_per_example"] / alone.details["slots_per_example"]
        ratios = [ratio * slots for ratio in meeting.ours.ratios_over(meeting.peer)]
        results[name] = _figures(meeting.peer)
        results[name] |= {"lit_jit_faster_by": statistics.median(ratios), "range": [min(ratios), max(ratios)]}
    if "baseline" in results:
        for result in results.values():
            result["times_baseline"] = results["baseline"]["lit_jit_faster_by"] / result["lit_jit_faster_by"]
    return results


def _figures(result: Result) -> dict:
    return result.details | {"examples_per_second": 1 / (result.seconds * result.details["slots_per_example"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="nested SQuAD (.json), or JSON Lines with question and answer")
    parser.add_argument(
        "--only", nargs="+", choices=[*CONTENDERS, *ON_REQUEST], default=list(CONTENDERS), metavar="NAME"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3, help="turns of each peer")
    parser.add_argument("--seconds", type=float, default=5, help="of a turn, which ends with a whole step")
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
