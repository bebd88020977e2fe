"""Watches the backward passes of a real step."""

import traceback
from contextlib import AbstractContextManager

from lit_jit.jit.compat import internals, places


class BackwardWatcher:
    """Finds out whether a step asks for gradients that can be differentiated again.

    Attributes:
        second_order_at: The user's file and line that first did, if any has.
    """

    def __init__(self) -> None:
        self.second_order_at: str | None = None

    def watching(self) -> AbstractContextManager[None]:
        return internals.before_each_backward(self._note)

    def _note(self, create_graph: bool) -> None:
        if create_graph and self.second_order_at is None:
            stack = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
            self.second_order_at = places.users_line(stack) or "an unknown line"
