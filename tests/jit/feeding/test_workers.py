import functools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from types import ModuleType, SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.feeding import feed, machine
from lit_jit.jit.feeding.search import Request, WorkerSearch
from lit_jit.jit.feeding.workers import Setting, Workers
from tests.helpers import full, succeeds
from tests.jit.feeding.seen import BATCHED, WORKERS, Numbers, fit, shuffled
from tests.jit.zoo import own_warnings


@pytest.fixture(autouse=True)
def _no_worker_of_ours_outlives_its_fit(monkeypatch):
    started = []
    take = Workers.take
    monkeypatch.setattr(Workers, "take", lambda workers, orders: take(workers, orders) or started.append(workers))
    yield
    assert not any(process.is_alive() for workers in started for process in workers._iterator._workers)


@pytest.fixture
def follow(monkeypatch):
    """Puts a script in the search's place: each setting for three batches, and the last one for good."""

    def script(*settings):
        def run(search):
            for search.best in settings:
                yield Request(search.best, 3)
            while True:
                yield Request(search.best, 64)

        monkeypatch.setattr(WorkerSearch, "run", run)

    return script


def assert_eagers_batches(loaders, **options):
    expected = fit(None, *loaders(), **options)
    module = fit(WORKERS, *loaders(), **options)
    for stage in ("training", "validation"):
        assert module.column("value", stage) == expected.column("value", stage)
    assert torch.equal(module.random_state, expected.random_state)
    assert module.workers()
    return module


def combined(mode):
    return lambda: [CombinedLoader([shuffled(), shuffled(Numbers(26))], mode)]


def weighted():
    return [DataLoader(Numbers(), 5, sampler=WeightedRandomSampler(range(1, 49), 60), drop_last=True)]


class OneList:
    def __len__(self):
        return 12

    def __iter__(self):
        rows = []
        for start in range(0, 48, 4):
            rows[:] = range(start, start + 4)
            yield rows


def with_validation():
    return [shuffled(), [shuffled(Numbers(30)), DataLoader(Numbers(21), 3)]]


@pytest.mark.parametrize(
    ("loaders", "options"),
    [
        (with_validation, {"val_check_interval": 5}),
        (with_validation, {"package": "pytorch_lightning", "limit_train_batches": 7, "limit_val_batches": 5}),
        (combined("max_size_cycle"), {}),
        full(combined("min_size"), {}),
        full(combined("max_size"), {}),
        full(weighted, {"accumulate_grad_batches": 5}),
        full(lambda: [shuffled(generator=torch.Generator().manual_seed(3))], {"max_steps": 29}),
        (lambda: [shuffled(num_workers=1, generator=torch.Generator().manual_seed(3))], {}),
        full(lambda: [DataLoader(Numbers(), batch_sampler=OneList())], {}),
        full(lambda: [shuffled(num_workers=1, persistent_workers=True)], {}),
    ],
)
def test_the_batches_are_eagers_while_the_workers_change(loaders, options, follow):
    follow(Setting(1), Setting(2, 4), None, Setting(3))
    assert_eagers_batches(loaders, **options)


def test_workers_start_in_the_first_epoch_and_stay_for_the_others():
    loader = shuffled()
    before = dict(vars(loader))
    module = fit(WORKERS, loader, shuffled())
    assert {batch[0] for batch in module.column("process")[4:12]} == module.workers()
    assert len(module.workers()) == 1
    assert module.workers("validation")
    assert module.report.plan == WORKERS
    assert "The training loader runs with num_workers=1, prefetch_factor=2" in str(module.report)
    assert vars(loader) == before


@pytest.mark.parametrize("step", [full(12), 17])
def test_a_resumed_run_has_the_batches_that_eager_resumes_with(step, tmp_path):
    saving = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=step)
    fit(WORKERS, shuffled(), callbacks=[saving], enable_checkpointing=True, max_steps=step)
    assert_eagers_batches(lambda: [shuffled()], ckpt_path=tmp_path / "saved.ckpt")


class Shifted(Numbers):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def value(self, index):
        return index + self.shift


