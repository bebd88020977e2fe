"""Brings a LightningModule in line with the configs: which modules and steps are compiled, and by which group."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_jit.jit.compat import internals
from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.measure.user_code import StepCode, read_step, read_user_code
from lit_jit.jit.runtime.group import Group
from lit_jit.jit.runtime.install import install, uninstall
from lit_jit.jit.runtime.step import STEPS, StepGroup
from lit_jit.jit.runtime.tracker import Tracker
from lit_jit.jit.selection import selectors, widening
from lit_jit.jit.selection.widening import Scope, Widening
from lit_jit.lightning_internals import callbacks_of


@dataclass
class SelectedModule:
    index: int  # of its config
    name: str
    module: nn.Module
    widened: bool = False


class Selection:
    """The modules and steps that the configs select in one LightningModule, each with its group.

    Groups outlive `refresh`, so repeating it compiles nothing again.

    Attributes:
        choices: The selected modules.
        steps: The group of each step method, where steps are compiled.
        widening: What measuring has added to the selectors' own choice.
    """

    def __init__(self, configs: Sequence[JitConfig], tracker: Tracker) -> None:
        self.choices: list[SelectedModule] = []
        self.steps: dict[str, StepGroup] = {}
        self.widening = Widening()
        self._configs = configs
        self._tracker = tracker
        self._groups: dict[Hashable, Group] = {}
        self._installed: list[tuple[SelectedModule, Group]] = []
        self._code: StepCode | None = None
        self._several_passes = False
        self._auto = self._first_with(selectors.AUTO)
        self._step = self._first_with(selectors.STEP)

    @property
    def groups(self) -> Iterable[Group]:
        return self._groups.values()

    @property
    def is_auto(self) -> bool:
        return self._auto is not None

    @property
    def widens(self) -> bool:
        """Under "@step" too, since the modules serve wherever the step cannot be traced."""
        return self._auto is not None or self._step is not None

    @property
    def modules(self) -> set[nn.Module]:
        return {choice.module for choice in self.choices}

    def refresh(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._code is None:
            self._code = read_step(pl_module, "training_step")
            self._tracker.code = read_user_code(pl_module, callbacks_of(trainer))
        # One graph would tie together what separate backward passes need apart.
        self._several_passes = len(trainer.optimizers) > 1 or self._tracker.code.takes_gradients
        self.choices = self._selected(pl_module)
        self._choose_steps(pl_module, self._code)

        self._installed = [(choice, self._group_of(choice)) for choice in self.choices]
        for group in self.groups:
            is_listed = not group.widened and not self.steps  # the others are listed from their first call on
            group.counts.expect(
                choice.name for choice, its_group in self._installed if is_listed and its_group is group
            )
        self._tracker.report.modules = [group.report for group in self.groups if group.report.calls]

    def put_on(self, pl_module: LightningModule) -> None:
        """In place of any other selection."""
        uninstall(pl_module)
        for choice, group in self._installed:
            install(choice.module, choice.name, group)
        if self.choices or self.steps:
            pl_module._compiled = True  # type: ignore[assignment]  # noqa: SLF001  (NeMo's mark, which scripts read)
        else:
            vars(pl_module).pop("_compiled", None)

    def let_go(self) -> None:
        """Once a Trainer call is over, nothing of ours keeps the model's modules alive."""
        self.choices = []
        self._installed = []

    def scope(self, pl_module: nn.Module) -> Scope:
        return Scope(
            paths={module: name for name, module in pl_module.named_modules()},
            selected=self.modules,
            of_others=self._parts_of_others(self._step if self._auto is None else self._auto),
            has_step=bool(self.steps),
            may_widen=self.widens,
            may_merge=self.is_auto and not self._several_passes,
        )

    def _first_with(self, selector: str) -> int | None:
        return next((i for i, config in enumerate(self._configs) if config.module_selector == selector), None)

    def _selected(self, pl_module: nn.Module) -> list[SelectedModule]:
        """What the selectors name. Under a compiled step, the blocks serve wherever the step cannot be traced."""
        theirs = {part for m in pl_module.modules() if internals.compiled_by_user(m) for part in m.modules()}
        if self._step is not None and len(self._configs) > 1:
            raise JitConfigError(
                "Two configs overlap: '@step' takes in all that the step runs. "
                "Keep it alone, or use '@auto', which leaves out what other configs select."
            )
        choices: list[SelectedModule] = []
        for index, config in enumerate(self._configs):
            for name, module in self._named_by(config, pl_module):
                if theirs.intersection(module.modules()):
                    self._tracker.note(f"{name} is already compiled, so it was left alone.")
                    continue
                for other in choices:
                    if other.index != index and (module in other.module.modules() or other.module in module.modules()):
                        raise JitConfigError(
                            f"Two configs overlap: one selects {other.name} and another {name}. "
                            "Give each its own module_selector."
                        )
                choices.append(SelectedModule(index, name, module))
        return choices

    def _named_by(self, config: JitConfig, pl_module: nn.Module) -> selectors.Named:
        try:
            return selectors.select(pl_module, config.module_selector)
        except selectors.NothingToCompile:
            if self._tracker.policy.insists(config) and config.module_selector not in (selectors.AUTO, selectors.STEP):
                raise
            return []

    def _choose_steps(self, pl_module: LightningModule, code: StepCode) -> None:
        several_passes = self._several_passes
        index = self._step
        if index is not None:
            self.choices += self._widened(pl_module, index)
        apart = list(self.choices) if several_passes else []
        if self._auto is not None:
            own = [(choice.name, choice.module) for choice in self.choices if choice.index == self._auto]
            if self.widening.step or widening.calls_for_step(pl_module, own, code, several_passes):
                index = self._auto
            self.choices += self._widened(pl_module, self._auto)
            selected = [(choice.name, choice.module) for choice in self.choices]
            blocks = [] if self.widening.merged else widening.shared_blocks(pl_module, selected)
            apart = [c for c in self.choices if several_passes or c.index != index or c.module in blocks]
        self.steps = {}
        compiled_by_user = [module for module in pl_module.modules() if internals.compiled_by_user(module)]
        if index is None or pl_module in compiled_by_user or (self.is_auto and compiled_by_user):
            return
        for name in (name for name in STEPS if callable(getattr(pl_module, name))):  # None switches a step off
            if name not in self._groups:
                self._groups[name] = StepGroup(self._configs[index], pl_module, name, self._tracker, self.is_auto)
            group = self._groups[name]
            assert isinstance(group, StepGroup)
            group.keep_apart([choice.module for choice in apart] + compiled_by_user)
            group.inside = weakref.WeakSet(choice.module for choice in self.choices if choice not in apart)
            self.steps[name] = group

    def _widened(self, pl_module: nn.Module, index: int) -> list[SelectedModule]:
        taken = self.modules
        found = widening.other_networks(pl_module, taken)
        for path in self.widening.paths:
            with suppress(AttributeError):  # a checkpoint's path, in a model that has changed since
                found += selectors.blocks_or_whole(path, pl_module.get_submodule(path))
        of_others = self._parts_of_others(index)
        choices = []
        for name, module in found:
            if module not in of_others and widening.is_free(module, taken):
                choices.append(SelectedModule(index, name, module, widened=True))
                taken.add(module)
        return choices

    def _parts_of_others(self, index: int | None) -> set[nn.Module]:
        return {part for choice in self.choices if choice.index != index for part in choice.module.modules()}

    def _group_of(self, choice: SelectedModule) -> Group:
        key = (choice.index, choice.widened, selectors.structure(choice.module))
        if key not in self._groups:
            kind = type(choice.module).__name__
            self._groups[key] = Group(self._configs[choice.index], kind, choice.name, self._tracker, choice.widened)
        return self._groups[key]
