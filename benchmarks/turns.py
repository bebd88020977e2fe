"""Keeps each contender alive in its own process, and lets them train in short turns.

A shared machine's speed drifts within minutes. Contenders whose turns lie seconds apart see the same machine.
"""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import lightning as L
import torch

_LEAST_STEPS = 3  # in a turn


class Turns(L.Callback):
    """The contender's side. Put it first in the Trainer: a step lasts from one call of its hook to the next."""

    def __init__(self, pipe: Connection) -> None:
        self.is_warm: Callable[[L.Trainer], bool] = lambda trainer: trainer.global_step >= 5
        self.details: Callable[[], dict] = dict  # what the contender has to say once it is warm
        self._pipe = pipe
        self._seconds: list[float] = []
        self._turn_length: float | None = None
        self._step_start: float | None = None

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, *args: object) -> None:
        if module.device.type != "cpu":
            torch.accelerator.synchronize()
        if self._step_start is not None:
            self._seconds.append(time.perf_counter() - self._step_start)
        if self._turn_length is None:
            if self.is_warm(trainer):
                self._hand_over({"warm_up": self._seconds} | self.details())
        elif len(self._seconds) > _LEAST_STEPS and sum(self._seconds) >= self._turn_length:
            self._hand_over(statistics.median(self._seconds[1:]))  # the first step finds the caches cold
        self._step_start = time.perf_counter()

    def _hand_over(self, result: object) -> None:
        self._pipe.send(result)
        self._turn_length = self._pipe.recv()
        if self._turn_length is None:
            raise SystemExit
        self._seconds = []


@dataclass
class Result:
    details: dict
    turns: list[float] = field(default_factory=list)  # seconds a step

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def speed_over(self, other: "Result") -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True))


def take_turns(contenders: Mapping[str, Callable[[Turns], None]], rounds: int, seconds: float) -> dict[str, Result]:
    """Each contender is a picklable function that trains without end. It warms up alone, with empty compiler caches."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    processes = []
    results = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for number, (name, train) in enumerate(contenders.items()):
                pipes[name], theirs = context.Pipe()
                processes.append(context.Process(target=_serve, args=(train, theirs, f"{scratch}/{number}")))
                processes[-1].start()
                theirs.close()
                results[name] = Result(_receive(name, pipes[name]))
            for number in range(rounds):
                for name in list(pipes)[:: -1 if number % 2 else 1]:
                    pipes[name].send(seconds)
                    results[name].turns.append(_receive(name, pipes[name]))
        finally:
            for pipe in pipes.values():
                with suppress(OSError):
                    pipe.send(None)
            for process in processes:
                process.join(30)
                process.kill()
    return results


def _receive(name: str, pipe: Connection):
    message = pipe.recv()
    if isinstance(message, str):
        raise RuntimeError(f"{name} failed:\n{message}")
    return message


def _serve(train: Callable[[Turns], None], pipe: Connection, scratch: str) -> None:
    os.makedirs(scratch)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
    os.environ["TRITON_CACHE_DIR"] = f"{scratch}/triton"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    try:
        train(Turns(pipe))
    except Exception:
        pipe.send(traceback.format_exc())


def endless_trainer(*callbacks: L.Callback, **options: object) -> L.Trainer:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(callbacks=list(callbacks), **{"max_steps": 10**6, "devices": 1} | quiet | options)


class Repeated(torch.utils.data.IterableDataset):
    """Batches that are ready, so that no contender waits for data."""

    def __init__(self, batches: list) -> None:
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches
