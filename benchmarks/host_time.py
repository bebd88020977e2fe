"""What the callback itself costs a step, on blocks so tiny that nearly all their time is the host's.

python -m benchmarks.host_time
"""

from functools import partial

import lightning as L
import torch
from torch import nn

from benchmarks.turns import Arena, Baton, Repeated, Turns, endless_trainer
from lit_jit import JitTransform
from lit_jit.jit.engine.coverage import CoverageMonitor

BLOCKS = 30


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * self.down(self.up(x).tanh())


class Tiny(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(8, 8), *(Block() for _ in range(BLOCKS)))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def train(contender: str, baton: Baton) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = Tiny()
    callbacks: list[L.Callback] = [Turns(baton)]
    if contender == "block.compile()":
        for block in module.model[1:]:
            block.compile()
    else:
        callbacks.append(JitTransform())
    if contender == "JitTransform(), measuring every step":
        CoverageMonitor._state = lambda self: object()
    # In a longer run, "@auto" would put blocks this small into one graph.
    endless_trainer(*callbacks, max_steps=10_000).fit(
        module, torch.utils.data.DataLoader(Repeated([torch.randn(4, 8)]), None)
    )


def main() -> None:
    names = ["block.compile()", "JitTransform()", "JitTransform(), measuring every step"]
    with Arena() as arena:
        for name in names:
            arena.add(name, partial(train, name), cache="shared")
        results = arena.take_turns(rounds=30, seconds=0.3)
    for name, result in results.items():
        ratio = results[names[0]].speed_over(result)
        print(f"{name}: {result.seconds * 1e3:.1f} ms a step, {ratio:.2f} times the time of {names[0]}")


if __name__ == "__main__":
    main()
