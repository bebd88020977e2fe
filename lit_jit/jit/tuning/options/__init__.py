"""The options that plans are made of. Every `Option` at the top level of a file in this folder is found by itself."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.tuning.options.base import Option


@cache
def all_options() -> tuple[Option, ...]:
    """In the order in which they are tried."""
    modules = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Option)}
    return tuple(sorted(found, key=lambda option: (option.order, option.name)))


def check_skipped(names: Iterable[str]) -> None:
    known = [option.name for option in all_options()]
    if unknown := [name for name in names if name not in known]:
        raise JitConfigError(f"skip has {unknown[0]!r}, which is no option. Use some of these: {', '.join(known)}.")
