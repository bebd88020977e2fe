"""What was really compiled, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict


@dataclass
class ModuleReport:
    """One module, or several equal ones that share their graphs.

    Attributes:
        kind: The module's class.
        backend: The compiler's name.
        calls: The number of calls, by module path.
        eager_calls: Those of them in which no compiled graph ran.
        graphs: Graphs that the backend compiled.
        graph_breaks: The reason and the place of each.
        recompiles: The cause of each.
        fallbacks: Each reason for which compiled code gave way to eager code.
        compile_seconds: The time spent on compiling it.
        notes: Other remarks.
        details: The backend's own figures.
        verify: With `verify=True`, the result of the comparison and both times.
    """

    kind: str
    backend: str
    calls: dict[str, int] = field(default_factory=dict)
    eager_calls: int = 0
    graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    compile_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    verify: dict[str, Any] | None = None

    @property
    def label(self) -> str:
        first = next(iter(self.calls), self.kind)
        if len(self.calls) < 2:
            return f"{first} ({self.kind})"
        return f"{first}, ... ({len(self.calls)} x {self.kind})"

    def remarks(self) -> list[str]:
        remarks = [f"graph break: {text}" for text in self.graph_breaks]
        remarks += [f"recompile: {text}" for text in self.recompiles]
        remarks += [f"fallback: {text}" for text in self.fallbacks]
        if idle := [name for name, count in self.calls.items() if not count]:
            remarks.append(
                f"selected but never called: {', '.join(idle)}. "
                "Call module(x), or set module_selector='@step'; module.forward(x) and other methods bypass compiling."
            )
        if self.verify:
            remarks.append(f"verify: {self.verify['result']}")
        return remarks + self.notes + [f"{key}: {value}" for key, value in self.details.items()]


@dataclass
class EagerPart:
    """A part of the training step that no graph covers.

    Attributes:
        name: A module's path, or the step's own code.
        share: Its share of the step, measured as `coverage` is.
        advice: The setting that would take it in, or why it stays eager.
    """

    name: str
    share: float
    advice: str


class TrialReport(TypedDict):
    """One plan that the tuner tried, as a dict.

    Attributes:
        name: The plan's name.
        seconds: The time of a step, or None if the plan was dropped before it had been timed.
        compile_seconds: The time spent on compiling and checking it.
        outcome: Such as "chosen", "slower" or why it was dropped.
    """

    name: str
    seconds: float | None
    compile_seconds: float
    outcome: str


@dataclass
class JitReport:
    """What really compiled, on this rank.

    Attributes:
        modules: The detail for each set of equal modules, and for each compiled step.
        graphs: Graphs that a backend compiled, over all modules.
        graph_breaks: The number of graph breaks.
        recompiles: The number of recompiles.
        fallbacks: The number of reasons for which compiled code gave way to eager code.
        compile_seconds: The time spent on compiling.
        notes: Remarks on the run as a whole.
        steps: Training batches seen.
        compiled_steps: Those in which a compiled graph ran.
        coverage: The share of a training batch's matmul, convolution and attention FLOPs that ran in compiled graphs,
            from 0 to 1. Where it has no such FLOPs, the share of the parameters. It is 0 until a batch has trained.
        left_eager: The largest parts of the rest.
        plan: With `tune`, the name of the plan in use. It is None until the choice is made.
        trials: Each plan that this run tried.
        not_tried: For each option that the search left out, its name and the reason.
        speedup: The chosen plan's speed over the user's own eager step, where that was measured.
        time: Seconds of the latest fit so far, which add up to the whole: "step", "optimizer", "data", "validation",
            "checkpoints", "logging", "compiling" and "other".
        fit_speedup: The time that this fit would have taken without the callback over its real time, search included.
            It is an estimate from `speedup`, and None where that is.
        advice: Once training has ended, what would shorten each large part of `time`.
    """

    modules: list[ModuleReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    compiled_steps: int = 0
    coverage: float = 0.0
    left_eager: list[EagerPart] = field(default_factory=list)
    plan: str | None = None
    trials: list[TrialReport] = field(default_factory=list)
    speedup: float | None = None
    not_tried: dict[str, str] = field(default_factory=dict)
    time: dict[str, float] = field(default_factory=dict, compare=False)
    fit_speedup: float | None = None
    advice: list[str] = field(default_factory=list, compare=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(JitReport()) | state)  # a report that an earlier release pickled lacks some fields

    @property
    def graphs(self) -> int:
        return sum(module.graphs for module in self.modules)

    @property
    def graph_breaks(self) -> int:
        return sum(len(module.graph_breaks) for module in self.modules)

    @property
    def recompiles(self) -> int:
        return sum(len(module.recompiles) for module in self.modules)

    @property
    def fallbacks(self) -> int:
        return sum(len(module.fallbacks) for module in self.modules)

    @property
    def compile_seconds(self) -> float:
        return sum(module.compile_seconds for module in self.modules)

    def to_dict(self) -> dict[str, Any]:
        """All of the report as JSON values. `str(report)` gives the table that a run prints."""
        modules = [
            asdict(module) | {"never_called": [name for name, count in module.calls.items() if not count]}
            for module in self.modules
        ]
        details = {"modules": modules, "left_eager": [asdict(part) for part in self.left_eager]}
        tuning = {"plan": self.plan, "trials": [dict(trial) for trial in self.trials], "speedup": self.speedup}
        remarks = {"not_tried": dict(self.not_tried), "notes": list(self.notes), "verify": _payback(self)}
        whole_fit = {"time": dict(self.time), "fit_speedup": self.fit_speedup, "advice": list(self.advice)}
        return totals(self) | details | tuning | remarks | whole_fit

    def __str__(self) -> str:
        return "\n".join([*_gain_lines(self), plan_table(self), *_time_lines(self.time), *self.advice])


def plan_table(report: JitReport) -> str:
    """What runs and why, without the fit's time."""
    width = max([len(module.label) for module in report.modules] + [6])
    lines = [headline(report)]
    if report.modules:
        lines.append(f"{'module':{width}}  backend      graphs  breaks  recompiles  fallbacks  seconds")
    for module in report.modules:
        lines += _module_lines(module, width)
    if payback := _payback(report):
        step = payback["break_even_step"]
        pays = "never pays for itself" if step is None else f"pays for itself at step {step}"
        lines.append(f"The compiled modules run at {payback['speedup']:.2f}x eager speed; compiling {pays}.")
    return "\n".join(lines + _trial_lines(report.trials) + report.notes)


