"""SIGTERM and Ctrl-C end a run with 128 plus the signal's number, at whichever stage they come."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]


def set_handler(number: int, handler: Handler | int | None) -> Handler | int | None:
    """Returns the one before. Only the main thread gets signals, so any other leaves them alone."""
    if threading.current_thread() is not threading.main_thread():
        return None
    return signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def exit_statuses(on_sigterm: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Left to itself, Lightning exits with 0 on SIGTERM and with 1 on Ctrl-C."""

    def exit_now(number: int, frame: FrameType | None) -> None:
        on_sigterm()
        if callable(earlier):
            earlier(number, frame)
        raise SystemExit(128 + number)

    on_interrupt = signal.getsignal(signal.SIGINT)
    earlier = set_handler(signal.SIGTERM, exit_now)
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise SystemExit(128 + signal.SIGINT) from None
        raise
    finally:
        set_handler(signal.SIGTERM, earlier)
        set_handler(signal.SIGINT, on_interrupt)  # Lightning leaves it ignored after one
