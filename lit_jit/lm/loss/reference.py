"""The starting model's log-probabilities of each pair's answers, which stand in for a frozen copy of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.batch import Batch
from lit_jit.data.prepare.prepared import PreparedData
from lit_jit.lm.errors import ModelError
from lit_jit.lm.objectives import Objective, Sums
from lit_jit.lm.targets import Targets
from lit_jit.lm.weights.sharding import is_sharded, reshard

_KEYS = (formats.PAIRS_KEY, formats.REFERENCE_KEY)


@dataclass
class _Recording(Objective):
    takes_pairs: ClassVar[bool] = True
    log_probs: list[Tensor] = field(default_factory=list)

    @override
    def loss(self, targets: Targets) -> Sums:
        self.log_probs.append(targets.sum_by_example(targets.log_probs))
        return self.log_probs[-1].sum(), 0.0


class Reference:
    """Until it is computed, the model itself is the starting model."""

    _starting_weights: Mapping[str, Tensor] | None = None

    def __init__(self) -> None:
        self.is_wanted = True  # a trial of a batch size does without
        self._by_pair: dict[int, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_pair)

    def clear(self) -> None:
        self._by_pair = {}

    def renew_if_lacking(self, data: PreparedData, model: nn.Module) -> None:
        """For a checkpoint of a release that read these pairs otherwise. Its weights must not be loaded yet."""
        tables = [split.table for split in data.splits.values()]
        keys = (table.examples([index])[0].pair_key for table in tables for index in range(len(table)))
        if self and not all(key in self._by_pair for key in keys):
            self.clear()
            self._starting_weights = _trained_weights(model)

    @contextmanager
    def at_the_start(self, model: nn.Module) -> Iterator[None]:
        """The model has the weights that it began with."""
        if self._starting_weights is None:
            yield
            return
        present = _trained_weights(model)
        _put(self._starting_weights, model)
        self._starting_weights = None
        try:
            yield
        finally:
            _put(present, model)

    def compute(self, batches: Iterable[Batch], run: Callable[[Objective, Batch], object], ranks: int) -> None:
        """Each rank goes through its own batches, and ends with the values of all."""
        keys = []
        recording = _Recording()
        for batch in batches:
            run(recording, batch)
            keys += batch["pair_keys"]
            if not batch["pair_keys"]:  # its values are of stand-ins
                recording.log_probs.pop()
        values = [pair for part in recording.log_probs for pair in part.view(-1, 2).tolist()]
        own = dict(zip(keys, values, strict=True))
        parts = [own] * ranks
        if ranks > 1:
            torch.distributed.all_gather_object(parts, own)
        self._by_pair = {key: value for part in parts for key, value in part.items()}

    @torch.compiler.disable
    def log_probs(self, batch: Batch) -> Tensor | None:
        keys = batch["pair_keys"]
        if not self._by_pair or not keys:
            return None
        if not all(key in self._by_pair for key in keys):
            raise ModelError(
                "These pairs were not in the training or validation data when training began, so the starting model's "
                "log-probabilities of them are unknown. Train with them in val_source (--val-data)."
            )
        values = torch.tensor([self._by_pair[key] for key in keys]).flatten()
        return values.to(batch["input_ids"].device, non_blocking=True)

    def state(self) -> dict[str, Tensor]:
        if not self._by_pair:
            return {}
        tensors = (torch.tensor(list(self._by_pair)), torch.tensor(list(self._by_pair.values())))
        return dict(zip(_KEYS, tensors, strict=True))

    def load(self, state: dict) -> None:
        """Keeps its own values if `state` has none."""
        if formats.PAIRS_KEY in state:
            keys, values = (state[key].tolist() for key in _KEYS)
            self._by_pair = dict(zip(keys, values, strict=True))

    def join_state_dict(self, module: nn.Module) -> None:
        """Under `ddp_spawn`, only a module's `state_dict` comes back from the ranks."""
        module.register_state_dict_post_hook(_Hook(self._add_to))
        module.register_load_state_dict_pre_hook(self._take_from)

    def _add_to(self, module: nn.Module, state: dict, prefix: str) -> None:
        if self._by_pair and not is_sharded(module.get_submodule("model")):  # FSDP looks up each key's parameter
            state |= {prefix + key: value for key, value in self.state().items()}

    def _take_from(self, module: nn.Module, state: dict, prefix: str, *rest: object) -> None:
        self.load({key: state.pop(prefix + key) for key in _KEYS if prefix + key in state})


@dataclass
class _Hook:
    """torch sets an attribute on its hook, which a method does not allow."""

    method: Callable[[nn.Module, dict, str], None]

    def __call__(self, module: nn.Module, state: dict, prefix: str, metadata: object) -> None:
        self.method(module, state, prefix)


def _trained_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def _put(weights: Mapping[str, Tensor], model: nn.Module) -> None:
    reshard(model)
    with torch.no_grad():
        for name, value in weights.items():
            model.get_parameter(name).copy_(value)


def without_reference(state: dict) -> dict:
    return {name: value for name, value in state.items() if name not in _KEYS}
