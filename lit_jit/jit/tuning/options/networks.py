"""What options share that change how each network of a LightningModule is called, and nothing outside those calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_jit.jit.checks.comparison import Comparison, Execute, Failed, aside
from lit_jit.jit.checks.copies import Uncheckable, attributes_of, tensors_in
from lit_jit.jit.compat import internals
from lit_jit.jit.errors import brief
from lit_jit.jit.random_state import RandomState
from lit_jit.jit.selection import selectors
from lit_jit.jit.tuning.options.base import RuntimeOption
from lit_jit.swap import replaced

Call = Callable[..., object]

_MOST_CHECKS = 4  # of one network, where the inputs' size keeps changing
_LARGE_BUFFER = 10_000
_DEEPEST = 4  # objects inside objects


def networks_in(parent: nn.Module, suits: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The outermost modules that suit, and can run on copies without anyone noticing."""
    found = []
    for child in parent.children():
        if not selectors.is_callable(child):
            found += networks_in(child, suits)
        elif suits(child) and not any(map(_is_watched, child.modules())):
            found.append(child)
    return list(dict.fromkeys(found))


def _is_watched(module: nn.Module) -> bool:
    is_special = isinstance(module, nn.SyncBatchNorm | torch.jit.ScriptModule) or internals.compiled_by_user(module)
    is_shared = hasattr(type(module), "trainer")  # a check's copies would share a LightningModule with the original
    return is_special or is_shared or internals.has_hooks(module)


