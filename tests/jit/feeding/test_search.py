"""The search for workers on a simulated machine, and the reader of a real one's limits."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from lit_jit.jit.feeding import machine, search
from lit_jit.jit.feeding.search import Limits, Window, WorkerSearch
from lit_jit.jit.feeding.workers import Setting


@dataclass
class Run:
    """Seconds for each batch. A `stall` comes once in 16 batches, and holds up all that follow it."""

    work: float
    step: float = 0.1
    cpu_share: float = 1.0
    stall: float = 0.0
    crowding: float = 0.0  # what workers add to the step
    unpinned: float = 0.0  # what moving a batch adds to it
    batches: int = 5000
    busy_cores: float = 0.0

    def window(self, request, cores, done):
        setting = request.setting or Setting(0)
        rest = self.step + self.crowding * bool(setting.workers and not setting.threads)
        rest += self.unpinned * (not setting.pins)
        wait = self.work + self.stall / 16
        if setting.workers:
            wait = max(self.work / min(setting.workers, cores / self.cpu_share) - rest, 0)
            wait += max(self.stall - setting.workers * setting.depth * rest, 0) / 16
        work = self.work + self.stall / 16
        left = self.batches - done
        return Window(request.batches, wait, rest, work, self.work + self.stall, self.cpu_share, left, self.busy_cores)


def searched(*runs, cores=8, in_memory=lambda depth: 100, may_pin=False, **limits):
    """Each run holds for 1,000 batches. It returns the search, and the batches that went to trials."""
    found = WorkerSearch(Limits(cores, in_memory, may_pin, **limits), None)
    windows = found.run()
    request = next(windows)
    done = trials = 0
    while done < 1000 * len(runs):
        window = runs[done // 1000].window(request, cores, done)
        done += request.batches
        trials += request.batches * request.is_trial
        request = windows.send(window)
    return found, trials


@pytest.mark.parametrize("work", [0.02, 0.1, 0.35, 0.6])
def test_it_finds_enough_workers_and_then_rests(work):
    found, trials = searched(Run(work))
    assert work / 0.1 <= found.best.workers <= max(2.5 * work / 0.1, 1)
    assert trials < 100


def test_only_workers_that_mostly_wait_outnumber_the_cores():
    assert searched(Run(1.5), cores=2)[0].best.workers == 2
    assert searched(Run(1.5, cpu_share=0.02), cores=2)[0].best.workers >= 15


def test_bursts_get_a_deeper_queue():
    best = searched(Run(0.01, stall=1.2))[0].best
    assert best.depth > 2
    assert best.workers * best.depth * 0.1 >= 1.2


def test_memory_bounds_the_workers():
    assert searched(Run(0.6), in_memory=lambda depth: 3)[0].best.workers == 3


def test_pinning_is_kept_only_where_it_gains():
    assert searched(Run(0.1, unpinned=0.02), may_pin=True)[0].best.pins
    assert not searched(Run(0.1), may_pin=True)[0].best.pins


def test_a_step_on_every_core_gives_one_up():
    found, _ = searched(Run(0.05, crowding=0.1), cores=2, spare_threads=lambda: 1, threads=2)
    assert found.best == Setting(1, threads=1)


@pytest.mark.parametrize(
    ("runs", "limits", "reason"),
    [
        ([Run(0.001)], {}, search.NO_WAIT),
        ([Run(0.01, batches=100)], {}, search.UNPAID),
        ([Run(0.1)], {"in_memory": lambda depth: 0}, search.NO_MEMORY),
        ([Run(0.05, crowding=0.1)], {}, search.SLOWER),
        ([Run(0.05), Run(0.05, crowding=0.1)], {}, search.SLOWER),
    ],
)
def test_it_stays_with_the_users_loader_and_says_why(runs, limits, reason):
    found, trials = searched(*runs, **limits)
    assert (found.best, found.why_not) == (None, reason)
    assert trials < 100


def test_only_workers_that_would_compete_with_the_step_wait_for_its_plan():
    def trials(run):
        return searched(run, is_step_settled=lambda: False)[1]

    assert not trials(Run(0.05, busy_cores=7.9))
    assert trials(Run(0.05, busy_cores=1))
    assert trials(Run(0.05, busy_cores=7.9, cpu_share=0.1))
    assert trials(Run(0.5, busy_cores=7.9))


def test_it_follows_a_run_that_changes():
    assert searched(Run(0.001), Run(0.3))[0].best.workers >= 3
    assert searched(Run(0.05), Run(0.05, step=0.3))[0].best is not None


GB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{4 * GB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{3 * GB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GB}\n",
}
VERSION_1_IN_DOCKER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/ab12\n4:memory:/docker/ab12\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "memory"), [({}, 16, 64), (VERSION_2, 1.5, 2), (VERSION_1_IN_DOCKER, 1.5, 2)]
)
def test_a_containers_limits_count(files, cores, memory, tmp_path, monkeypatch):
    for name, text in (files | {"proc/meminfo": f"MemFree: 5 kB\nMemAvailable: {64 * 2**20} kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16), raising=False)
    assert machine.cores_for_each_rank(SimpleNamespace(num_devices=1)) == cores
    assert machine.free_memory() == memory * GB
