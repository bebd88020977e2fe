"""A run: its folder, its stage and its summary."""

import dataclasses
import json
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from lit_jit import formats
from lit_jit.atomic import write_text
from lit_jit.data.prompt_format import PromptFormat
from lit_jit.jit.report import JitReport
from lit_jit.lm.scoring import Prediction
from lit_jit.train import run_files
from lit_jit.train.run_files import read_json, write_json

# The recipe's name and flat settings, while the command line runs one.
recipe_config: ContextVar[dict | None] = ContextVar("recipe_config", default=None)

_NOTHING_TRAINED = {"steps": 0, "examples": 0, "train_seconds": 0.0, "examples_per_second": None}
_EMPTY_SUMMARY: dict = _NOTHING_TRAINED | {"before": None, "after": None}


class Stage(StrEnum):
    """Which of `finetune`'s Trainer calls is under way. The summary keeps scores under the first and the last."""

    BEFORE = "before"
    FIT = "fit"
    AFTER = "after"


@dataclass
class Run:
    """Only rank zero calls the methods that write."""

    folder: Path
    config: dict  # for config.json
    stages: list[Stage]
    resumed_steps: int | None  # the logger's count in the checkpoint; None for a new run
    exports_after: Stage
    export_dtype: str | None
    stage: Stage | None = None

    @property
    def checkpoint_folder(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def is_in_first_stage(self) -> bool:
        return self.stage is self.stages[0]

    @property
    def is_in_last_stage(self) -> bool:
        return self.stage is self.stages[-1]

    def summary(self) -> dict:
        """From the file, because a spawned rank may have written it."""
        path = self.folder / "summary.json"
        return read_json(path, formats.SUMMARY) if path.exists() else {}

    def best_checkpoint(self) -> Path | None:
        name = self.summary().get("best_checkpoint")
        return self.checkpoint_folder / name if name else None

    def begin(self, resolved: formats.Settings, prompt_format: PromptFormat | None, report: JitReport) -> None:
        trained_as = dataclasses.asdict(prompt_format) if prompt_format else None
        found: dict = {"resolved": resolved, "prompt_format": trained_as}
        if run_files.has_unmarked_export(self.folder):
            found[formats.UNMARKED_EXPORT_KEY] = True
        write_json(self.folder / "config.json", self.config | found, formats.CONFIG)
        self.update_summary(_EMPTY_SUMMARY if self.resumed_steps is None else {"after": None}, report)

    def update_summary(self, values: dict, report: JitReport) -> None:
        summary = _EMPTY_SUMMARY | self.summary() | values
        current = report.to_dict()
        # A spawned process, or a resumed run with nothing left to do, has seen less than the report on file.
        has_trained = "steps" in values and report.steps
        if "jit" not in summary or has_trained or _work_seen(current) >= _work_seen(summary["jit"]):
            summary["jit"] = current
        write_json(self.folder / "summary.json", summary, formats.SUMMARY)

    def write_predictions(self, predictions: list[Prediction]) -> None:
        write_text(self.folder / "predictions.jsonl", "".join(json.dumps(line) + "\n" for line in predictions))


def _work_seen(report: dict) -> tuple[int, int]:
    return report.get("steps", 0), report["graphs"]  # the reports of 0.2.0 have no steps
