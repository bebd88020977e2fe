"""What `loader workers` gives a whole fit whose step only sleeps, as a host does while a GPU works.

python -m benchmarks.workers [--rounds ROUNDS]
"""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.projects import images
from benchmarks.turns import endless_trainer
from lit_jit import JitConfig, JitTransform

_EPOCHS = 4
_BATCH = 64


class Sleeper(L.LightningModule):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seconds = seconds

    def training_step(self, batch: object) -> torch.Tensor:
        time.sleep(self.seconds)
        return self.weight.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Remote(Dataset):
    """Each example takes a millisecond to arrive."""

    def __len__(self) -> int:
        return 100 * _BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.001)
        return torch.full((3, 32, 32), float(index))


def fit(dataset: Dataset, step_seconds: float, callbacks: list[JitTransform]) -> float:
    start = time.perf_counter()
    trainer = endless_trainer(*callbacks, max_epochs=_EPOCHS, accelerator="cpu")
    trainer.fit(Sleeper(step_seconds), DataLoader(dataset, _BATCH, shuffle=True))
    return time.perf_counter() - start


def compare(name: str, dataset: Dataset, step_seconds: float, rounds: int) -> None:
    ratios = []
    for _ in range(rounds):
        transform = JitTransform(JitConfig(use_torch=False), tune=True, allow=["loader workers"])
        ratios.append(fit(dataset, step_seconds, []) / fit(dataset, step_seconds, [transform]))
    figures = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"{name}, a step of {step_seconds * 1e3:.0f} ms: {figures} times eager's speed.", *transform.report.notes)


def seconds_for_a_batch(dataset: Dataset) -> float:
    loader = DataLoader(dataset, _BATCH)
    start = time.perf_counter()
    batches = sum(1 for _ in loader)
    return (time.perf_counter() - start) / batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        images.write_data(Path(folder))
        files = images.ImageFiles(Path(folder, "train"), augment=True)
        compare("Decoding images", files, seconds_for_a_batch(files), rounds)
    compare("Waiting for storage", Remote(), 0.01, rounds)


if __name__ == "__main__":
    main()
