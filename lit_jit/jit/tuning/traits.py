"""What is known of a run after its first step. Each option names the traits without which it is not worth a trial."""

import enum
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from lightning.pytorch import Trainer
from torch import nn

from lit_jit.heap import can_keep_freed_memory
from lit_jit.jit import dynamo, select
from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.random_state import RandomState
from lit_jit.jit.step_code import read_habits
from lit_jit.jit.tuning.layout import convolutional_networks
from lit_jit.jit.tuning.optimizer import can_fuse
from lit_jit.lightning_internals import callbacks_of
from lit_jit.protocols import HasKernels


class Trait(enum.Flag):
    NONE = 0
    CPU = enum.auto()
    CUDA = enum.auto()
    GLIBC = enum.auto()
    NO_ACCUMULATION = enum.auto()
    FUSABLE_OPTIMIZER = enum.auto()
    CONVOLUTIONS = enum.auto()
    CONVOLUTIONAL_NETWORK = enum.auto()  # that the step calls as a whole
    RANDOM = enum.auto()
    ONE_BACKWARD = enum.auto()  # a second one runs eagerly, and would need eager's random numbers
    BOUND_BY_HOST = enum.auto()
    CAN_USE_SDPA = enum.auto()
    CAN_USE_FLEX = enum.auto()
    # What the user's config leaves open.
    BLOCKS = enum.auto()
    WHOLE_STEP = enum.auto()
    OWN_SELECTION = enum.auto()
    INDUCTOR_OPTIONS = enum.auto()
    THUNDER = enum.auto()


def traits_of(trainer: Trainer, configs: Sequence[JitConfig], batch: object, before: RandomState, seed: int) -> Trait:
    """`before` and `seed` are torch's random state and seed as the step began."""
    model = trainer.lightning_module
    habits = read_habits(model, callbacks_of(trainer))
    kernels = model.other_kernels(batch) if isinstance(model, HasKernels) else ()
    holds = {
        Trait.CPU: model.device.type == "cpu",
        Trait.CUDA: model.device.type == "cuda",
        Trait.GLIBC: can_keep_freed_memory(),
        Trait.NO_ACCUMULATION: trainer.accumulate_grad_batches == 1,
        Trait.FUSABLE_OPTIMIZER: any(map(can_fuse, trainer.optimizers)),
        Trait.CONVOLUTIONS: any(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in model.modules()),
        Trait.CONVOLUTIONAL_NETWORK: bool(convolutional_networks(model)),
        Trait.RANDOM: _has_drawn(model, before, seed),
        Trait.ONE_BACKWARD: model.automatic_optimization and not habits.takes_gradients,
        Trait.CAN_USE_SDPA: "sdpa" in kernels,
        Trait.CAN_USE_FLEX: "flex" in kernels,
    }
    # A compiled call that is differentiated twice runs again eagerly, and in rare cases cannot.
    if configs and not habits.may_differentiate_twice and not dynamo.compiled_by_user(model):
        holds |= _left_open(configs, is_sharded=any(type(p) is not nn.Parameter for p in model.parameters()))
    return Trait(sum(trait.value for trait, is_true in holds.items() if is_true))


def _left_open(configs: Sequence[JitConfig], is_sharded: bool) -> dict[Trait, bool]:
    selector = configs[0].module_selector if len(configs) == 1 else None
    has_options = any(config.torch_kwargs or backend_name(config) != "torch" for config in configs)
    return {
        Trait.BLOCKS: selector in (select.AUTO, "@blocks"),
        Trait.WHOLE_STEP: selector == select.STEP or (selector == select.AUTO and not is_sharded),
        Trait.OWN_SELECTION: selector not in (select.AUTO, select.STEP, "@blocks"),
        Trait.INDUCTOR_OPTIONS: not has_options,
        Trait.THUNDER: not has_options and not any(c.use_torch for c in configs) and find_spec("thunder") is not None,
    }


def _has_drawn(model: nn.Module, before: RandomState, seed: int) -> bool:
    if torch.initial_seed() == seed:
        return not before.is_current()
    # The step has reseeded, which changes the state by itself.
    return any(isinstance(part, nn.Dropout) and part.p > 0 for part in model.modules())
