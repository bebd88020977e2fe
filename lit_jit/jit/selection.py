"""Brings a LightningModule in line with the configs: which modules and steps are compiled, and by which group."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lit_jit.jit import dynamo, select, widen
from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.group import Group
from lit_jit.jit.install import install, uninstall
from lit_jit.jit.step import STEPS, StepGroup
from lit_jit.jit.step_code import StepCode, read_habits, read_step
from lit_jit.jit.tracker import Tracker
from lit_jit.jit.widen import Leftover, Widening
from lit_jit.lightning_internals import callbacks_of


@dataclass
class Choice:
    index: int  # of its config
    name: str
    module: nn.Module
    widened: bool = False


class Selection:
    """Groups outlive `refresh`, so repeating it compiles nothing again."""

    def __init__(self, configs: Sequence[JitConfig], tracker: Tracker) -> None:
        self.choices: list[Choice] = []
        self.steps: dict[str, StepGroup] = {}
        self.widening = Widening()
        self._configs = configs
        self._tracker = tracker
        self._groups: dict[Hashable, Group] = {}
        self._installed: list[tuple[Choice, Group]] = []
        self._code: StepCode | None = None
        self._several_passes = False
        self._auto = self._first_with(select.AUTO)
        self._step = self._first_with(select.STEP)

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
            self._tracker.code = read_habits(pl_module, callbacks_of(trainer))
        # One graph would tie together what separate backward passes need apart.
        self._several_passes = len(trainer.optimizers) > 1 or self._tracker.code.takes_gradients
        self.choices = self._selected(pl_module)
        self._choose_steps(pl_module, self._code, self._several_passes)

        for group in self.groups:
            group.report.calls = {name: count for name, count in group.report.calls.items() if count}
        self._installed = [(choice, self._group_of(choice)) for choice in self.choices]
        for choice, group in self._installed:
            if not choice.widened and not self.steps:  # the others are listed from their first call on
                group.report.calls.setdefault(choice.name, 0)
        self._tracker.report.modules = [group.report for group in self.groups if group.report.calls]
        self.put_on(pl_module)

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

    def merge(self) -> bool:
        """Has "@auto" compile the step with its blocks inside. Returns whether anything has changed."""
        if not self.is_auto or self._several_passes or self.widening.merged or self.widening.step is False:
            return False
        self.widening.step = True
        self.widening.merged = True
        return True

    def widen(self, pl_module: nn.Module, found: list[Leftover], coverage: float) -> bool:
        """Takes in what a measured step left eager. Returns whether anything has changed."""
        to_beat = self.widening.step_must_beat
        self.widening.step_must_beat = None
        if to_beat is not None and coverage < to_beat + 0.01:
            self.widening.step = False
            return True
        if not self.widens or coverage >= widen.ENOUGH:
            return False
        of_others = self._parts_of_others(self._step if self._auto is None else self._auto)
        found = [leftover for leftover in found if leftover.module not in of_others]
        modules, expected = widen.worth_selecting(found, coverage)
        loose = sum(item.share for item in found if not item.selectable and item.module not in self.modules)
        bypassed = any(part in modules for choice in self.choices for part in choice.module.modules())
        if not self.steps and self.widening.step is None and (bypassed or (expected < widen.ENOUGH and loose > 0.02)):
            self.widening.step = True
            self.widening.step_must_beat = None if bypassed else expected
            modules = [] if bypassed else modules
            self._add_paths(pl_module, modules)
            return True
        return self._add_paths(pl_module, modules)

    def _add_paths(self, pl_module: nn.Module, modules: list[nn.Module]) -> bool:
        """Whether any is new."""
        paths = [name for name, module in pl_module.named_modules() if module in modules]
        new = [path for path in paths if path not in self.widening.paths]
        self.widening.paths += new
        return bool(new)

    def _first_with(self, selector: str) -> int | None:
        return next((i for i, config in enumerate(self._configs) if config.module_selector == selector), None)

    def _selected(self, pl_module: nn.Module) -> list[Choice]:
        """What the selectors name. Under a compiled step, the blocks serve wherever the step cannot be traced."""
        theirs = {part for m in pl_module.modules() if dynamo.compiled_by_user(m) for part in m.modules()}
        if self._step is not None and len(self._configs) > 1:
            raise JitConfigError(
                "Two configs overlap: '@step' takes in all that the step runs. "
                "Keep it alone, or use '@auto', which leaves out what other configs select."
            )
        choices: list[Choice] = []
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
                choices.append(Choice(index, name, module))
        return choices

    def _named_by(self, config: JitConfig, pl_module: nn.Module) -> select.Named:
        try:
            return select.select(pl_module, config.module_selector)
        except select.NothingToCompile:
            insists = config.on_error == "raise" and not self._tracker.on_trial
            if insists and config.module_selector not in (select.AUTO, select.STEP):
                raise
            return []

    def _choose_steps(self, pl_module: LightningModule, code: StepCode, several_passes: bool) -> None:
        index = self._step
        if index is not None:
            self.choices += self._widened(pl_module, index)
        apart = list(self.choices) if several_passes else []
        if self._auto is not None:
            own = [(choice.name, choice.module) for choice in self.choices if choice.index == self._auto]
            if self.widening.step or widen.calls_for_step(pl_module, own, code, several_passes):
                index = self._auto
            self.choices += self._widened(pl_module, self._auto)
            selected = [(choice.name, choice.module) for choice in self.choices]
            blocks = [] if self.widening.merged else widen.shared_blocks(pl_module, selected)
            apart = [c for c in self.choices if several_passes or c.index != index or c.module in blocks]
        self.steps = {}
        compiled_by_user = [module for module in pl_module.modules() if dynamo.compiled_by_user(module)]
        if index is None or pl_module in compiled_by_user or (self.is_auto and compiled_by_user):
            return
        for name in STEPS:
            if name not in self._groups:
                self._groups[name] = StepGroup(self._configs[index], pl_module, name, self._tracker, self.is_auto)
            group = self._groups[name]
            assert isinstance(group, StepGroup)
            group.keep_apart([choice.module for choice in apart] + compiled_by_user)
            group.inside = weakref.WeakSet(choice.module for choice in self.choices if choice not in apart)
            self.steps[name] = group

    def _widened(self, pl_module: nn.Module, index: int) -> list[Choice]:
        taken = self.modules
        found = widen.other_networks(pl_module, taken)
        for path in self.widening.paths:
            with suppress(AttributeError):  # a checkpoint's path, in a model that has changed since
                found += select.blocks_or_whole(path, pl_module.get_submodule(path))
        of_others = self._parts_of_others(index)
        choices = []
        for name, module in found:
            if module not in of_others and widen.is_free(module, taken):
                choices.append(Choice(index, name, module, widened=True))
                taken.add(module)
        return choices

    def _parts_of_others(self, index: int | None) -> set[nn.Module]:
        return {part for choice in self.choices if choice.index != index for part in choice.module.modules()}

    def _group_of(self, choice: Choice) -> Group:
        key = (choice.index, choice.widened, select.structure(choice.module))
        if key not in self._groups:
            kind = type(choice.module).__name__
            self._groups[key] = Group(self._configs[choice.index], kind, choice.name, self._tracker, choice.widened)
        return self._groups[key]