def test_a_reloaded_loader_gets_new_workers():
    hooks = {"train_dataloader": lambda module: shuffled(Shifted(100 * module.current_epoch))}
    module = assert_eagers_batches(lambda: [], hooks=hooks, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
    assert len(module.workers()) == 3


SHIFT = 0


class ShiftedByAGlobal(Numbers):
    def value(self, index):
        return index + SHIFT


@pytest.mark.parametrize("dataset", [Shifted, ShiftedByAGlobal])
def test_a_change_between_epochs_reaches_the_workers(dataset, monkeypatch):
    def change(module):
        module.trainer.train_dataloader.dataset.shift = 100 * module.current_epoch
        monkeypatch.setitem(globals(), "SHIFT", 100 * module.current_epoch)

    def loaders():
        monkeypatch.setitem(globals(), "SHIFT", 0)
        return [shuffled(dataset())]

    module = assert_eagers_batches(loaders, hooks={"on_train_epoch_start": change})
    assert min(module.column("value")[-1]) >= 200


class Applies(Numbers):
    __slots__ = ("value",)


@pytest.mark.parametrize("by", ["code", "environment"])
def test_a_new_function_or_environment_reaches_the_workers(by, monkeypatch):
    functions = [lambda index: index + int(os.environ["SHIFT"]), lambda index: 2 * index, lambda index: 3 * index]
    dataset = Applies()

    def change(module):
        dataset.value = functions[module.current_epoch * (by == "code")]
        monkeypatch.setenv("SHIFT", str(module.current_epoch * (by == "environment")))

    def loaders():
        change(SimpleNamespace(current_epoch=0))
        return [shuffled(dataset)]

    assert_eagers_batches(loaders, hooks={"on_train_epoch_start": change})


def test_workers_serve_every_epoch_of_a_loader_with_persistent_workers():
    loader = shuffled(num_workers=1, persistent_workers=True)
    processes = [batch[0] for batch in fit(WORKERS, loader).column("process")]
    assert processes[-1] == processes[11] != processes[0]


def test_the_users_own_workers_end_with_their_pass():
    before = set(multiprocessing.active_children())
    counts = []
    hooks = {"on_train_epoch_end": lambda module: counts.append(len(set(multiprocessing.active_children()) - before))}
    validation = [DataLoader(Numbers(), 4, num_workers=1) for _ in range(3)]
    fit(BATCHED, shuffled(), validation, hooks=hooks, max_epochs=1, num_sanity_val_steps=0)
    fit(WORKERS, shuffled(num_workers=1), hooks=hooks, max_epochs=1)
    assert counts[0] <= 1
    assert set(multiprocessing.active_children()) <= before


def test_a_trial_that_short_epochs_cannot_finish_is_given_up(monkeypatch):
    monkeypatch.setattr(WorkerSearch, "run", lambda search: iter([Request(Setting(2), 4, is_trial=True)]))
    module = fit(WORKERS, shuffled(Numbers(12), num_workers=1, persistent_workers=True), max_epochs=6)
    assert module.report.plan == "eager"
    assert "before workers are ready" in module.report.not_tried["loader workers"]


class SeededInWorkers(Numbers):
    generator = random.SystemRandom()

    def value(self, index):
        return torch.tensor([self.generator.random(), sys.modules["a_library"].GENERATOR.random()], dtype=torch.float64)


def seed_the_data_set(worker):
    get_worker_info().dataset.generator = random.Random(get_worker_info().seed)


def test_a_librarys_generator_and_the_seed_for_worker_init_fn_never_repeat(follow, monkeypatch):
    library = ModuleType("a_library")
    library.GENERATOR = random.Random(0)
    monkeypatch.setitem(sys.modules, "a_library", library)
    follow(Setting(2), Setting(1), Setting(2))
    module = fit(WORKERS, shuffled(SeededInWorkers(), worker_init_fn=seed_the_data_set))
    assert len(module.workers()) == 5
    assert len(np.unique(module.column("value"))) == 2 * 3 * 48


class Augmented(Numbers):
    def __init__(self):
        super().__init__()
        self.own = [random.Random(0), np.random.RandomState(0), np.random.default_rng(0)]
        self.torchs = torch.Generator().manual_seed(0)

    def value(self, index):
        draws = [generator.random() for generator in (random, np.random, *self.own)]
        draws += [torch.rand((), generator=each, dtype=torch.float64).item() for each in (None, self.torchs)]
        return torch.tensor(draws, dtype=torch.float64)


def test_no_random_number_comes_twice_and_the_number_of_workers_changes_none(follow):
    draws = []
    for workers in (2, 3):
        follow(Setting(workers))
        module = fit(WORKERS, shuffled(Augmented()))
        assert len(module.workers()) == workers
        draws.append(np.array(module.column("value")))
        assert all(len(np.unique(column)) == 3 * 48 for column in draws[-1].reshape(-1, 7).T)
    assert (draws[0][4:12] == draws[1][4:12]).all()


@pytest.mark.parametrize("generator", [random, np.random, torch, None], ids=["random", "numpy", "torch", "own"])
def test_validation_that_draws_now_and_then_keeps_eagers_numbers(generator):
    class Noisy(Numbers):
        own = np.random.default_rng(0)

        def value(self, index):
            draw = (lambda: torch.rand(()).item()) if generator is torch else (generator or self.own).random
            return draw() if index == 30 else 0.0

    def reseed(module):
        L.seed_everything(1, verbose=False)
        Noisy.own = np.random.default_rng(1)

    with own_warnings() as messages:
        hooks = {"on_validation_epoch_start": reseed}
        module = assert_eagers_batches(lambda: [shuffled(), DataLoader(Noisy(), 4)], hooks=hooks, max_epochs=2)
    assert module.workers("validation")
    assert "validation loader has none of the callback's workers, since validation's data draws" in str(module.report)
    assert not messages


class FailsInAWorker(Numbers):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def value(self, index):
        if get_worker_info() and index == 30:
            if self.how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(100 * (self.how == "hangs"))
            raise OSError("the handle belongs to another process")
        return index


@pytest.mark.parametrize(
    ("how", "words"), [("raises", "another process"), full("dies", ""), full("hangs", "timed out")]
)
def test_a_data_set_that_fails_in_a_worker_goes_back_to_the_users_loader(how, words, monkeypatch):
    monkeypatch.setattr(feed, "_LEAST_TIMEOUT", 3)
    with own_warnings() as messages:
        module = assert_eagers_batches(lambda: [DataLoader(FailsInAWorker(how), 4)])
    (message,) = messages
    assert "goes on with your own DataLoader, since a worker failed" in message
    assert words in module.report.not_tried["loader workers"]
    assert module.report.plan == "eager"


def test_the_data_sets_own_error_comes_at_its_own_batch():
    class Broken(Numbers):
        def value(self, index):
            return 1 // (30 - index)

    steps = []
    with own_warnings(), pytest.raises(ZeroDivisionError):
        fit(WORKERS, DataLoader(Broken(), 4), hooks={"on_train_batch_end": lambda *_: steps.append(1)})
    assert len(steps) == 30 // 4


class Stream(IterableDataset):
    def __iter__(self):
        return map(Numbers().__getitem__, range(48))


class Cached(Numbers):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def value(self, index):
        return self.cache.setdefault(index, index)


class CachedByADecorator(Numbers):
    __getitem__ = functools.cache(Numbers.__getitem__)


class OpenFile(Numbers):
    def __init__(self):
        super().__init__()
        self.file = open(__file__)  # noqa: SIM115

    def __del__(self):
        self.file.close()


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (Stream, "is iterable"),
        (Cached, "changes within an epoch"),
        (CachedByADecorator, "changes within an epoch"),
        (OpenFile, "an open file"),
    ],
)
def test_what_workers_cannot_be_trusted_with_is_left_alone_with_the_reason(dataset, reason):
    module = fit(WORKERS, DataLoader(dataset(), 4))
    assert not module.workers()
    assert reason in module.report.not_tried["loader workers"]


