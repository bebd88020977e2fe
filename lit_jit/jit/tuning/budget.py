"""Whether a trial is worth its price."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from lit_jit.jit import select
from lit_jit.jit.config import JitConfig

# Of the time that the rest of the run takes. A plan that wins usually gains more, and one that loses costs no more.
_SHARE = 0.12
# However long the run is, trials after the first compile stop at the larger of these.
_MOST_SECONDS = 200
_MOST_STEPS = 500
_CHECK_STEPS = 4
# Inductor on two cores, with empty caches. Each compile then corrects the guess for the next.
_FIXED_SECONDS = 5
_LAYER_SECONDS = 0.7
_WITHOUT_CODEGEN = 0.1


@dataclass(frozen=True)
class Guesses:
    """Seconds that a compile may take."""

    blocks: float
    whole_step: float


def guess_compile_seconds(pl_module: nn.Module, configs: Sequence[JitConfig]) -> Guesses:
    try:
        blocks = [module for _, module in select.select(pl_module, "@blocks")]
    except select.NothingToCompile:
        blocks = []
    distinct = {select.structure(block): block for block in blocks}.values()
    is_light = all(config.torch_kwargs.get("backend") in ("eager", "aot_eager") for config in configs)
    scale = _WITHOUT_CODEGEN if is_light else 1
    return Guesses(
        blocks=scale * (_FIXED_SECONDS * len(distinct) + _LAYER_SECONDS * sum(map(_layers, distinct))),
        whole_step=scale * (_FIXED_SECONDS + _LAYER_SECONDS * _layers(pl_module)),
    )


def _layers(module: nn.Module) -> int:
    return sum(not select.has_layers(part) for part in module.modules())


class Budget:
    def __init__(self) -> None:
        self.spent = 0.0  # on compiling
        self._correction = 1.0

    def pay(self, guessed: float, seconds: float) -> None:
        self.spent += seconds
        if guessed and seconds:
            self._correction = seconds / guessed

    def can_repay(self, guessed: float, step_seconds: float, steps_left: float) -> bool:
        price = self._correction * guessed + _CHECK_STEPS * step_seconds
        return self.spent + price <= _SHARE * steps_left * step_seconds

    def has_room(self, guessed: float, step_seconds: float) -> bool:
        limit = max(_MOST_SECONDS, _MOST_STEPS * step_seconds)
        return not self.spent or self.spent + self._correction * guessed <= limit
