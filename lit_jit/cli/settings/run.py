"""Where a run goes and how long it lasts."""

from dataclasses import dataclass

from lit_jit.cli.settings.base import setting
from lit_jit.train.errors import RunError


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    out: str | None = setting(None, "the run folder")
    resume: bool = setting(False, "go on from the newest checkpoint in the run folder")
    epochs: int | None = setting(None, "passes over the data; 0 only scores")
    max_steps: int | None = setting(None, "optimizer steps, in place of epochs")
    seed: int = setting(0, "for the held-out examples, the order, dropout and new adapters")

    def __post_init__(self) -> None:
        if self.epochs is not None and self.max_steps is not None:
            raise RunError("epochs and max_steps are both set. Keep one.")
        if min(self.epochs or 0, self.max_steps or 0) < 0:
            raise RunError("epochs and max_steps cannot be negative. Use 0 to score without training.")

    def trainer_arguments(self) -> dict[str, int]:
        if self.max_steps is not None:
            return {"max_epochs": -1, "max_steps": self.max_steps}
        return {"max_epochs": 1 if self.epochs is None else self.epochs, "max_steps": -1}
