"""`batched fetch` and `loader workers`: see `lit_jit.jit.feeding`."""

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lit_jit.jit.compat.loaders import why_not_torchs_own
from lit_jit.jit.compat.loops import Slot, slots
from lit_jit.jit.feeding.batched import BatchedFetch, why_not_batched
from lit_jit.jit.feeding.feed import Feed, StandIn
from lit_jit.jit.tuning.options.base import LoopOption, Option

_Place = tuple[str, int]  # a stage, and a loader's number in it
_NO_LOADER = "no loader was left for it to serve"


class _OnEachPass(LoopOption):
    """Is offered each iterator of a training or validation loader, until some option stands in for it."""

    def start_batch(self, trainer: Trainer) -> None:
        for slot in slots(trainer):
            if not isinstance(slot.iterators[slot.position], StandIn):
                self.join(trainer, ("training" if trainer.training else "validation", slot.number), slot)

    def join(self, trainer: Trainer, place: _Place, slot: Slot) -> None:
        raise NotImplementedError


class OneIndexing(_OnEachPass):
    def __init__(self, trainer: Trainer, is_named: bool) -> None:
        super().__init__(trainer, is_named)
        self._fetches: dict[_Place, BatchedFetch] = {}

    @property
    def why_not(self) -> str | None:
        return _first_unless_any_works([fetch.why_not for fetch in self._fetches.values()])

    @property
    def saved_seconds(self) -> float:
        return sum(fetch.saved_seconds for fetch in self._fetches.values())

    def join(self, trainer: Trainer, place: _Place, slot: Slot) -> None:
        own = slot.iterators[slot.position]
        if place not in self._fetches:
            self._fetches[place] = BatchedFetch()
        fetch = self._fetches[place]
        fetch.why_not = fetch.why_not or why_not_torchs_own(slot.loader, own)
        if fetch.why_not is None and isinstance(slot.loader, DataLoader):
            fetch.why_not = why_not_batched(slot.loader)
            if fetch.why_not is None:
                slot.iterators[slot.position] = StandIn(fetch.batches(slot.loader, own).__next__)


class LoaderWorkers(_OnEachPass):
    def __init__(self, trainer: Trainer, is_named: bool) -> None:
        super().__init__(trainer, is_named)
        self._is_named = is_named
        self._feeds: dict[_Place, Feed] = {}

    @property
    def why_not(self) -> str | None:
        return _first_unless_any_works([feed.why_not for feed in self._feeds.values()])

    @property
    def saved_seconds(self) -> float:
        return sum(feed.saved_seconds for feed in self._feeds.values())

    @property
    def is_timing(self) -> bool:
        return any(feed.is_timing for (stage, _), feed in self._feeds.items() if stage == "training")

    @property
    def notes(self) -> list[str]:
        return [] if self.why_not else [_note(place, feed) for place, feed in self._feeds.items()]

    def join(self, trainer: Trainer, place: _Place, slot: Slot) -> None:
        if place not in self._feeds:
            self._feeds[place] = Feed(trainer, self._is_named, len(slots(trainer)) == 1, lambda: self.is_step_settled)
        self._feeds[place].join(slot)

    def leave(self) -> None:
        for feed in self._feeds.values():
            feed.close()


def _note(place: _Place, feed: Feed) -> str:
    stage, number = place
    loader = f"The {stage} loader {number}" if number else f"The {stage} loader"
    if (setting := feed.setting) is None:
        return f"{loader} has none of the callback's workers, since {feed.why_not}."
    arguments = f"num_workers={setting.workers}, prefetch_factor={setting.depth} and pin_memory={setting.pins}"
    threads = f", beside a step on {setting.threads} thread(s)" if setting.threads else ""
    return f"{loader} runs with {arguments}{threads}."


def _first_unless_any_works(reasons: list[str | None]) -> str | None:
    return None if None in reasons else next(iter(reasons), _NO_LOADER)


BATCHED_FETCH = Option("batched fetch", 200, loop=OneIndexing)
LOADER_WORKERS = Option("loader workers", 210, needs_permission=True, loop=LoaderWorkers)
