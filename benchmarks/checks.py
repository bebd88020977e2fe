"""What the checks cost in time and memory, and whether they raise a false alarm. Each run has a process of its own.

python -m benchmarks.checks time [--models MODEL ...] [--precision PRECISION]
python -m benchmarks.checks memory
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch
from torch import nn

from benchmarks.models import MODELS, Regression, Residual
from benchmarks.turns import Repeated, endless_trainer
from lit_jit import JitConfig, JitTransform

_CHECKED = 8  # the step of the second round. Its neighbours are plain steps.
_PLAIN = (5, 6, 7, 9, 10)
_ROUNDS = 4  # in a run of that many steps
_RUN = 2000
_SHAPES = {"weights": (2048, 8), "activations": (128, 65536)}  # the width and the rows at which these dominate


class Figures(L.Callback):
    """The seconds and the peak memory of each step."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peaks: list[int] = []

    def on_train_batch_start(self, *args: object) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        self._start = time.perf_counter()

    def on_train_batch_end(self, *args: object) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.peaks.append(megabytes("VmHWM"))


def megabytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def train(module: L.LightningModule, batch: dict, *callbacks: L.Callback, **options: str) -> Figures:
    trainer = endless_trainer(figures := Figures(), *callbacks, max_steps=max(_PLAIN) + 1, **options)
    trainer.fit(module, torch.utils.data.DataLoader(Repeated([batch]), batch_size=None))
    return figures


def time_row(model: str, precision: str) -> str:
    torch.manual_seed(0)
    seconds = train(*MODELS[model](), transform := JitTransform(), precision=precision).seconds
    extra = seconds[_CHECKED] / statistics.median(seconds[step] for step in _PLAIN) - 1
    remarks = {remark for part in transform.report.modules for remark in part.remarks()}
    remarks = {remark for remark in remarks if "it is wrong" in remark or "checked" in remark}
    cells = [model, precision, str(transform.report.graphs), f"{extra:.1f}", f"{extra * _ROUNDS / _RUN:.2%}"]
    return f"| {' | '.join(cells)} | {'; '.join(remarks)} |"


class WithoutState(Regression):
    """Plain SGD keeps least, so a check's share is largest."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def memory_row(kind: str, selector: str) -> str:
    ctypes.CDLL(None).mallopt(-3, 2**16)  # each tensor is mapped by itself, so that the process holds only live ones
    width, rows = _SHAPES[kind]
    blocks = [Residual(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(4)]
    module = WithoutState(nn.Sequential(*blocks))
    batch = {"inputs": torch.randn(rows, width), "labels": torch.randn(rows, width)}
    peaks = train(module, batch, JitTransform(JitConfig(selector))).peaks
    module.zero_grad()
    tensors = sum(tensor.nbytes for tensor in (*module.parameters(), *batch.values())) // 2**20
    rest = megabytes("VmRSS") - tensors  # Python, torch and the compiler
    plain = statistics.median(peaks[step] for step in _PLAIN) - rest
    checked = peaks[_CHECKED] - rest
    return f"| {kind} | {selector!r} | {plain} | {checked} | {checked / plain:.2f} |"


def show(row: Callable[..., str], *arguments: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        print(pool.submit(row, *arguments).result(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--precision", default="32-true")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.models", "lit_jit.jit.tuning.tuner"])
    if arguments.what == "time":
        print(f"| Model | Precision | Graphs | A round, in steps | Share of {_RUN} steps | Alarms and remarks |")
        for model in arguments.models:
            show(time_row, model, arguments.precision)
        return
    print("| What dominates | Selector | A plain step, MB | A checked step, MB | Ratio |")
    for kind in _SHAPES:
        for selector in ("@blocks", ""):
            show(memory_row, kind, selector)


if __name__ == "__main__":
    main()
