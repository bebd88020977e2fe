"""The cores and memory that this process really has. A container's limits are in its control groups."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning.pytorch import Trainer

ROOT = Path("/")
# For each version of control groups: the folder, the limit's file, the usage's, and the line of reclaimable memory.
_MEMORY_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def cores_for_each_rank(trainer: Trainer) -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, *_quotas(), math.inf) / trainer.num_devices, 1)


def free_memory() -> float:
    """In bytes. It is 0 where the system does not tell."""
    try:
        return min(_line(ROOT / "proc/meminfo", "MemAvailable:") * 1024, *_room_in_groups(), math.inf)
    except OSError:
        return 0


def free_shared_memory() -> float:
    """Workers send their batches through it, and Docker's default is 64 MB."""
    try:
        return shutil.disk_usage(ROOT / "dev/shm").free
    except OSError:
        return 0


def _quotas() -> Iterator[float]:
    for folder in _groups("", ""):
        with suppress(OSError, ValueError):  # "max" is no limit
            quota, period = (folder / "cpu.max").read_text().split()
            yield int(quota) / int(period)
    for folder in _groups("cpu", "cpu"):
        with suppress(OSError, ValueError):
            if (limit := int((folder / "cpu.cfs_quota_us").read_text())) > 0:
                yield limit / int((folder / "cpu.cfs_period_us").read_text())


def _room_in_groups() -> Iterator[int]:
    for controller, (mount, limit, usage, reclaimable) in _MEMORY_FILES.items():
        for folder in _groups(controller, mount):
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield room + _line(folder / "memory.stat", reclaimable)


def _groups(controller: str, mount: str) -> Iterator[Path]:
    """The process's own group and those above it, since each may set a limit."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (ROOT / "sys/fs/cgroup" / mount / group for group in (own, *own.parents))


def _line(path: Path, name: str) -> int:
    rows = (line.split() for line in path.read_text().splitlines())
    return next((int(row[1]) for row in rows if row[0] == name), 0)
