"""The ways to run a step. A plan is a set of options, and `OPTIONS` lists them in the order in which they are tried."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from lightning.pytorch import Trainer
from torch.fx import GraphModule

from lit_jit.jit import select
from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.tuning.aid import Aid, KeptHeap
from lit_jit.jit.tuning.dropout import use_fast_dropout
from lit_jit.jit.tuning.kernels import OtherKernel
from lit_jit.jit.tuning.layout import ChannelsLast
from lit_jit.jit.tuning.optimizer import FusedOptimizer
from lit_jit.jit.tuning.traits import Trait

_EAGER = "eager"
# With eager's random numbers, a graph can be checked exactly.
_INDUCTOR_BASE = {"fallback_random": True, "layout_optimization": False}


@dataclass(frozen=True, eq=False)
class Option:
    name: str
    needs: Trait
    aid: Callable[[Trainer], Aid] | None = None
    selector: str | None = None  # switches compiling on, in place of any other selector
    refines: bool = False  # whether it changes the best compiled plan, and means nothing without one
    inductor: Mapping[str, object] = field(default_factory=dict)
    rewrite: Callable[[GraphModule], None] | None = None
    copies_outputs: bool = False
    thunder: bool = False
    compile_cost: float = 1.0  # as a multiple of a usual compile
    must_gain: float = 1.02  # so that noise alone brings in nothing


def _refinement(name: str, needs: Trait, inductor: Mapping[str, object], compile_cost: float = 1.0) -> Option:
    return Option(name, needs | Trait.INDUCTOR_OPTIONS, refines=True, inductor=inductor, compile_cost=compile_cost)


HEAP = Option("heap kept", Trait.CPU | Trait.GLIBC, aid=KeptHeap)
# It does less work whatever the model, so it stays unless it shows as slower.
FUSED = Option("fused optimizer", Trait.FUSABLE_OPTIMIZER, aid=FusedOptimizer, must_gain=0.97)
CHANNELS_LAST = Option(
    "channels_last", Trait.CONVOLUTIONAL_NETWORK, aid=ChannelsLast, inductor={"layout_optimization": True}
)
BLOCKS = Option("blocks", Trait.BLOCKS, selector="@blocks")
WHOLE_STEP = Option("whole step", Trait.WHOLE_STEP, selector=select.STEP)
CUDA_GRAPHS = Option(
    "CUDA graphs",
    Trait.CUDA | Trait.NO_ACCUMULATION | Trait.ONE_BACKWARD | Trait.INDUCTOR_OPTIONS,
    refines=True,
    inductor={"triton.cudagraphs": True},
    copies_outputs=True,  # the next replay overwrites them, and the user's code may keep one
)
OPTIONS = [
    HEAP,
    FUSED,
    CHANNELS_LAST,
    BLOCKS,
    Option("selected modules", Trait.OWN_SELECTION, selector=select.AUTO),
    Option("fast dropout", Trait.CPU | Trait.RANDOM | Trait.INDUCTOR_OPTIONS, refines=True, rewrite=use_fast_dropout),
    Option("flex attention", Trait.CAN_USE_FLEX, refines=True, aid=partial(OtherKernel, kernel="flex")),
    Option("dense attention", Trait.CAN_USE_SDPA, refines=True, aid=partial(OtherKernel, kernel="sdpa")),
    WHOLE_STEP,
    CUDA_GRAPHS,
    _refinement("C++ wrapper", Trait.BOUND_BY_HOST, {"cpp_wrapper": True}),
    _refinement("inductor's layouts", Trait.CONVOLUTIONS | Trait.ONE_BACKWARD, {"layout_optimization": True}),
    _refinement("inductor's random numbers", Trait.RANDOM | Trait.ONE_BACKWARD, {"fallback_random": False}),
    _refinement("autotuning", Trait.CUDA, {"max_autotune": True, "coordinate_descent_tuning": True}, compile_cost=4),
    Option("Thunder", Trait.THUNDER | Trait.ONE_BACKWARD, refines=True, thunder=True, compile_cost=0.5),
]


@dataclass(frozen=True)
class Plan:
    """One way to run the step. With no option, it is the user's own eager step."""

    options: frozenset[Option] = frozenset()

    @staticmethod
    def named(name: str) -> "Plan":
        known = {option.name: option for option in OPTIONS}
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
        return plan

    @property
    def name(self) -> str:
        """What is compiled comes first, and the heap last."""
        options = sorted(self.options, key=lambda o: (not o.selector, not o.refines, o is HEAP, OPTIONS.index(o)))
        return " + ".join([_EAGER] * (not self.compiles) + [option.name for option in options])

    @property
    def compiles(self) -> bool:
        return any(option.selector for option in self.options)

    @property
    def for_compiler(self) -> "Plan":
        """The options that its graphs depend on. Plans that agree in these share their compiled code."""
        options = (option for option in self.options if option.selector or option.refines or option.inductor)
        return Plan(frozenset(options if self.compiles else ()))

    @property
    def inductor_options(self) -> dict[str, object]:
        return _INDUCTOR_BASE | {key: value for option in self.options for key, value in option.inductor.items()}

    def adding(self, option: Option) -> "Plan":
        kept = {other for other in self.options if not (option.selector and other.selector)}
        if option.thunder or option.inductor.get("fallback_random") is False:
            kept = {other for other in kept if not other.rewrite}
        if option.thunder:
            kept = {other for other in kept if not other.refines}
        return Plan(frozenset({*kept, option}))

    def without(self, option: Option) -> "Plan":
        return Plan(self.options - {option})

    def configs(self, users: Sequence[JitConfig]) -> list[JitConfig]:
        """The user's configs, with this plan's values in the fields that they left at their defaults."""
        selector = next((option.selector for option in self.options if option.selector), None)
        return [self._filled(config, selector) for config in users] if selector else []

    def _filled(self, config: JitConfig, selector: str) -> JitConfig:
        if config.module_selector == select.AUTO:
            config = dataclasses.replace(config, module_selector=selector)
        if config.torch_kwargs or backend_name(config) != "torch":
            return config
        if config.use_torch is None and any(option.thunder for option in self.options):
            return dataclasses.replace(config, use_thunder=True)
        return dataclasses.replace(config, torch_kwargs={"options": self.inductor_options})
