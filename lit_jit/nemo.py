"""NeMo 2's spellings and defaults, so that its scripts run with only their imports changed. See docs/migrating.md."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self, TypeVar, cast

import fiddle as fdl
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

import lit_jit
from lit_jit import JitTransform, optim
from lit_jit.data.hf_datamodule import HFDatasetDataModule
from lit_jit.data.sft_datamodule import SquadDataModule
from lit_jit.data.sources.tables import TableSource
from lit_jit.jit import config
from lit_jit.train.hardware import split_batch

__all__ = ["JitConfig", "JitTransform", "fn", "io", "llm", "nl", "track_io"]

Value = TypeVar("Value")


@dataclass
class JitConfig(config.JitConfig):
    """The whole inner module, and off until a backend is chosen."""

    module_selector: str | None = ""
    use_torch: bool | None = False


class _HFDatasetDataModule(HFDatasetDataModule):
    def __init__(
        self,
        path_or_dataset: TableSource,
        *args: Any,  # noqa: ANN401  (passed on)
        global_batch_size: int | None = None,
        **options: Any,  # noqa: ANN401
    ) -> None:
        super().__init__(path_or_dataset, *args, **options)
        self.global_batch_size = global_batch_size


class _SquadDataModule(SquadDataModule):
    def __init__(self, *args: Any, global_batch_size: int | None = None, **options: Any) -> None:  # noqa: ANN401
        super().__init__(*args, **options)
        self.global_batch_size = global_batch_size


def _finetune(
    model: LightningModule,
    data: LightningDataModule,
    trainer: Trainer,
    *args: Any,  # noqa: ANN401  (passed on)
    **options: Any,  # noqa: ANN401
) -> Path:
    """`lit_jit.finetune`, with gradient accumulation following from the datamodule's `global_batch_size`."""
    if total := getattr(data, "global_batch_size", None):
        ranks = trainer.num_devices * trainer.num_nodes
        sized = cast(_HFDatasetDataModule, data)
        sized.micro_batch_size, accumulate = split_batch(total, sized.micro_batch_size, ranks, preferred=1)
        if trainer.accumulate_grad_batches not in (1, accumulate):
            raise ValueError(
                f"global_batch_size={total} means accumulating {accumulate} batch(es), but the Trainer has "
                f"accumulate_grad_batches={trainer.accumulate_grad_batches}. Remove one of the two."
            )
        trainer.accumulate_grad_batches = accumulate
    return lit_jit.finetune(model, data, trainer, *args, **options)


def _as_recorded(value: Value) -> Value | fdl.Config:
    """An argument that was itself recorded becomes a nested config."""
    if isinstance(value, type):
        return value
    return getattr(value, "__dict__", {}).get("__io__", value)


def _record(instance: object, args: tuple, kwargs: dict[str, object]) -> None:
    args = tuple(map(_as_recorded, args))
    kwargs = {name: _as_recorded(value) for name, value in kwargs.items()}
    vars(instance).setdefault("__io__", fdl.Config(type(instance), *args, **kwargs))


class IOMixin:
    """Records the constructor's arguments as a fiddle config at `__io__`."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Not by wrapping __init__, whose stack frames `save_hyperparameters` reads.
        instance = super().__new__(cls)
        _record(instance, args, kwargs)
        return instance

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        signature = inspect.signature(cls.__init__)  # fiddle would otherwise read that of __new__
        cls.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]


def track_io(cls: type[Value]) -> type[Value]:
    """`IOMixin`, as a class decorator."""
    original = cls.__init__

    @functools.wraps(original)
    def __init__(self: Value, *args: object, **kwargs: object) -> None:
        _record(self, args, kwargs)
        original(self, *args, **kwargs)

    cls.__init__ = __init__  # type: ignore[assignment, method-assign]
    return cls


class FNMixin:
    """Functions over a module and its submodules."""

    def forall(self, func: Callable[[nn.Module], object], recurse: bool = False) -> bool:
        """Whether `func` holds for this module, and with `recurse` for all inside it."""
        root = cast(nn.Module, self)
        return all(func(module) for module in (root.modules() if recurse else [root]))

    def map(self, func: Callable[..., nn.Module | None], leaf_only: bool = False) -> nn.Module:
        """Replace this module and all inside it by what `func` returns, which may also take `name` and `prefix`.

        With `leaf_only`, `func` sees only modules that hold parameters themselves.
        """
        wanted = inspect.signature(func).parameters
        done: dict[nn.Module, nn.Module] = {}

        def visit(module: nn.Module, path: str) -> nn.Module:
            if module not in done:
                children = list(module._modules.items())  # noqa: SLF001  (named_children skips repeats)
                prefix, _, name = path.rpartition(".")
                place = {key: value for key, value in (("name", name), ("prefix", prefix)) if key in wanted}
                applies = not leaf_only or any(True for _ in module.parameters(recurse=False))
                result = func(module, **place) if applies else None
                done[module] = module if result is None else result
                for key, child in children:
                    if child is not None:
                        setattr(module, key, visit(child, f"{path}.{key}".lstrip(".")))
            return done[module]

        return visit(cast(nn.Module, self), "")

    walk = map  # NeMo's map descends too

    def freeze(self) -> None:
        cast(nn.Module, self).requires_grad_(False)

    def unfreeze(self) -> None:
        cast(nn.Module, self).requires_grad_(True)


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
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
