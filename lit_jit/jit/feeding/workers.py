"""Worker processes of our own, through torch's DataLoader, that build the batches for the keys they are given."""

import gc
import pickle
import random
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lit_jit.jit.compat import loaders
from lit_jit.jit.feeding.snapshot import Generator, Uncopyable, generators_of_modules

DRAWS = "validation's data draws random numbers, and workers would change them"


class Setting(NamedTuple):
    workers: int
    depth: int = 2  # torch's `prefetch_factor`
    pins: bool = False
    threads: int | None = None  # for the step, in place of torch's own number


class Order(NamedTuple):
    """One batch to build. It has a seed of its own, so it is the same whichever worker takes it."""

    key: object
    seed: tuple[int, ...] | None  # None where it may draw no random numbers


class Delivery(NamedTuple):
    batch: object
    seconds: float  # that building it took
    cpu_seconds: float


class Workers:
    """They start with the first orders, and stay until `stop`."""

    def __init__(
        self, users: DataLoader, setting: Setting, generators: list[Generator], seed: tuple[int, ...], timeout: float
    ) -> None:
        """`seed` reaches the user's `worker_init_fn`, so it must differ between ranks and between starts."""
        own_generator = torch.Generator().manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.setting = setting
        self._orders = _Orders()
        self._iterator: Iterator[Delivery] | None = None
        builder = _Builder(users, [*generators, *generators_of_modules()])
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            self._loader = DataLoader(
                builder,
                batch_size=None,
                sampler=self._orders,
                collate_fn=_as_it_is,  # type: ignore[arg-type]
                num_workers=setting.workers,
                prefetch_factor=setting.depth,
                pin_memory=setting.pins or (users.pin_memory and torch.accelerator.is_available()),
                persistent_workers=True,
                worker_init_fn=builder.start,
                timeout=timeout,
                generator=own_generator,  # or it would draw from the one that shuffles
                multiprocessing_context="fork",  # any other would run the user's script again
            )

    def take(self, orders: Iterator[Order]) -> None:
        """In place of any that are left."""
        self._orders.current = orders
        with warnings.catch_warnings(action="ignore"):
            self._iterator = iter(self._loader)
        loaders.report_deaths_at_the_next_batch(self._iterator)

    def deliver(self) -> Delivery:
        assert self._iterator is not None
        return next(self._iterator)

    def stop(self) -> None:
        if self._iterator is not None:
            loaders.stop_workers(self._iterator)


class _Orders:
    def __init__(self) -> None:
        self.current: Iterator[Order] = iter(())

    def __iter__(self) -> Iterator[Order]:
        return self.current


class _Builder(Dataset):
    """This runs in the workers."""

    def __init__(self, users: DataLoader, generators: list[Generator]) -> None:
        self._users = users
        self._fetch: Callable[[object], object] = loaders.fetcher_of(users)
        self._generators = generators

    def start(self, worker: int) -> None:
        gc.freeze()  # a full collection would stall the worker, and copy the parent's objects into it
        object.__setattr__(get_worker_info(), "dataset", self._users.dataset)  # where the user's code looks for it
        if self._users.worker_init_fn:
            self._users.worker_init_fn(worker)

    def __getitem__(self, order: Order) -> Delivery:
        start = time.perf_counter()
        cpu_start = time.process_time()
        if order.seed:
            _reseed(self._generators, order.seed)
        before = None if order.seed else _states(self._generators)
        batch = self._fetch(order.key)
        if before and before != _states(self._generators):
            raise Uncopyable(DRAWS)
        return Delivery(batch, time.perf_counter() - start, time.process_time() - cpu_start)


def _states(generators: list[Generator]) -> bytes:
    """Python's, NumPy's and torch's own generators are among them, as their modules hold them."""
    torchs = [each.get_state().numpy() for each in generators if isinstance(each, torch.Generator)]
    others = [each for each in generators if not isinstance(each, torch.Generator | random.SystemRandom)]
    return pickle.dumps((torchs, others))


def _reseed(own_generators: list[Generator], seed: tuple[int, ...]) -> None:
    """A generator that the data set holds would otherwise give the same numbers in every worker."""
    generators = [random, np.random, torch.default_generator, *own_generators]
    values = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
    for generator, value in zip(generators, values, strict=True):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(value)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(value).state
        else:
            generator.seed(value)


def _as_it_is(delivery: Delivery) -> Delivery:
    return delivery
