"""NeMo 2's spellings and defaults, so that its scripts run with only their imports changed. See docs/migrating.md."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import fiddle as fdl
from lightning.pytorch import Trainer
from torch import nn

import lit_jit
from lit_jit import JitTransform, optim
from lit_jit.data.hf_datamodule import HFDatasetDataModule
from lit_jit.data.sft_datamodule import SquadDataModule
from lit_jit.jit import config
from lit_jit.train.recipe import split_batch

__all__ = ["JitConfig", "JitTransform", "fn", "io", "llm", "nl", "track_io"]


@dataclass
class JitConfig(config.JitConfig):
    """The whole inner module, and off until a backend is chosen."""

    module_selector: str | None = ""
    use_torch: bool | None = False


class _HFDatasetDataModule(HFDatasetDataModule):
    def __init__(self, path_or_dataset: Any, *args: Any, global_batch_size: int | None = None, **options: Any) -> None:
        super().__init__(path_or_dataset, *args, **options)
        self.global_batch_size = global_batch_size


class _SquadDataModule(SquadDataModule):
    def __init__(self, *args: Any, global_batch_size: int | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.global_batch_size = global_batch_size


def _finetune(model: Any, data: Any, trainer: Trainer, *args: Any, **options: Any) -> Any:
    """`lit_jit.finetune`, with gradient accumulation following from the datamodule's `global_batch_size`."""
    if total := getattr(data, "global_batch_size", None):
        ranks = trainer.num_devices * trainer.num_nodes
        data.micro_batch_size, accumulate = split_batch(total, data.micro_batch_size, ranks, preferred=1)
        if trainer.accumulate_grad_batches not in (1, accumulate):
            raise ValueError(
                f"global_batch_size={total} means accumulating {accumulate} batch(es), but the Trainer has "
                f"accumulate_grad_batches={trainer.accumulate_grad_batches}. Remove one of the two."
            )
        trainer.accumulate_grad_batches = accumulate
    return lit_jit.finetune(model, data, trainer, *args, **options)


def _record(instance: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    def nested(value: Any) -> Any:
        return getattr(value, "__dict__", {}).get("__io__", value) if not isinstance(value, type) else value

    args, kwargs = tuple(map(nested, args)), {name: nested(value) for name, value in kwargs.items()}
    vars(instance).setdefault("__io__", fdl.Config(type(instance), *args, **kwargs))


class IOMixin:
    """Records the constructor's arguments as a fiddle config at `__io__`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not by wrapping __init__, whose stack frames `save_hyperparameters` reads.
        instance = super().__new__(cls)
        _record(instance, args, kwargs)
        return instance

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        signature = inspect.signature(cls.__init__)  # fiddle would otherwise read that of __new__
        cls.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]


def track_io(cls: Any) -> Any:
    """`IOMixin`, as a class decorator."""
    original = cls.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _record(self, args, kwargs)
        original(self, *args, **kwargs)

    cls.__init__ = __init__
    return cls


class FNMixin:
    """Functions over a module and its submodules."""

    def forall(self: Any, func: Callable[[nn.Module], Any], recurse: bool = False) -> bool:
        """Whether `func` holds for this module, and with `recurse` for all inside it."""
        return all(func(module) for module in (self.modules() if recurse else [self]))

    def map(self: Any, func: Callable[..., nn.Module | None], leaf_only: bool = False) -> Any:
        """Replace this module and all inside it by what `func` returns, which may also take `name` and `prefix`.

        With `leaf_only`, `func` sees only modules that hold parameters themselves.
        """
        wanted = inspect.signature(func).parameters
        done: dict[nn.Module, nn.Module] = {}

        def visit(module: nn.Module, path: str) -> nn.Module:
            if module not in done:
                children = list(module._modules.items())
                prefix, _, name = path.rpartition(".")
                place = {key: value for key, value in (("name", name), ("prefix", prefix)) if key in wanted}
                applies = not leaf_only or any(True for _ in module.parameters(recurse=False))
                result = func(module, **place) if applies else None
                done[module] = module if result is None else result
                for key, child in children:
                    if child is not None:
                        setattr(module, key, visit(child, f"{path}.{key}".lstrip(".")))
            return done[module]

        return visit(self, "")

    walk = map  # NeMo's map descends too

    def freeze(self: Any) -> None:
        self.requires_grad_(False)

    def unfreeze(self: Any) -> None:
        self.requires_grad_(True)


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"lit_jit.nemo does not support {name}; here it has {', '.join(vars(self))}. Megatron, NeMo's model "
            "classes, its logger and its checkpoint format are not supported. docs/migrating.md lists what to use."
        )


def _optimizers(kind: str) -> _Namespace:
    return _Namespace(**{name: getattr(optim, name) for name in optim.__all__ if kind in name})


nl = _Namespace(Trainer=Trainer)
io = _Namespace(IOMixin=IOMixin, track_io=track_io)
fn = _Namespace(FNMixin=FNMixin)
llm = _Namespace(
    HFDatasetDataModule=_HFDatasetDataModule,
    SquadDataModule=_SquadDataModule,
    finetune=_finetune,
    api=_Namespace(finetune=_finetune),
    sgd=_optimizers("sgd"),
    adam=_optimizers("adam"),
    fn=fn,
)
