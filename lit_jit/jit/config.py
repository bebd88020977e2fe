"""What to compile, and with which backend."""

from collections.abc import Mapping, MutableSequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from lit_jit.jit.errors import JitConfigError


@dataclass
class JitConfig:
    """Settings for one part of a model.

    Args:
        module_selector: `"@blocks"` for the repeated blocks, `"@step"` for `training_step` and its like, `""` for the
            whole inner module, or a dotted path with wildcards such as `"layers.*.mlp"`. `"@auto"` starts from the
            blocks, and widens that where it would leave much of the step eager.
        use_torch: Use torch.compile. `None` means yes, unless another backend is chosen.
        torch_kwargs: Arguments for `torch.compile`.
        use_thunder: Use Lightning Thunder.
        profile_thunder: Time each Thunder region, and mark it for the torch profiler and NVTX.
        thunder_kwargs: Arguments for `thunder.jit`.
        use_onnxruntime: Use ONNX Runtime.
        on_error: `"eager"` warns and goes on when compiling fails; `"raise"` stops.
        check: Compare each graph with eager, at its first call and then ever more rarely.
        verify: Compare compiled and eager results on the first batch, and time both.
        cache_dir: Keep compiled code here between runs. The folder holds code, so it must be trusted.
        dump_dir: Write each graph here in the backend's readable form.
    """

    module_selector: str | None = "@auto"
    use_torch: bool | None = None
    torch_kwargs: dict[str, Any] = field(default_factory=dict)
    use_thunder: bool = False
    profile_thunder: bool = False
    _: KW_ONLY
    thunder_kwargs: dict[str, Any] = field(default_factory=dict)
    use_onnxruntime: bool = False
    on_error: Literal["eager", "raise"] = "eager"
    verify: bool = False
    cache_dir: str | Path | None = None
    dump_dir: str | Path | None = None
    check: bool = True

    def __post_init__(self) -> None:
        backend_name(self)
        if self.on_error not in ("eager", "raise"):
            raise JitConfigError(f"on_error is {self.on_error!r}. Use 'eager' or 'raise'.")
        if not isinstance(self.module_selector, str | None):
            raise JitConfigError(
                f"module_selector is {self.module_selector!r}. Give one string, such as '@blocks' or 'layers.*'; "
                "for several parts give JitTransform a list of configs."
            )
        for name in ("torch_kwargs", "thunder_kwargs"):
            value = getattr(self, name)
            if not isinstance(value, Mapping):
                raise JitConfigError(f"{name} is {value!r}. Give a dict of keyword arguments.")
            setattr(self, name, _plain(value))


def _plain(value: object) -> object:
    """Hydra's containers are no dicts and lists, and torch takes only those."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, MutableSequence) else value


def as_config(given: object) -> JitConfig:
    """A mapping holds the arguments of one."""
    if isinstance(given, JitConfig):
        return given
    if not isinstance(given, Mapping):
        raise JitConfigError(
            f"JitTransform got {given!r}. Give it a JitConfig, a dict of its arguments, or a list of them."
        )
    known = [item.name for item in fields(JitConfig)]
    if unknown := [name for name in given if name not in known]:
        raise JitConfigError(f"The config has {unknown[0]!r}, but JitConfig takes {', '.join(known)}.")
    return JitConfig(**given)


def backend_name(config: JitConfig) -> str | None:
    """The backend that `config` chooses, or None when compiling is off."""
    chosen = [name for name in ("torch", "thunder", "onnxruntime") if getattr(config, f"use_{name}")]
    if len(chosen) > 1:
        raise JitConfigError(
            f"{' and '.join(f'use_{name}' for name in chosen)} are set together, but a config has one backend. "
            "Keep one, or give JitTransform a list of configs that select different modules."
        )
    if chosen:
        return chosen[0]
    return "torch" if config.use_torch is None else None


def unused_options(config: JitConfig) -> list[str]:
    """Options that are set, but belong to a backend other than the chosen one."""
    owners = {"torch_kwargs": "torch", "thunder_kwargs": "thunder", "profile_thunder": "thunder"}
    return [name for name, owner in owners.items() if getattr(config, name) and owner != backend_name(config)]
