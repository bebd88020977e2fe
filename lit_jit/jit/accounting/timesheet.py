"""Divides a stretch of time among activities. Each moment counts once, for the innermost one."""

import time
from typing import NamedTuple

PARTS = ("step", "optimizer", "data", "validation", "checkpoints", "logging", "compiling", "other")
clock = time.perf_counter


class Kind(NamedTuple):
    part: str  # one of `PARTS`
    name: str


FORWARD = Kind("step", "forward")
REST_OF_STEP = Kind("step", "backward")
OPTIMIZER = Kind("optimizer", "update")
FETCHING = Kind("data", "fetching")
STARTING_EPOCHS = Kind("data", "starting epochs")
MOVING_BATCHES = Kind("data", "moving batches")
PREPARING_DATA = Kind("data", "preparing")
VALIDATION = Kind("validation", "steps")
VALIDATION_DATA = Kind("validation", "fetching")
SAVING = Kind("checkpoints", "saving")
CHECKPOINT_CALLBACK = Kind("checkpoints", "callback")
LOGGERS = Kind("logging", "loggers")
PROGRESS_BAR = Kind("logging", "progress bar")
READING_METRICS = Kind("logging", "reading metrics")
COMPILING = Kind("compiling", "compiling")
STARTING_UP = Kind("other", "starting up")
LOOP = Kind("other", "Lightning's loop")
OWN_WORK = Kind("other", "JitTransform")


class Activity:
    """A context manager whose time goes to one kind."""

    __slots__ = ("_sheet", "count", "part", "seconds")

    def __init__(self, sheet: "Timesheet", part: str) -> None:
        self.part = part
        self.seconds = 0.0
        self.count = 0
        self._sheet = sheet

    def __enter__(self) -> None:
        self.count += 1
        self._sheet.settle()
        self._sheet.open.append(self)

    def __exit__(self, *error: object) -> None:
        self._sheet.settle()
        activities = self._sheet.open
        while self in activities and activities.pop() is not self:  # an error may have left inner ones open
            pass


class Timesheet:
    """It reads the host's clock and never waits for a device.

    Attributes:
        parts: Seconds by part, up to the latest start or end of an activity. It is changed in place.
        open: The activities that are under way, outermost first.
    """

    def __init__(self) -> None:
        self.parts = dict.fromkeys(PARTS, 0.0)
        self.activities: dict[Kind, Activity] = {}
        self.open = [self[LOOP]]
        self._settled = clock()

    def __getitem__(self, kind: Kind) -> Activity:
        if kind not in self.activities:
            self.activities[kind] = Activity(self, kind.part)
        return self.activities[kind]

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def settle(self) -> None:
        now = clock()
        seconds = now - self._settled
        self._settled = now
        activity = self.open[-1]
        activity.seconds += seconds
        self.parts[activity.part] += seconds

    def add(self, kind: Kind, seconds: float) -> None:
        self[kind].seconds += seconds
        self.parts[kind.part] += seconds

    def move(self, seconds: float, sources: list[Kind], target: Kind) -> None:
        """For time that turns out to have been something else. It comes from the first sources that have it."""
        for source in sources:
            amount = min(seconds, self[source].seconds)
            self.add(source, -amount)
            self.add(target, amount)
            seconds -= amount
