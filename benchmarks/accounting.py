"""What keeping `report.time` adds to a step, on a model so tiny that the difference shows.

python -m benchmarks.accounting
"""

import statistics
from functools import partial

import lightning as L
import torch

from benchmarks.turns import Arena, Baton, Repeated, Turns, endless_trainer
from lit_jit import JitConfig, JitTransform
from lit_jit.jit import callback

_STEP_SECONDS = 0.005
_COPIES = 3  # of each contender, since two equal processes differ by a little


class Tiny(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = torch.nn.Linear(8, 8)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = self.model(x).square().mean()
        self.log("loss", loss, prog_bar=True, batch_size=4)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def train(keeps_time: bool, baton: Baton) -> None:
    torch.set_num_threads(1)
    if not keeps_time:
        callback.Timekeeper = lambda *arguments: None
    trainer = endless_trainer(Turns(baton), JitTransform(JitConfig(use_torch=False)))
    trainer.fit(Tiny(), torch.utils.data.DataLoader(Repeated([torch.randn(4, 8)]), None))


def main() -> None:
    with Arena() as arena:
        for copy in range(_COPIES):
            arena.add(f"without {copy}", partial(train, False))
            arena.add(f"with {copy}", partial(train, True))
        results = arena.take_turns(rounds=30, seconds=0.1)
    without, within = (
        statistics.median(results[f"{name} {copy}"].seconds for copy in range(_COPIES)) for name in ("without", "with")
    )
    added = within - without
    print(f"A step takes {without * 1e6:.0f} microseconds without accounting, and {within * 1e6:.0f} with it.")
    print(f"That adds {added / _STEP_SECONDS:.2%} to a step of {_STEP_SECONDS * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
