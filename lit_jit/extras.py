"""Packages that only some settings need."""

from importlib import import_module
from types import ModuleType

from lit_jit.errors import LitJitError


def import_extra(module: str, needed_for: str, error: type[LitJitError]) -> ModuleType:
    """Each such package has an extra of its own name."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as cause:
        raise error(
            f"{needed_for} needs {package} ({cause}). Run: pip install {package} (lit_jit[{package}])"
        ) from None