def test_a_collate_fn_that_is_the_models_method_is_left_alone():
    hooks = {
        "collate": lambda module, rows: torch.utils.data.default_collate(rows),
        "train_dataloader": lambda module: shuffled(collate_fn=module.collate),
    }
    module = fit(WORKERS, hooks=hooks, limit_val_batches=0)
    assert not module.workers()
    assert "refers to the model" in module.report.not_tried["loader workers"]


def test_a_datamodule_that_follows_the_steps_is_left_alone():
    class Curriculum(L.LightningDataModule):
        def collate(self, rows):
            return torch.utils.data.default_collate(rows[: 1 + self.trainer.global_step])

        def train_dataloader(self):
            return shuffled(collate_fn=self.collate)

    assert "follows the Trainer's steps" in fit(WORKERS, Curriculum()).report.not_tried["loader workers"]


def test_workers_end_when_memory_runs_short(monkeypatch):
    class Hog(L.Callback):
        def on_train_epoch_end(self, *args):
            monkeypatch.setattr(machine, "free_memory", lambda: 1)

    with own_warnings() as messages:
        module = fit(WORKERS, shuffled(), callbacks=[Hog()])
    assert "memory ran short" in messages[0]
    assert module.column("process")[-1][0] == os.getpid()


def test_the_step_gets_its_threads_back(follow):
    follow(Setting(1, threads=1))
    threads = []
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    fit(WORKERS, shuffled(), hooks={"on_train_batch_end": lambda *_: threads.append(torch.get_num_threads())})
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert (threads[0], threads[-1], after) == (2, 1, 2)


class Remote(Numbers):
    def value(self, index):
        time.sleep(0.01)
        return index


@pytest.mark.full
def test_the_search_starts_workers_only_with_permission():
    allowed, forbidden = (
        fit(JitTransform(JitConfig(use_torch=False), tune=True, allow=allow), shuffled(Remote(200)), max_epochs=2)
        for allow in (["loader workers"], [])
    )
    assert allowed.column("value") == forbidden.column("value")
    assert len(allowed.workers()) > 2
    assert "loader workers" in allowed.report.plan
    assert not forbidden.workers()
    assert "allow=['loader workers'] could make the fit" in str(forbidden.report)


@pytest.mark.full
def test_two_ranks_have_eagers_order_and_seeds_of_their_own(tmp_path):
    succeeds("-m", "tests.jit.feeding.two_ranks", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for runs in ranks:
        assert runs["named"][0] == runs["eager"][0]
        assert runs["searched"][0] == runs["eager"][0]
        assert runs["named"][1]
    assert ranks[1]["searched"][1]
    draws = np.array([runs["augmented"][0][3:6] for runs in ranks])
    assert len(np.unique(draws)) == draws.size
