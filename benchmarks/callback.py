"""The callback on fifteen small models, beside eager, hand-tuned eager and plain torch.compile.

python -m benchmarks.callback [--models MODEL ...] [--contenders CONTENDER ...] [--single-plans MODEL ...]
"""

import argparse
import json
import math
import statistics
from functools import partial
from pathlib import Path

import torch

from benchmarks.chart import callback_chart
from benchmarks.models import MODELS
from benchmarks.process import environment
from benchmarks.turns import Arena, Baton, Repeated, Result, Turns, endless_trainer
from lit_jit import JitTransform
from lit_jit.heap import keep_freed_memory
from lit_jit.train.hardware import choose_accelerator, choose_precision

TUNED = "tune=True"
CONTENDERS = ["eager", "hand-tuned", "torch.compile", "JitTransform", TUNED]
# The steps from eager to a tuned run, each with the contender that has taken it and all before it.
_LADDER = {
    "heap": "eager + heap kept",
    "optimizer": "hand-tuned",
    "layout": "eager + fused optimizer + channels_last + heap kept",
    "compiler": TUNED,
}
_UNREFINED = ["blocks + fused optimizer + heap kept", "whole step + fused optimizer + heap kept"]


def train(model: str, precision: str, contender: str, baton: Baton) -> None:
    """A contender that is none of `CONTENDERS` is the name of a plan."""
    torch.manual_seed(0)
    module, batch = MODELS[model]()
    turns = Turns(baton)
    callbacks = [turns]
    if contender == "hand-tuned":
        module.optimizer_options = {"fused": True}
        keep_freed_memory()
    elif contender == "torch.compile":
        module.loss = torch.compile(module.loss)  # all of the step but `self.log`, on which Dynamo 2.13 crashes
    elif contender != "eager":
        transform = JitTransform(tune={"JitTransform": False, TUNED: True}.get(contender, contender))
        callbacks.append(transform)
        kept = ("plan", "trials", "speedup", "coverage", "graphs", "fallbacks")
        turns.details = lambda: {"report": {name: getattr(transform.report, name) for name in kept}}
        if contender == TUNED:
            turns.is_warm = lambda trainer: transform.report.plan is not None
    trainer = endless_trainer(*callbacks, accelerator=choose_accelerator("auto"), precision=precision)
    trainer.fit(module, torch.utils.data.DataLoader(Repeated([batch]), batch_size=None))


def measure(model: str, precision: str, names: list[str], single_plans: bool, rounds: int) -> dict[str, Result]:
    """The tuner goes first, so that it pays for every compile. The others may find its code in the cache."""
    with Arena(preload=["benchmarks.models", "lit_jit.jit.callback", "transformers.modeling_utils"]) as arena:
        others = [name for name in names if name != TUNED]
        if TUNED in names:
            report = arena.add(TUNED, partial(train, model, precision, TUNED), cache=model)["report"]
            others += [_LADDER["heap"], _LADDER["optimizer"]]
            others += [_LADDER["layout"]] if "channels_last" in report["plan"] else []
            timed = [trial["name"] for trial in report["trials"] if trial["seconds"]]
            others += [*timed, *_UNREFINED] if single_plans else []
        for name in dict.fromkeys(others):
            arena.add(name, partial(train, model, precision, name), cache=model)
        return arena.take_turns(rounds, seconds=0.3)


def figures(results: dict[str, Result]) -> dict[str, dict]:
    eager = results["eager"]
    found = {}
    for name, result in results.items():
        found[name] = {"speedup": result.speed_over(eager), "seconds": result.seconds, "turns": result.turns}
        found[name] |= {"report": result.details["report"]} if "report" in result.details else {}
    if TUNED in results:
        found[TUNED] |= _tuning_figures(results, found)
    return found


def _tuning_figures(results: dict[str, Result], found: dict[str, dict]) -> dict:
    tuned = results[TUNED]
    search = tuned.details["warm_up"]
    gains = {}
    speed = 1.0
    for part, name in _LADDER.items():
        is_used = part != "layout" or "channels_last" in tuned.details["report"]["plan"]
        gains[part] = found[name]["speedup"] / speed if is_used else 1.0
        speed *= gains[part]
    eager_seconds = results["eager"].seconds
    behind = max(sum(search) - len(search) * eager_seconds, 0)
    saving = eager_seconds * (1 - 1 / speed)
    return {
        "over": {name: tuned.speed_over(other) for name, other in results.items() if name != TUNED},
        "gains": gains,
        "search_steps": len(search),
        "compile_seconds": sum(trial["compile_seconds"] for trial in tuned.details["report"]["trials"]),
        "break_even_step": len(search) + math.ceil(behind / saving) if saving > 0 else None,
    }


def geometric_means(models: dict[str, dict[str, dict]]) -> dict[str, float]:
    names = [name for name in CONTENDERS if all(name in model for model in models.values())]
    return {name: statistics.geometric_mean(model[name]["speedup"] for model in models.values()) for name in names}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--single-plans", nargs="+", choices=list(MODELS), default=[], help="on these, also time each plan by its name"
    )
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-callback.json"))
    parser.add_argument("--precision", help="Lightning's name; by default fp32 on a CPU and mixed on a GPU")
    arguments = parser.parse_args(argv)
    accelerator = choose_accelerator("auto")
    precision = arguments.precision or ("32-true" if accelerator == "cpu" else choose_precision(accelerator))
    names = list(dict.fromkeys(["eager", *arguments.contenders]))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    models = {}
    for model in arguments.models:
        results = measure(model, precision, names, model in arguments.single_plans, arguments.rounds)
        models[model] = figures(results)
        print(model, {name: round(found["speedup"], 2) for name, found in models[model].items()}, flush=True)
        report = {
            "environment": environment(),
            "precision": precision,
            "models": models,
            "geometric_means": geometric_means(models),
        }
        arguments.out.write_text(json.dumps(report, indent=1))
    print("geometric mean", {name: round(mean, 2) for name, mean in report["geometric_means"].items()})
    callback_chart(report, arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
