"""Lets whole fits take turns of about a second, so that they all see the same machine.

Each fit is a process group of its own. It stops itself, workers and all, after each equal share of its steps.
"""

import math
import multiprocessing
import os
import pty
import signal
import subprocess
import termios
import threading
import time
from contextlib import suppress

import lightning as L
import torch

_TURNS = 60
_real_clock = time.perf_counter


class Pauses(L.Callback):
    """It stops `time.perf_counter` during pauses, also in workers. Build it before importing lit_jit."""

    def __init__(self) -> None:
        self._times = multiprocessing.RawArray("d", [math.inf, 0.0])  # the start of this pause, and all before it
        time.perf_counter = lambda times=self._times: min(_real_clock(), times[0]) - times[1]

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, *args: object) -> None:
        if trainer.global_step % math.ceil(trainer.num_training_batches * trainer.max_epochs / _TURNS):
            return
        if module.device.type != "cpu":
            torch.accelerator.synchronize()
        start = self._times[0] = _real_clock()
        os.killpg(0, signal.SIGSTOP)
        self._times[:] = [math.inf, self._times[1] + _real_clock() - start]


class Runner:
    """A command on a terminal of its own, so that the progress bar draws as it does for a user."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        self._command = command
        self._env = env | {"TERM": "xterm-256color"}
        self._process: subprocess.Popen | None = None
        self._tail = b""

    @property
    def last_words(self) -> str:
        self._reader.join(5)
        return self._tail.decode(errors="replace")

    def take_turn(self) -> bool:
        """Returns whether it needs another."""
        if self._process is None:
            self._process = self._start()
        os.killpg(self._process.pid, signal.SIGCONT)
        event = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        return event.si_code == os.CLD_STOPPED

    def close(self) -> None:
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _start(self) -> subprocess.Popen:
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (40, 120))
        streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
        process = subprocess.Popen(self._command, env=self._env, process_group=0, **streams)
        os.close(terminal)
        self._reader = threading.Thread(target=self._read, args=[screen], daemon=True)
        self._reader.start()
        return process

    def _read(self, screen: int) -> None:
        with open(screen, "rb", buffering=0) as file, suppress(OSError):  # which is how a terminal ends
            while chunk := file.read(65536):
                self._tail = (self._tail + chunk)[-1500:]


def take_turns(runners: list[Runner]) -> None:
    """Until all have ended."""
    unfinished = runners
    try:
        while unfinished:
            unfinished = [runner for runner in unfinished if runner.take_turn()][::-1]
    finally:
        for runner in runners:
            runner.close()
