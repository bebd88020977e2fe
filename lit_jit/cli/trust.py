"""A run folder may come from anyone, so its saved settings must not run code that came with it."""

import os
from pathlib import Path

from lit_jit.cli.console import warn
from lit_jit.cli.keys import Values


def without_own_code(saved: Values, folder: Path, overrides: Values) -> Values:
    """`saved` is from a config in `folder`. What the user gives in `overrides` is their own choice, and stays."""
    safe = dict(saved)
    if "cache_dir" not in overrides and _lies_inside(saved.get("cache_dir"), folder):
        safe["cache_dir"] = None
        warn(
            f"The saved cache_dir {saved['cache_dir']} lies inside the run's folder and holds compiled code, so it is "
            "not used. If you trust it, give cache_dir= on the command line."
        )
    if "trust_remote_code" in overrides or not saved.get("trust_remote_code"):
        return safe
    model = overrides.get("model", saved.get("model"))
    if _lies_inside(model, folder):
        safe["trust_remote_code"] = False
        warn(
            f"The model {model} lies inside the run's folder, so its saved trust_remote_code is not applied. "
            "If you trust its code, give trust_remote_code=true on the command line."
        )
    else:
        warn(
            f"The settings saved in {folder} have trust_remote_code=true, so any code that comes with {model} will "
            "run. Give trust_remote_code=false to refuse."
        )
    return safe


def _lies_inside(path: object, folder: Path) -> bool:
    """By its name, or by where its links lead."""
    if not isinstance(path, str | Path):
        return False
    spellings = (os.path.abspath, os.path.realpath)
    candidates = [Path(spell(os.path.expanduser(path))) for spell in spellings]
    return any(candidate.is_relative_to(spell(folder)) for candidate in candidates for spell in spellings)
