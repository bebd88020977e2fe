"""Stands in for an object's attribute for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Writes to the instance directly, so that an nn.Module registers nothing and the class stays as it is."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


class _StandIn(partial):
    place: tuple[object, str]

    def __reduce__(self) -> tuple:
        return getattr, self.place


def wrapped(owner: object, name: str, wrapper: Callable[..., object]) -> AbstractContextManager[None]:
    """Calls of that method go to `wrapper`, with the method as the first argument.

    A copy or pickle of the owner gets the plain method. A spawned loader worker may be sent the whole Trainer.
    """
    stand_in = _StandIn(wrapper, getattr(owner, name))
    stand_in.place = (owner, name)
    return replaced(owner, name, stand_in)
