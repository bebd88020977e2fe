"""Stands in for hooks of the user's module and datamodule during a run, and puts theirs back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_jit.jit.swap import replaced


@contextmanager
def as_one_fit(*owners: Any) -> Iterator[None]:
    """Scoring, training and scoring are three Trainer calls, and each would run the set-up hooks again.

    A hook that is written for one `fit` would then rebuild the trained model, draw another validation split, or not
    know the stage. So each runs once, as for "fit".
    """
    with ExitStack() as teardowns, ExitStack() as stack:
        for owner in owners:
            done: set[str] = set()
            for name in ("setup", "configure_model"):
                if hasattr(owner, name) and is_overridden(name, owner):
                    stack.enter_context(replaced(owner, name, partial(_once, name, getattr(owner, name), done)))
            if is_overridden("teardown", owner):
                stack.enter_context(replaced(owner, "teardown", _nothing))
                teardowns.callback(_teardown, owner, done)
        yield


def _once(name: str, hook: Callable[..., None], done: set[str], **stage: str) -> None:
    if name not in done:
        done.add(name)
        hook(**dict.fromkeys(stage, "fit"))


def _nothing(stage: str) -> None:
    pass


def _teardown(owner: Any, done: set[str]) -> None:
    if "setup" in done or not is_overridden("setup", owner):  # a spawned rank's setup is gone with its process
        owner.teardown(stage="fit")
