"""A base class for callbacks that the Trainers of both `lightning.pytorch` and `pytorch_lightning` accept."""

import logging
import sys
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

# Both packages send their messages through this one variable, and importing either points it at its own logger.
_IMPORTED_BY_USER = not {"lightning.pytorch", "pytorch_lightning"}.isdisjoint(sys.modules)
_users_logger = rank_zero.log

import lightning.pytorch  # noqa: E402
import pytorch_lightning  # noqa: E402

_default_logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
rank_zero.log = _users_logger if _IMPORTED_BY_USER else _default_logger


if TYPE_CHECKING:  # the hooks of the two classes differ in nothing but their types' packages
    from lightning.pytorch import Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Each Trainer checks for its own package's class."""


def follow(trainer: object) -> None:
    """Does what the user's own `import pytorch_lightning` would have, had ours not come first."""
    if not _IMPORTED_BY_USER and isinstance(trainer, pytorch_lightning.Trainer) and rank_zero.log is _default_logger:
        rank_zero.log = logging.getLogger("pytorch_lightning.utilities.rank_zero")
