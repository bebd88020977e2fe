"""The options that plans are made of. Every `Option` at the top level of a file in this folder is found by itself."""

import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.tuning.options.base import Option

SKIPPED = "skip= names it"
NOT_ALLOWED = "allow= does not name it"


@cache
def all_options() -> tuple[Option, ...]:
    """By their `order`."""
    modules = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Option)}
    return tuple(sorted(found, key=lambda option: (option.order, option.name)))


def step_options() -> list[Option]:
    """Those that the search races."""
    return [option for option in all_options() if option.loop is None]


def check_names_given(allow: Iterable[str], skip: Iterable[str]) -> None:
    known = [option.name for option in all_options()]
    if unknown := [name for name in skip if name not in known]:
        raise JitConfigError(f"skip has {unknown[0]!r}, which is no option. Use some of these: {', '.join(known)}.")
    known = [option.name for option in all_options() if option.needs_permission]
    if unknown := [name for name in allow if name not in known]:
        raise JitConfigError(
            f"allow has {unknown[0]!r}, which needs no permission or is unknown. Use some of these: {', '.join(known)}."
        )


@dataclass(frozen=True)
class Permissions:
    """The callback's `allow` and `skip`. They bind the search and any remembered plan, but not a named one."""

    allow: Collection[str] = ()
    skip: Collection[str] = ()

    def refusal(self, option: Option) -> str | None:
        if option.name in self.skip:
            return SKIPPED
        return NOT_ALLOWED if option.needs_permission and option.name not in self.allow else None
