"""Answers for a batch's examples, and the totals of an evaluation."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import torch
from transformers import PreTrainedModel

from lit_jit.data.batch import Record
from lit_jit.data.layouts import scoring_of
from lit_jit.data.layouts.base import Metric
from lit_jit.data.vocabulary import Vocabulary
from lit_jit.lm.attention.choice import default_kernel
from lit_jit.lm.averaging import Sums
from lit_jit.lm.generate import generate
from lit_jit.lm.internals import takes_attention_functions
from lit_jit.lm.limits import max_length, rotary_thresholds
from lit_jit.lm.objectives import Loss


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
    """One rank's part of an evaluation."""

    sums: Sums = field(default_factory=Sums)
    examples: int = 0
    scores: list[dict[str, float]] = field(default_factory=list)
    predictions: list[Prediction] = field(default_factory=list)
    unanswered: list[Record] = field(default_factory=list)  # a few of those that no metric asks for

    def add_batch(self, loss: Loss, examples: int) -> None:
        self.sums.add(loss, torch.float64)
        self.examples += examples

    def add_prediction(self, record: Record, prediction: str, metrics: Mapping[str, Metric]) -> None:
        answers = record["answers"]
        self.predictions.append(Prediction(id=record["id"], prediction=prediction, answers=answers))
        self.scores.append({name: float(metric(prediction, answers)) for name, metric in metrics.items()})

    def totals(self, ranks: int) -> Evaluation:
        self.sums.values = {name: value.cpu() for name, value in self.sums.values.items()}
        parts = [self] * ranks
        if ranks > 1:
            with torch.inference_mode(False):  # gloo writes into its buffers from another thread
                torch.distributed.all_gather_object(parts, self)
        scores = [score for part in parts for score in part.scores]
        means = {}
        for name in dict.fromkeys(name for score in scores for name in score):
            values = [score[name] for score in scores if name in score]  # layouts have metrics of their own
            means[name] = sum(values) / len(values)
        weight = sum(part.sums.weight for part in parts)
        for name in self.sums.values if weight else ():
            means[name] = sum(float(part.sums.values[name]) for part in parts) / weight
        means["examples"] = sum(part.examples for part in parts)
        return Evaluation(means, [prediction for part in parts for prediction in part.predictions])


@dataclass(frozen=True)
class Answerer:
    model: PreTrainedModel
    vocabulary: Vocabulary
    can_share: bool  # this model's generation can keep several examples in one cache
    max_new_tokens: int | None  # the user's
    longest_answer: int = 0  # in the data
    more_stops: Collection[int] = ()

    def answer(self, records: list[Record]) -> list[str]:
        model = self.model
        scorings = [scoring_of(record["layout"]) for record in records]
        prompts = [record["prompt"] for record in records]
        wanted = [self.max_new_tokens or max(scoring.max_new_tokens, self.longest_answer) for scoring in scorings]
        limit = max_length(model.config) or sys.maxsize
        budgets = [max(min(count, limit - len(prompt)), 1) for count, prompt in zip(wanted, prompts, strict=True)]
        own_stops = (record["stop"] for record in records if record["stop"] is not None)
        stops = {self.vocabulary.eos, *self.more_stops, *own_stops}
        has_thresholds = bool(rotary_thresholds(model.config))
        kernel = default_kernel(model.device) if self.can_share and not has_thresholds else None
        # Left padding is not exact for every architecture, nor next to a length at which the model changes.
        may_pad = takes_attention_functions(model) and not has_thresholds and min(budgets) == max(wanted)
        generated = generate(model, prompts, budgets, stops, kernel, may_pad)
        return [
            scoring.to_prediction(self.vocabulary.decode(ids).strip(), record["answers"])
            for scoring, ids, record in zip(scorings, generated, records, strict=True)
        ]