def _payback(report: JitReport) -> dict[str, Any] | None:
    timed = [module.verify for module in report.modules if module.verify and "calls_per_step" in module.verify]
    eager = sum(check["eager_seconds"] * check["calls_per_step"] for check in timed)
    compiled = sum(check["compiled_seconds"] * check["calls_per_step"] for check in timed)
    if not compiled:
        return None
    step = math.ceil(report.compile_seconds / (eager - compiled)) if eager > compiled else None
    return {"speedup": eager / compiled, "break_even_step": step}


def _gain_lines(report: JitReport) -> list[str]:
    if report.fit_speedup is None:
        return []
    seconds = sum(report.time.values())
    times = f"{seconds:.1f} s in place of {seconds * report.fit_speedup:.1f}"
    return [f"JitTransform: the whole fit ran at about {report.fit_speedup:.2f} times eager's speed, in {times}."]


def _time_lines(time: dict[str, float]) -> list[str]:
    total = sum(time.values())
    if not total:
        return []
    columns = [("time", "seconds", "share")]
    columns += [(part, f"{seconds:.1f}", f"{seconds / total:.0%}") for part, seconds in time.items()]
    widths = [max(map(len, column)) for column in columns]
    rows = [[cell.rjust(width) for cell, width in zip(row, widths, strict=True)] for row in zip(*columns, strict=True)]
    return ["  ".join([row[0].strip().ljust(widths[0]), *row[1:]]) for row in rows]


def _module_lines(module: ModuleReport, label_width: int) -> list[str]:
    cells = [
        module.label.ljust(label_width),
        f"{module.backend:11}",
        f"{module.graphs:6}",
        f"{len(module.graph_breaks):6}",
        f"{len(module.recompiles):10}",
        f"{len(module.fallbacks):9}",
        f"{module.compile_seconds:7.1f}",
    ]
    remarks = module.remarks()
    if len(remarks) > 10:
        remarks[5:-4] = [f"... and {len(remarks) - 9} more in report.to_dict()"]
    return ["  ".join(cells), *(f"  - {remark}" for remark in remarks)]


def _trial_lines(trials: list[TrialReport]) -> list[str]:
    if not trials:
        return []
    width = max(len(trial["name"]) for trial in trials)
    lines = [f"{'plan':{width}}  ms a step  compile s  outcome"]
    for trial in trials:
        time = "" if trial["seconds"] is None else f"{trial['seconds'] * 1e3:.1f}"
        lines.append(f"{trial['name']:{width}}  {time:>9}  {trial['compile_seconds']:9.1f}  {trial['outcome']}")
    return lines


def totals(report: JitReport) -> dict[str, float]:
    names = "graphs graph_breaks recompiles fallbacks compile_seconds steps compiled_steps coverage"
    return {name: getattr(report, name) for name in names.split()}


def logged_values(report: JitReport) -> dict[str, float]:
    values = totals(report) | {f"time/{part}": seconds for part, seconds in report.time.items()}
    values |= {} if report.fit_speedup is None else {"fit_speedup": report.fit_speedup}
    return {f"jit/{name}": float(value) for name, value in values.items()}


def headline(report: JitReport) -> str:
    if report.plan is not None and not report.modules:
        return f"JitTransform: the plan is '{report.plan}', which compiles nothing."
    modules = sum(len(module.calls) for module in report.modules if module.graphs)
    line = (
        f"JitTransform: {report.graphs} graph(s) for {modules} module(s) in {report.compile_seconds:.1f} s; "
        f"{report.graph_breaks} break(s), {report.recompiles} recompile(s), {report.fallbacks} fallback(s)."
    )
    if report.steps:
        line += f" {report.compiled_steps} of {report.steps} step(s) compiled; coverage {report.coverage:.0%}."
    return f"{line} {left_eager_text(report)}".strip()


def left_eager_text(report: JitReport) -> str:
    parts = [f"{part.name}, {part.share:.0%} ({part.advice})" for part in report.left_eager]
    return f"Left eager: {'; '.join(parts)}." if parts else ""
