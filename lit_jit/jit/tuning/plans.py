"""The ways to run a step. A plan is a set of options."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

from torch.fx import GraphModule

from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.selection.selectors import AUTO
from lit_jit.jit.tuning.options import all_options
from lit_jit.jit.tuning.options.base import Option

_EAGER = "eager"
# With eager's random numbers, a graph can be checked exactly.
_INDUCTOR_BASE = {"fallback_random": True, "layout_optimization": False}


@dataclass(frozen=True)
class Plan:
    """One way to run the step. With no option, it is the user's own eager step."""

    options: frozenset[Option] = frozenset()

    @staticmethod
    def named(name: str) -> "Plan":
        known = {option.name: option for option in all_options()}
        plan = Plan()
        for part in name.split(" + "):
            if part == _EAGER:
                continue
            if part not in known:
                raise JitConfigError(
                    f"tune={name!r} names no plan, since {part!r} is unknown. Use True to search, the name in an "
                    f"earlier run's report.plan, or some of these joined by ' + ': {', '.join([_EAGER, *known])}."
                )
            plan = Plan(plan.options | {known[part]})
        selectors = sum(option.selector is not None for option in plan.options)
        if selectors > 1 or (not selectors and any(option.refines for option in plan.options)):
            raise JitConfigError(f"tune={name!r} must say once what to compile. Give it 'blocks' or 'whole step'.")
        for one, other in combinations(sorted(plan.options, key=lambda option: option.order), 2):
            if one.excludes(other):
                raise JitConfigError(f"tune={name!r} joins {one.name!r} with {other.name!r}. Use 'blocks' beside it.")
        return plan

    @property
    def name(self) -> str:
        """What is compiled comes first. What changes the process comes last, but for what acts between steps."""
        options = sorted(self.options, key=_place_in_a_name)
        return " + ".join([_EAGER] * (not self.compiles) + [option.name for option in options])

    @property
    def selector(self) -> str | None:
        return next((option.selector for option in self.options if option.selector), None)

    @property
    def compiles(self) -> bool:
        return self.selector is not None

    @property
    def for_compiler(self) -> "Plan":
        """The options that its graphs depend on. Plans that agree in these share their compiled code."""
        options = (o for o in self.options if o.selector or o.refines or o.inductor or o.rewrite or o.changes_graphs)
        return Plan(frozenset(options if self.compiles else ()))

    @property
    def for_steps(self) -> "Plan":
        return Plan(frozenset(option for option in self.options if option.loop is None))

    @property
    def inductor_options(self) -> dict[str, object]:
        return _INDUCTOR_BASE | {key: value for option in self.options for key, value in option.inductor.items()}

    def adding(self, option: Option, replaced: Collection[str] = ()) -> "Plan":
        kept = (
            other for other in self.options if other.name not in replaced and not (option.selector and other.selector)
        )
        return Plan(frozenset({*kept, option}))

    def without(self, option: Option) -> "Plan":
        return Plan(self.options - {option})

    def rewrite(self, graph: GraphModule) -> GraphModule:
        """In place. Returns the graph's eager form, which is what it is checked against and falls back on."""
        eager = graph
        for option in sorted(self.options, key=lambda option: (not option.redraws, option.order)):
            if option.rewrite and not option.redraws and eager is graph:
                eager = GraphModule(graph, copy.deepcopy(graph.graph))
            if option.rewrite:
                option.rewrite(graph)
        return eager

    def configs(self, users: Sequence[JitConfig]) -> list[JitConfig]:
        """The user's configs, with this plan's values in the fields that they left at their defaults."""
        return [self._filled(config) for config in users] if self.compiles else []

    def _filled(self, config: JitConfig) -> JitConfig:
        if config.module_selector == AUTO:
            config = dataclasses.replace(config, module_selector=self.selector)
        if config.torch_kwargs or backend_name(config) != "torch":
            return config
        if config.use_torch is None and any(option.backend == "thunder" for option in self.options):
            return dataclasses.replace(config, use_thunder=True)
        return dataclasses.replace(config, torch_kwargs={"options": self.inductor_options})


def _place_in_a_name(option: Option) -> tuple:
    is_last = (option.loop is not None, option.is_process_wide)
    return not option.selector, not (option.refines or option.rewrite), is_last, option.order, option.name