class _Entry:
    """A network's `_compiled_call_impl`."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # Some modules copy this attribute along. It becomes None, or the copy would run the original's weights.
        return type(None), ()


class NetworkOption(RuntimeOption):
    """Changes each network's calls, once a check on copies has passed for inputs of that shape.

    Attributes:
        rounds: Whether it is checked at the tolerance of 16 bits.
        leak: What to say of a network whose activations show the change outside.
        was_changed: For each network, whether its latest call that a checkpoint may repeat was.
    """

    rounds = False
    leak = ""

    def __init__(self, trainer: Trainer, networks: list[nn.Module]) -> None:
        super().__init__(trainer)
        # What has been checked, for each network and each pattern of tensors that need gradients.
        self._networks = {network: dict[tuple, set[tuple]]() for network in networks}
        self.was_changed: dict[nn.Module, bool] = {}
        self._is_training = lambda: trainer.training
        self._serves_evaluation = True
        self._parts = {network: list(network.modules()) for network in networks}
        self._written = {network: set[str]() for network in networks}  # the names of buffers that a check saw change
        self._parameters = {network: list(network.parameters()) for network in networks}

    def changed(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        raise NotImplementedError

    def unchanged(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        """The reference of a check. It may raise `Uncheckable`."""
        return call(*args, **kwargs)

    def inspect(self, parts: list[nn.Module], results: object) -> None:
        """After each changed call, with its output and arguments. A RuntimeError has the call undone."""

    def takes(self, tensor: Tensor) -> bool:
        """A call with no such input stays as it is."""
        return True

    def form_of(self, tensor: Tensor) -> object:
        """What must stay the same in each tensor that a network returns or keeps."""
        return tensor.dtype

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        with ExitStack() as stack:
            for network in self._networks:
                stack.enter_context(replaced(network, "_compiled_call_impl", _Entry(self._entry(network))))
            yield

    def _entry(self, network: nn.Module) -> Call:
        usual = network._compiled_call_impl or network._call_impl  # noqa: SLF001

        def call(*args: object, **kwargs: object) -> object:
            if internals.in_backward():  # an activation checkpoint must repeat the call as it ran
                return self.changed(usual, args, kwargs) if self.was_changed.get(network) else usual(*args, **kwargs)
            # A reentrant checkpoint runs without gradients.
            may_be_repeated = internals.has_saved_tensor_hooks() or not torch.is_grad_enabled()
            self.was_changed[network] = self.was_changed.get(network, False) and not may_be_repeated
            inputs = [tensor for tensor in tensors_in([args, kwargs]) if self.takes(tensor)]
            if self._may_change(network, inputs, args, kwargs):
                with self._undone_on_error(network, inputs[0].device):
                    output = self.changed(usual, args, kwargs)
                    self.inspect(self._parts[network], [output, args, kwargs])
                    self.was_changed[network] |= may_be_repeated
                    return output
            return usual(*args, **kwargs)

        return call

    def _may_change(self, network: nn.Module, inputs: list[Tensor], args: tuple, kwargs: dict[str, object]) -> bool:
        if self._has_stood_down() or not inputs or internals.stands_aside() or internals.obstacle(inputs):
            return False
        if any(map(internals.has_hooks, self._parts[network])):  # added since, and they would see the change
            return False
        trained = tuple(tensor.requires_grad for tensor in (*inputs, *self._parameters[network]))
        checked = self._networks[network].setdefault((torch.is_grad_enabled(), trained), set())
        kind = (network.training, *(tensor.shape for tensor in inputs))
        if kind not in checked and len(checked) < _MOST_CHECKS:
            checked.add(kind)
            with self.standing_down_on_error():
                self._stand_down(network, self._check(network, args, kwargs))
        return not self._has_stood_down()

    def _stand_down(self, network: nn.Module, reason: str | None) -> None:
        """Evaluation takes other paths, such as torch's fused encoder layer. Trouble there costs training nothing."""
        if reason and self._is_training():
            self.fault = f"{reason} (in {type(network).__name__})"
        elif reason:
            self._serves_evaluation = False

    def _has_stood_down(self) -> bool:
        return bool(self.fault) or not (self._is_training() or self._serves_evaluation)

    @contextmanager
    def _undone_on_error(self, network: nn.Module, device: torch.device) -> Iterator[None]:
        """For a branch that no check has met. If the error is not the option's, the usual call raises it again."""
        random = RandomState([device])
        # Most large buffers are tables or masks, and too costly to copy at every call.
        written = self._written[network]
        statistics = [b.data for name, b in network.named_buffers() if b.numel() <= _LARGE_BUFFER or name in written]
        before = [statistic.clone() for statistic in statistics]
        attributes = [(table, table.copy()) for table in attribute_tables(self._parts[network])]
        try:
            yield
        except (RuntimeError, TypeError) as error:
            self._stand_down(network, f"it does not suit the model's code: {brief(error)}")
            random.apply()
            for statistic, value in zip(statistics, before, strict=True):
                statistic.copy_(value)
            for current, earlier in attributes:
                current.clear()
                current.update(earlier)

    def _check(self, network: nn.Module, args: tuple, kwargs: dict[str, object]) -> str | None:
        forms = set()

        def noting_forms(run: Callable[[Call, tuple, dict[str, object]], object]) -> Execute:
            def execute(twin: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
                inputs = tensors_in([args, kwargs])
                versions = internals.versions_of(inputs)
                buffers = dict(twin.named_buffers())
                buffer_versions = internals.versions_of(buffers.values())
                output = run(twin, args, kwargs)
                if internals.versions_of(inputs) != versions:
                    raise Uncheckable("the network changes its input in place, which a failed call could not undo")
                changes = zip(buffers, buffer_versions, internals.versions_of(buffers.values()), strict=True)
                self._written[network].update(name for name, before, after in changes if before != after)
                kept = [value for part in twin.modules() for value in vars(part).values()]
                tensors = [t for t in reachable([output, args, kwargs]) + tensors_in(kept) if t.layout == torch.strided]
                forms.add(tuple(map(self.form_of, tensors)))
                return output

            return execute

        comparison = Comparison(network, args, kwargs, noting_forms(self.unchanged))
        comparison.is_rounded |= self.rounds
        with isolate_rng(include_cuda=False), aside(comparison.device):
            fault = _difference(comparison, noting_forms(self.changed))
        if not fault and len(forms) > 1:
            return f"it does not suit the model's code, which hands out activations {self.leak}"
        return fault


def attribute_tables(parts: list[nn.Module]) -> list[dict]:
    return [table for part in parts for table in (vars(part), part._buffers)]  # noqa: SLF001


def reachable(tree: object, depth: int = _DEEPEST) -> list[Tensor]:
    """Also inside objects such as distributions. A cache of keys and values only goes back into the network."""
    found = []
    for leaf in internals.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif depth and not isinstance(leaf, nn.Module | type | ModuleType) and not _is_cache(leaf):
            found += reachable(attributes_of(leaf), depth - 1)
    return found


def _is_cache(value: object) -> bool:
    return hasattr(value, "update") and not hasattr(value, "keys")


def _difference(comparison: Comparison, changed: Execute) -> str | None:
    try:
        found = comparison.mismatch(changed, other_draws=False)
        if found and comparison.random:  # masks are drawn in memory order, and some kernels draw their own
            comparison.dropout = False
            found = comparison.mismatch(changed, other_draws=True)
    except Uncheckable as reason:
        return f"it cannot be checked, since {reason}"
    except Failed as error:
        return f"it failed: {error}"
    except (torch.OutOfMemoryError, MemoryError):
        return "it ran out of memory"
    return found and f"it is wrong: {found}"
