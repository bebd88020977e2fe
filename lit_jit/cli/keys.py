"""A recipe's flat, typed keys: from its signature, with values from the command line and from a saved config."""

import difflib
import inspect
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from lit_jit import formats
from lit_jit.cli.settings import flat_parameters
from lit_jit.train.errors import RunError
from lit_jit.train.json_files import read_json

Keys = dict[str, inspect.Parameter]
Value = str | int | float | bool | Path | None
Values = dict[str, Value]

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def keys_of(recipe: Callable) -> Keys:
    """A recipe that takes `**settings` passes them on to `finetune_config`."""
    own = inspect.signature(recipe, eval_str=True).parameters.values()
    keys = {key.name: key for key in own if key.kind in (key.KEYWORD_ONLY, key.POSITIONAL_OR_KEYWORD)}
    if any(key.kind is key.VAR_KEYWORD for key in own):
        keys |= {key.name: key for key in flat_parameters() if key.name not in keys}
    return keys


def own_help(key: inspect.Parameter) -> str | None:
    """The text in `Annotated[type, text]`."""
    is_annotated = typing.get_origin(key.annotation) is Annotated
    return str(typing.get_args(key.annotation)[1]) if is_annotated else None


def choices(key: inspect.Parameter) -> list:
    """The types and literal values that a key admits."""
    hint = typing.get_args(key.annotation)[0] if own_help(key) else key.annotation
    if hint is key.empty:
        hint = str if key.default in (None, key.empty) else type(key.default)
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    found: list = []
    for member in typing.get_args(hint) if is_union else [hint]:
        found += typing.get_args(member) if typing.get_origin(member) is Literal else [member]
    return found


def spell(key: inspect.Parameter) -> str:
    names = ["none" if item is types.NoneType else getattr(item, "__name__", str(item)) for item in choices(key)]
    return " | ".join(names)


def parse(keys: Keys, name: str, text: str) -> Value:
    """A value as typed on the command line."""
    options = choices(_key(keys, name))
    if types.NoneType in options and text.lower() in ("none", "null"):
        return None
    for option in options:
        with suppress(KeyError, ValueError):
            if option is bool:
                return _TRUTH[text.lower()]
            if option in (int, float, str, Path):
                return option(text)
            if str(option) == text:
                return option
    raise RunError(f"{name} cannot be {text!r}. Give {spell(keys[name])}.")


def load(keys: Keys, path: Path) -> Values:
    """The values in a run's config.json, or in a plain JSON object. Nothing in it is imported or called."""
    content = read_json(path, formats.CONFIG)
    content.pop(formats.VERSION_KEY, None)
    stored = content.get("settings", content)
    if not isinstance(stored, dict):
        raise RunError(f"{path}: 'settings' must be an object of keys and values.")
    values = {}
    for name, value in stored.items():
        if _admits(_key(keys, name, f" in {path}"), value):
            values[name] = value
        else:
            values[name] = parse(keys, name, value if isinstance(value, str) else f"{value!r:.80} (in {path})")
    return values


def _admits(key: inspect.Parameter, value: Value) -> bool:
    options = choices(key)
    stands_for_float = type(value) is int and float in options
    is_literal = any(type(option) is type(value) and option == value for option in options)
    return type(value) in options or stands_for_float or is_literal


def _key(keys: Keys, name: str, place: str = "") -> inspect.Parameter:
    if name not in keys:
        close = difflib.get_close_matches(name, keys, 1) or (["lr"] if name == "learning_rate" else [])
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise RunError(f"Unknown key {name!r}{place}. {hint}--help lists the keys.")
    return keys[name]
