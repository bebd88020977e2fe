"""The part of a plan that needs no compiler."""

from contextlib import AbstractContextManager, nullcontext

from lightning.pytorch import Trainer

from lit_jit.heap import keep_freed_memory


class Aid:
    """Acts only while a training batch runs, so that other code finds the model and optimizer as the user made them."""

    def __init__(self, trainer: Trainer) -> None:
        self.fault: str | None = None  # why it has stood down

    def applied(self, batch: object) -> AbstractContextManager[object]:
        return nullcontext()

    def leave(self) -> None:
        """Undoes whatever had to last from one batch to the next."""


class KeptHeap(Aid):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        keep_freed_memory()
