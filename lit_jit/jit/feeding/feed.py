"""`loader workers` at work on one loader: times its batches, and follows the search."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lit_jit.jit.compat.internals import graphs_so_far
from lit_jit.jit.compat.loaders import lookahead, why_not_torchs_own
from lit_jit.jit.compat.loops import Slot
from lit_jit.jit.errors import brief
from lit_jit.jit.feeding import machine
from lit_jit.jit.feeding.search import Limits, WorkerSearch
from lit_jit.jit.feeding.snapshot import Snapshot, Uncopyable, take_snapshot
from lit_jit.jit.feeding.supply import Supply
from lit_jit.jit.feeding.timings import Saving, Timings
from lit_jit.jit.feeding.workers import DRAWS, Delivery, Setting, Workers
from lit_jit.jit.measure.sizes import batch_tensors, batches_left

_WORKER_BYTES = 100 * 2**20  # beside its batches and its copy of the data set's objects
_OBJECT_OVER_PICKLE = 5
_RESERVE_BYTES = 256 * 2**20
_LEAST_TIMEOUT = 20  # seconds. A worker that has died or hangs is noticed after that.
_TIMEOUT_OVER_WORK = 20
_CHANGES = "the data set or its sampler changes within an epoch, as a cache or a counter does, and workers hold copies"
_SHORT_EPOCHS = "its epochs are over before workers are ready"
_LONG_PASS = 60  # seconds. After that, new workers cost little, and they see what no checksum does.
clock = time.perf_counter


class StandIn(Iterator):
    """What the loop holds in place of the loader's own iterator."""

    def __init__(self, next_batch: Callable[[], object]) -> None:
        self._next_batch = next_batch

    def __next__(self) -> object:
        return self._next_batch()

    def __reduce__(self) -> tuple:
        return type(None), ()  # as Lightning pickles a loader's iterator


