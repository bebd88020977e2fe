"""How "@auto" goes beyond the blocks: first by the look of the LightningModule, then by what a step really ran."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from lit_jit.jit.compat import internals
from lit_jit.jit.measure.meter import Work
from lit_jit.jit.measure.user_code import StepCode
from lit_jit.jit.selection import selectors
from lit_jit.jit.selection.selectors import Named

ENOUGH = 0.9  # the coverage at which nothing more is compiled
_AIM = 0.97  # once it widens, it goes far enough that other batches stay above that
_WORTH_A_COMPILE = 0.01
_LARGE_NETWORK = 0.1  # of all parameters
_SMALL_CALL = 2e7  # FLOPs, forward and backward. Entering a graph costs more than compiling saves on so few.
_LONG_RUN = 20_000  # batches, which repay a graph that holds every block


@dataclass
class Leftover:
    """Eager work, by the module that would have to be selected for it. `module` is None for the step's own code."""

    module: nn.Module | None
    share: float = 0.0
    selectable: bool = False  # if not, it is selected already, or only the code between its selected parts is left
    cause: str | None = None


@dataclass(frozen=True)
class Widening:
    """What measuring has added. Checkpoints hold it, so that a resumed run compiles, and so rounds, as this one.

    Two are equal if they select the same.
    """

    paths: list[str] = field(default_factory=list)
    step: bool | None = None  # False: it was tried, and took in nothing more
    step_must_beat: float | None = field(default=None, compare=False)  # the coverage without it, while it is tried
    settled_in: int | None = field(default=None, compare=False)  # the period of the run whose measuring is done
    merged: bool = False  # whether the step's graph takes in the blocks


@dataclass(frozen=True)
class Measurement:
    """What one training step showed."""

    leftovers: list[Leftover]
    coverage: float
    flops_per_call: list[int]  # of each compiled call
    batches_left: float


@dataclass(frozen=True)
class Scope:
    """What was compiled in that step, and what the configs leave open."""

    paths: Mapping[nn.Module, str]  # of all modules, in the model's order
    selected: Collection[nn.Module]
    of_others: Collection[nn.Module]  # the parts of what configs with another selector name
    has_step: bool
    may_widen: bool
    may_merge: bool


def widen(before: Widening, measured: Measurement, scope: Scope) -> Widening:
    """What to compile after the measured step. It changes none of its arguments."""
    after = replace(before, step_must_beat=None, settled_in=None)
    if before.step_must_beat is not None and measured.coverage < before.step_must_beat + 0.01:
        return replace(after, step=False)
    if scope.may_widen and measured.coverage < ENOUGH:
        after = _with_leftovers(after, measured, scope)
    if after == before and scope.may_merge and before.step is not False and _calls_cost_too_much(measured):
        return replace(after, step=True, merged=True)
    return after


def _with_leftovers(before: Widening, measured: Measurement, scope: Scope) -> Widening:
    found = [leftover for leftover in measured.leftovers if leftover.module not in scope.of_others]
    modules, expected = _worth_selecting(found, measured.coverage)
    may_try_step = not scope.has_step and before.step is None
    if may_try_step and any(part in modules for module in scope.selected for part in module.modules()):
        return replace(before, step=True)  # the step bypasses a selected module, and calls its parts
    added = [path for module, path in scope.paths.items() if module in modules and path not in before.paths]
    after = replace(before, paths=before.paths + added)
    loose = sum(item.share for item in found if not item.selectable and item.module not in scope.selected)
    if may_try_step and expected < ENOUGH and loose > 0.02:
        return replace(after, step=True, step_must_beat=expected)
    return after


def shared_blocks(pl_module: nn.Module, selected: Named) -> list[nn.Module]:
    """The selected modules that a graph of the whole step would compile again for each."""
    inner = {module for _, module in selectors.inner_modules(pl_module)}
    layered = [module for _, module in selected if selectors.has_layers(module)]
    repeats = Counter(map(selectors.structure, layered))
    return [module for module in layered if module not in inner or repeats[selectors.structure(module)] > 1]


def calls_for_step(pl_module: nn.Module, selected: Named, code: StepCode, several_passes: bool) -> bool:
    """Whether the step is plainly the only thing worth compiling."""
    if not selected:
        return True
    if shared_blocks(pl_module, selected):
        return False
    if selectors.has_single_network(pl_module):
        loose_layers = len(selected) > 1  # the members of a ModuleDict or ModuleList
    else:
        has_parameters = any(True for _ in pl_module.parameters(recurse=False))
        loose_layers = has_parameters or not all(selectors.has_layers(module) for _, module in selected)
    return (loose_layers and not several_passes) or any(_is_bypassed(*item, code) for item in selected)


def _calls_cost_too_much(measured: Measurement) -> bool:
    """Whether one graph for the whole step is worth its longer compile."""
    calls = len(measured.flops_per_call)
    return calls > 1 and 0 < sum(measured.flops_per_call) < calls * _SMALL_CALL and measured.batches_left >= _LONG_RUN


def _is_bypassed(path: str, module: nn.Module, code: StepCode) -> bool:
    """Whether the step reaches into the module, as in `self.model.encode(x)` or `self.model.encoder(x)`."""
    attribute = path.rpartition(".")[2]
    names = [following for first, following in code.chains if first == attribute and following]
    ways_in = [name for name in names if name == "forward" or not hasattr(nn.Module, name)]
    return any(callable(getattr(module, name, None)) for name in ways_in)


def other_networks(pl_module: nn.Module, taken: Collection[nn.Module]) -> Named:
    """Large networks beside the inner module, such as a teacher. One that is never called costs nothing."""
    large = _LARGE_NETWORK * selectors.size([pl_module])
    children = [(name, child) for name, child in pl_module.named_children() if selectors.has_layers(child)]
    networks = [(name, child) for name, child in children if selectors.size([child]) >= large and is_free(child, taken)]
    return [block for name, child in networks for block in selectors.blocks_or_whole(name, child)]


def is_free(module: nn.Module, taken: Collection[nn.Module]) -> bool:
    """Whether compiling the module would take in nothing that is selected, or better left alone."""
    return not any(part in taken or _is_special(part) for part in module.modules())


def _is_special(module: nn.Module) -> bool:
    is_metric = any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)
    return is_metric or isinstance(module, torch.jit.ScriptModule) or internals.compiled_by_user(module)


def leftovers(work: Iterable[Work], taken: Collection[nn.Module]) -> list[Leftover]:
    """Largest first."""
    shares: defaultdict[tuple, float] = defaultdict(float)
    for item in work:
        shares[item.chain, item.cause] += item.share
    found: dict[tuple, Leftover] = {}
    for (chain, cause), share in shares.items():
        owner, selectable = _owner(chain, taken)
        found.setdefault((owner, cause), Leftover(owner, 0.0, selectable and not cause, cause)).share += share
    return sorted(found.values(), key=lambda leftover: -leftover.share)


def _owner(chain: tuple[nn.Module, ...], taken: Collection[nn.Module]) -> tuple[nn.Module | None, bool]:
    for module in chain:
        if module in taken or _is_special(module):
            return module, False
        if is_free(module, taken) and selectors.is_callable(module):
            return module, True
    return (chain[-1] if chain else None), False


def _worth_selecting(found: list[Leftover], coverage: float) -> tuple[list[nn.Module], float]:
    """The modules to add, and the coverage that they would give."""
    modules = []
    for leftover in found:
        if coverage >= _AIM or leftover.share < _WORTH_A_COMPILE:
            break
        if leftover.module is not None and leftover.selectable:
            modules.append(leftover.module)
            coverage += leftover.share
    return modules, coverage
