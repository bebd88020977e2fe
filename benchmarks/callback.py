"""The callback alone on ten small models, beside eager and plain torch.compile.

python -m benchmarks.callback [--models MODEL ...] [--contenders CONTENDER ...] [--out FILE]
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch

from benchmarks.chart import callback_chart
from benchmarks.models import MODELS
from benchmarks.process import environment
from benchmarks.turns import Repeated, Result, Turns, endless_trainer, take_turns
from lit_jit import JitTransform
from lit_jit.jit.tuning.heap import keep_freed_memory
from lit_jit.train.hardware import choose_accelerator, choose_precision

CONTENDERS = ["eager", "hand-tuned", "torch.compile", "JitTransform"]


def train(model: str, contender: str, turns: Turns) -> None:
    torch.manual_seed(0)
    module, batch = MODELS[model]()
    callbacks = [turns]
    if contender == "hand-tuned":
        module.optimizer_options = {"fused": True}
        keep_freed_memory()
    elif contender == "torch.compile":
        module = torch.compile(module)
    elif contender == "JitTransform":
        transform = JitTransform()
        callbacks.append(transform)
        turns.details = lambda: {"coverage": transform.report.coverage, "graphs": transform.report.graphs}
    accelerator = choose_accelerator("auto")
    trainer = endless_trainer(*callbacks, accelerator=accelerator, precision=choose_precision(accelerator))
    trainer.fit(module, torch.utils.data.DataLoader(Repeated([batch]), batch_size=None))


def figures(results: dict[str, Result]) -> dict[str, dict]:
    eager = results["eager"]
    found = {}
    for name, result in results.items():
        details = dict(result.details)
        warm_up = sum(details.pop("warm_up"))
        found[name] = {"speedup": result.speed_over(eager), "seconds": result.seconds, "warm_up_seconds": warm_up}
        found[name] |= details
    return found


def geometric_means(models: dict[str, dict[str, dict]]) -> dict[str, float]:
    names = next(iter(models.values()))
    return {name: statistics.geometric_mean(model[name]["speedup"] for model in models.values()) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-callback.json"))
    arguments = parser.parse_args()
    names = list(dict.fromkeys(["eager", *arguments.contenders]))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    models = {}
    for model in arguments.models:
        results = take_turns({name: partial(train, model, name) for name in names}, arguments.rounds, seconds=0.7)
        models[model] = figures(results)
        print(model, {name: round(found["speedup"], 2) for name, found in models[model].items()}, flush=True)
        report = {"environment": environment(), "models": models, "geometric_means": geometric_means(models)}
        arguments.out.write_text(json.dumps(report, indent=1))
    print("geometric mean", {name: round(mean, 2) for name, mean in report["geometric_means"].items()})
    callback_chart(report, arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
