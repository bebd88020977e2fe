"""A recipe's flat, typed settings: from its signature, from the command line and from a saved config."""

import difflib
import inspect
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from lit_jit.train.errors import RunError
from lit_jit.train.files import read_json
from lit_jit.train.recipe import finetune_config

Keys = dict[str, inspect.Parameter]

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def keys_of(recipe: Callable[..., Any]) -> Keys:
    """A recipe that takes `**settings` passes them on to `finetune_config`."""
    own = inspect.signature(recipe, eval_str=True).parameters.values()
    keys = {p.name: p for p in own if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
    if any(p.kind is p.VAR_KEYWORD for p in own):
        shared = inspect.signature(finetune_config).parameters.values()
        keys |= {p.name: p for p in shared if p.kind is p.KEYWORD_ONLY and p.name not in keys}
    return keys


def choices(key: inspect.Parameter) -> list[Any]:
    """The types and literal values that a key admits."""
    hint = key.annotation
    if hint is key.empty:
        hint = str if key.default in (None, key.empty) else type(key.default)
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    return [item for m in members for item in (typing.get_args(m) if typing.get_origin(m) is Literal else (m,))]


def spell(key: inspect.Parameter) -> str:
    return " | ".join("none" if c is types.NoneType else getattr(c, "__name__", str(c)) for c in choices(key))


def parse(keys: Keys, name: str, text: str) -> Any:
    """A value as typed on the command line."""
    options = choices(_key(keys, name))
    if types.NoneType in options and text.lower() in ("none", "null"):
        return None
    for option in options:
        try:
            if option is bool:
                return _TRUTH[text.lower()]
            if option in (int, float, str, Path):
                return option(text)
        except (KeyError, ValueError):
            continue
        if str(option) == text:
            return option
    raise RunError(f"{name} cannot be {text!r}. Give {spell(keys[name])}.")


def load(keys: Keys, path: Path) -> dict[str, Any]:
    """The values in a run's config.json, or in a plain JSON object. Nothing in it is imported or called."""
    content = read_json(path)
    values = content.get("settings", {name: value for name, value in content.items() if name != "format_version"})
    if not isinstance(values, dict):
        raise RunError(f"{path}: 'settings' must be an object of keys and values.")
    result = {}
    for name, value in values.items():
        options = choices(_key(keys, name, f" in {path}"))
        kind = float if type(value) is int and int not in options else type(value)
        if kind not in options and not any(type(o) is type(value) and o == value for o in options):
            value = parse(keys, name, value if isinstance(value, str) else f"{value!r:.80} (in {path})")
        result[name] = value
    return result


def _key(keys: Keys, name: str, place: str = "") -> inspect.Parameter:
    if name not in keys:
        close = difflib.get_close_matches(name, keys, 1) or (["lr"] if name == "learning_rate" else [])
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise RunError(f"Unknown key {name!r}{place}. {hint}--help lists the keys.")
    return keys[name]