class Feed:
    """It serves one position among a stage's loaders, through all epochs and reloads.

    The first batch of each pass comes from the user's own iterator. Before workers start on a loader, a snapshot on
    each side of one step and one fetch shows that its data set stands still.
    """

    def __init__(
        self, trainer: Trainer, is_named: bool, is_only_feed: bool, is_step_settled: Callable[[], bool]
    ) -> None:
        self._saving = Saving()
        may_pin = trainer.strategy.root_device.type == "cuda"
        cores = machine.cores_for_each_rank(trainer)
        self._threads = torch.get_num_threads()
        self._may_take_threads = trainer.training and trainer.strategy.root_device.type == "cpu" and is_only_feed
        self._graphs_before = graphs_so_far()
        limits = Limits(cores, self._workers_in_memory, may_pin, self._spare_threads, self._threads, is_step_settled)
        self._search = WorkerSearch(limits, Setting(1) if is_named else None)
        self._windows = self._search.run()
        self._request = next(self._windows)
        self.trainer = trainer
        self._refusal: str | None = None
        self._loader: DataLoader
        self._pass_began = 0.0
        self._patience = 0  # for batches that a trial cannot time
        self._untimed = 0
        self._has_delivered = False
        self._supply: Supply | None = None
        self._workers: Workers | None = None
        self._snapshot: Snapshot | None = None
        self._is_checked = False
        self._timings = Timings()
        self._longest_work = 0.0
        self._batch_bytes = 0
        self._batches = 0
        self._batches_left_in_pass = 0.0
        self._departure: float | None = None
        self._is_warm = False  # whether the workers have delivered a batch

    @property
    def saved_seconds(self) -> float:
        return self._saving.seconds

    @property
    def setting(self) -> Setting | None:
        """A run may end during the first trial."""
        return self._search.best or self._request.setting if self._has_delivered and not self._refusal else None

    @property
    def why_not(self) -> str | None:
        if self._refusal or self.setting:
            return self._refusal
        return _SHORT_EPOCHS if self._search.best else self._search.why_not

    @property
    def is_timing(self) -> bool:
        return self._request.is_trial and not self._refusal

    def join(self, slot: Slot) -> None:
        """At the start of a pass."""
        own = slot.iterators[slot.position]
        if self._refusal:
            return
        self._supply = None  # a loader with persistent workers has started the same iterator anew
        if reason := why_not_torchs_own(slot.loader, own) or _why_not_forked(slot.loader):
            self._give_up(reason, is_a_surprise=False)
            return
        assert isinstance(slot.loader, DataLoader)
        start = clock()
        trainer = self.trainer
        seed = (trainer.global_rank, int(trainer.training), slot.number, trainer.fit_loop.epoch_loop.total_batch_idx)
        self._is_checked = self._is_checked and slot.loader is self._loader
        self._loader = slot.loader
        self._supply = Supply(own, slot.batches_left, seed, may_draw=trainer.training)
        self._batches_left_in_pass = slot.batches_left
        self._patience = 2 * lookahead(own)
        slot.iterators[slot.position] = StandIn(partial(self._next_batch, self._supply))
        self._guarded(self._start_pass)
        self._departure = clock()
        self._saving.cost += self._departure - start

    def leave(self) -> None:
        """The rest of the pass comes from the user's own iterator."""
        if self._supply:
            self._supply.take_back()
        if self._workers:
            self._workers.stop()
            if self._workers.setting.threads:
                torch.set_num_threads(self._threads)
        self._workers = None

    def close(self) -> None:
        self.leave()
        self._supply = None

    def _start_pass(self) -> None:
        """Workers stay only where the data set is known to be the one that they copied."""
        before = self._snapshot if self._is_checked else None
        self._snapshot = None
        is_soon = clock() - self._pass_began < _LONG_PASS
        self._pass_began = clock()
        if self._workers and before and before.is_whole and is_soon:
            self._snapshot = take_snapshot(self._loader)
        if not (before and self._snapshot and self._snapshot.of_data == before.of_data):
            self.leave()
        self._follow_request()

    def _next_batch(self, supply: Supply) -> object:
        if supply is not self._supply:
            return supply.from_own()
        arrival = clock()
        delivery, is_ours = self._fetch()
        self._guarded(lambda: self._after(delivery, is_ours, arrival))
        if self._batches_left_in_pass <= 0:
            self._supply = None  # the user's own workers end with the last reference to their iterator
        return delivery.batch

    def _fetch(self) -> tuple[Delivery, bool]:
        assert self._supply is not None
        if self._workers and self._supply.is_next_from_workers:
            try:
                return self._supply.from_workers(self._workers), True
            except Uncopyable:
                self._give_up(DRAWS, is_a_surprise=False)
            except Exception as error:
                self._give_up(f"a worker failed ({_gist(error)})")
        start = clock()
        cpu_start = time.thread_time()
        batch = self._supply.from_own()
        # What the user's own workers did is not known. They were all at work, if the run had to wait.
        seconds = (clock() - start) * max(self._loader.num_workers, 1)
        return Delivery(batch, seconds, time.thread_time() - cpu_start), False

    def _after(self, delivery: Delivery, is_ours: bool, arrival: float) -> None:
        delivered = clock()
        wait = delivered - arrival
        self._batches += 1
        self._batches_left_in_pass -= 1
        self._longest_work = max(self._longest_work, delivery.seconds)
        if is_ours:
            self._saving.add_ours(wait + self._search.slowdown, delivery, max(self._loader.num_workers, 1))
        elif not self._workers:
            self._saving.add_own(wait, delivery)
        is_typical = self._is_warm if is_ours else self._request.setting is None
        self._is_warm |= is_ours
        self._has_delivered |= is_ours
        self._untimed += self._request.is_trial and not is_typical
        if self._untimed > self._request.batches + self._patience:
            self._give_up(_SHORT_EPOCHS, is_a_surprise=False)
            return
        if is_typical and self._departure is not None:
            self._timings.add(wait, arrival - self._departure, delivery)
        if len(self._timings.waits) >= self._request.batches or not self._batch_bytes:
            self._batch_bytes = max(self._batch_bytes, sum(each.nbytes for each in batch_tensors(delivery.batch)), 1)
        if len(self._timings.waits) >= self._request.batches:
            self._end_window()
        self._follow_request()
        self._departure = clock()
        self._saving.cost += self._departure - delivered

    def _end_window(self) -> None:
        if self._workers and machine.free_memory() < _RESERVE_BYTES:
            raise Uncopyable("memory ran short")
        window = self._timings.window(self._batches_left())
        self._timings = Timings()
        self._untimed = 0
        self._request = self._windows.send(window)

    def _follow_request(self) -> None:
        assert self._supply is not None
        setting = self._request.setting
        if self._workers and self._workers.setting != setting:
            self.leave()
        if (
            setting is None
            or self._supply.is_handed_over
            or self._batches_left_in_pass <= 0
            or not self._stands_still()
        ):
            return
        if self._workers is None:
            self._snapshot = self._snapshot or take_snapshot(self._loader)
            timeout = max(_LEAST_TIMEOUT, _TIMEOUT_OVER_WORK * self._longest_work, self._loader.timeout)
            seed = (*self._supply.seed, self._batches, 1)  # no batch has this one
            self._workers = Workers(self._loader, setting, self._snapshot.generators, seed, timeout)
            self._is_warm = False
            if setting.threads:
                torch.set_num_threads(setting.threads)
        self._supply.hand_over(self._workers)

    def _stands_still(self) -> bool:
        """False after the first of the two snapshots."""
        if not self._is_checked:
            before = self._snapshot
            self._snapshot = take_snapshot(self._loader)
            if before and before.with_sampler != self._snapshot.with_sampler:
                raise Uncopyable(_CHANGES)
            self._is_checked = before is not None
        return self._is_checked

    def _guarded(self, work: Callable[[], None]) -> None:
        """For code that fetches nothing."""
        try:
            if not self._refusal:
                work()
        except Uncopyable as reason:
            self._give_up(str(reason), is_a_surprise=self._workers is not None)
        except Exception as error:
            self._give_up(f"starting them raised {brief(error)}")

    def _give_up(self, reason: str | None, is_a_surprise: bool = True) -> None:
        self._refusal = reason
        self.leave()
        if is_a_surprise:
            warnings.warn(f"JitTransform: the run goes on with your own DataLoader, since {reason}.", stacklevel=2)

    def _batches_left(self) -> float:
        """Validation is taken to go on as often as it has come so far."""
        trainer = self.trainer
        if trainer.training:
            return batches_left(trainer)
        so_far = self._batches + self._batches_left_in_pass
        trained = trainer.fit_loop.epoch_loop.total_batch_idx + 1
        return self._batches_left_in_pass + so_far / max(trained, 1) * batches_left(trainer)

    def _spare_threads(self) -> int:
        """Graphs would be compiled again for another number of threads."""
        return self._threads - 1 if self._may_take_threads and graphs_so_far() == self._graphs_before else 0

    def _workers_in_memory(self, depth: int) -> int:
        """Each rank on this machine may take its share of half of what is free."""
        queued = (depth + 1) * self._batch_bytes
        each = queued + _WORKER_BYTES + _OBJECT_OVER_PICKLE * (self._snapshot.size if self._snapshot else 0)
        rooms = ((machine.free_memory() - _RESERVE_BYTES) / each, machine.free_shared_memory() / queued)
        running = self._workers.setting.workers if self._workers else 0
        return int(max(min(rooms) / self.trainer.num_devices + running, 0) / 2)


def _why_not_forked(loader: object) -> str | None:
    context = getattr(loader, "multiprocessing_context", None)
    if context is not None and context.get_start_method() != "fork":
        return "the DataLoader has a multiprocessing_context of its own"
    if not machine.free_memory():
        return "they run only on Linux"
    return "this process may have no children" if multiprocessing.current_process().daemon else None


def _gist(error: Exception) -> str:
    """torch puts a worker's whole traceback into the message."""
    with suppress(IndexError):
        return brief(str(error).replace("\\n", "\n").strip().splitlines()[-1])
    return brief(error)
