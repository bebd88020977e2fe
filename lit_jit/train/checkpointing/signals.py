"""Lets SIGTERM and Ctrl-C wait for the end of a step, so that the run can save first."""

import signal
import threading
from collections.abc import Callable
from types import FrameType


class DeferredSignals:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._earlier_handlers: dict[int, Callable | int | None] = {}

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._on_signal)

    def stop(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._earlier_handlers = {}

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number
