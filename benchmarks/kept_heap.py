"""The peak memory of runs whose steps each leave a small tensor behind, which fragments a heap that is kept.

python -m benchmarks.kept_heap [STEPS]
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import torch
from torch import Tensor, nn

from benchmarks.checks import megabytes
from benchmarks.turns import endless_trainer
from lit_jit import JitConfig, JitTransform
from lit_jit.train.hardware import HeapWatch, tune_process

_WIDTH = 640


class KeepsItsLosses(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))
        self.losses: list[Tensor] = []

    def training_step(self, rows: int) -> Tensor:
        loss = (self.model(torch.ones(rows, 4)) - 1).square().mean()
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def run(contender: str, rows: list[int]) -> str:
    torch.set_num_threads(1)  # two runs share the machine
    start = megabytes("VmRSS")
    callbacks: list[L.Callback] = []
    if contender == "tune=True":
        callbacks.append(transform := JitTransform(JitConfig(use_torch=False), tune=True))
    elif contender == "recipes":
        tune_process()
        callbacks.append(HeapWatch())
    trainer = endless_trainer(*callbacks, max_steps=len(rows))
    trainer.fit(KeepsItsLosses(), torch.utils.data.DataLoader(rows, batch_size=None))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024 - start
    plan = f" ({transform.report.plan})" if contender == "tune=True" else ""
    return f"{peak} MB{plan}"


def main() -> None:
    steps = int(sys.argv[1]) if sys.argv[1:] else 1000
    batches = {"fixed": [14_000] * steps, "growing": [14_000 + 6_000 * step // steps for step in range(steps)]}
    contenders = ("eager", "tune=True", "recipes")
    multiprocessing.set_forkserver_preload(["benchmarks.checks", "lit_jit.jit.tuning.tuner", "lit_jit.train.hardware"])
    print(f"| Batches | {' | '.join(contenders)} |")
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        runs = {name: [pool.submit(run, contender, rows) for contender in contenders] for name, rows in batches.items()}
        for name, cells in runs.items():
            print(f"| {name} | {' | '.join(cell.result() for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
