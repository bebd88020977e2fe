"""Scores of generated answers, and their totals over an evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.text import squad

from lit_jit.data.examples import UNANSWERABLE

Metric = Callable[[str, list[str]], float]


def _official(name: str, prediction: str, golds: list[str]) -> float:
    target = {"id": "", "answers": {"text": golds, "answer_start": []}}
    return float(squad({"id": "", "prediction_text": prediction}, target)[name])  # type: ignore[arg-type]


def _is_among(text: str, others: list[str]) -> bool:
    """Equal to one of them but for case, punctuation and articles."""
    return bool(others) and _official("exact_match", text, others) > 0


def _score(name: str, prediction: str, answers: list[str]) -> float:
    """As in the official v2 script, a question with no usable answer expects the empty one."""
    return _official(name, prediction, [answer for answer in answers if not _is_among(answer, [""])] or [""])


SQUAD_METRICS: dict[str, Metric] = {name: partial(_score, name) for name in ("exact_match", "f1")}


def squad_prediction(text: str, answers: list[str]) -> str:
    """The official scripts spell "no answer" as the empty string."""
    declined = _is_among(UNANSWERABLE, [text]) and not _is_among(UNANSWERABLE, answers)
    return "" if declined else text


@dataclass
class Tally:
    """One rank's part of an evaluation."""

    loss: Tensor | float = 0.0
    weight: float = 0.0
    examples: int = 0
    scores: list[dict[str, float]] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)

    def add(self, record: dict[str, Any], prediction: str, metrics: Mapping[str, Metric]) -> None:
        self.predictions.append({"id": record["id"], "prediction": prediction, "answers": record["answers"]})
        self.scores.append({name: float(metric(prediction, record["answers"])) for name, metric in metrics.items()})

    def totals(self, ranks: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Means over all ranks, in which each example counts once, and all predictions."""
        self.loss = float(self.loss)
        parts = [self] * ranks
        if ranks > 1:
            with torch.inference_mode(False):  # gloo writes into its buffers from another thread
                torch.distributed.all_gather_object(parts, self)
        scores = [score for part in parts for score in part.scores]
        means = {name: sum(score[name] for score in scores) / len(scores) for name in (scores[0] if scores else ())}
        if weight := sum(part.weight for part in parts):
            means["loss"] = float(sum(part.loss for part in parts)) / weight
        predictions = [prediction for part in parts for prediction in part.predictions]
        return means | {"examples": sum(part.examples for part in parts)}, predictions
