"""One rank's part of an evaluation, and the totals over all ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import torch
from torch import Tensor

from lit_jit.data.batch import Record
from lit_jit.data.layouts.base import Metric
from lit_jit.lm.loss import Loss
from lit_jit.lm.objectives import Amount


class Prediction(TypedDict):
    id: str
    prediction: str
    answers: list[str]


@dataclass(frozen=True)
class Evaluation:
    """Over all ranks, with each example counted once."""

    scores: dict[str, float] = field(default_factory=dict)  # each metric's mean, "loss" and "examples"
    predictions: list[Prediction] = field(default_factory=list)


@dataclass
class Tally:
    examples: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # of the loss and the objective's metrics
    weights: dict[str, float] = field(default_factory=dict)  # of each sum
    scores: list[dict[str, float]] = field(default_factory=list)
    predictions: list[Prediction] = field(default_factory=list)
    # Added up on the host at the end: a long sum needs float64, which Apple's GPUs lack.
    _on_device: dict[str, list[tuple[Tensor, Amount]]] = field(default_factory=dict)

    def add_batch(self, loss: Loss, examples: int, source: str | None) -> None:
        of_source = {} if source is None else {f"loss/{source}": loss.total}
        for name, value in ({"loss": loss.total} | of_source | loss.metrics).items():
            self._on_device.setdefault(name, []).append((value.detach(), loss.weight))
        self.examples += examples

    def add_prediction(self, record: Record, prediction: str, metrics: Mapping[str, Metric]) -> None:
        answers = record["answers"]
        self.predictions.append(Prediction(id=record["id"], prediction=prediction, answers=answers))
        self.scores.append({name: float(metric(prediction, answers)) for name, metric in metrics.items()})

    def totals(self, ranks: int) -> Evaluation:
        for name, batches in self._on_device.items():
            self.sums[name] = sum(torch.stack([value for value, _ in batches]).tolist())
            self.weights[name] = sum(float(weight) for _, weight in batches)
        self._on_device = {}
        parts = [self] * ranks
        if ranks > 1:
            with torch.inference_mode(False):  # gloo writes into its buffers from another thread
                torch.distributed.all_gather_object(parts, self)
        scores = [score for part in parts for score in part.scores]
        means = {}
        for name in dict.fromkeys(name for score in scores for name in score):
            values = [score[name] for score in scores if name in score]  # layouts have metrics of their own
            means[name] = sum(values) / len(values)
        for name in sorted({name for part in parts for name in part.sums}):  # a rank may have missed a source
            if weight := sum(part.weights.get(name, 0.0) for part in parts):
                means[name] = sum(part.sums.get(name, 0.0) for part in parts) / weight
        means["examples"] = sum(part.examples for part in parts)
        return Evaluation(means, [prediction for part in parts for prediction in part.predictions])
