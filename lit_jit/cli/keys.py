"""A recipe's flat, typed keys: from its signature, and the values that each admits."""

import difflib
import inspect
import re
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from lit_jit.cli.settings import flat_parameters
from lit_jit.train.errors import RunError

Keys = dict[str, inspect.Parameter]
Value = str | int | float | bool | Path | list[str] | None
Values = dict[str, Value]

TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_TEMPLATES = ("prompt", "completion")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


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
    options = [item for item in choices(key) if item != list[str]]
    names = ["none" if item is types.NoneType else getattr(item, "__name__", str(item)) for item in options]
    return " | ".join(names)


def parse(keys: Keys, name: str, text: object, place: str = "") -> Value:
    """A value as typed on the command line. Anything but text is refused."""
    options = choices(key_named(keys, name))
    if not isinstance(text, str):
        is_a_template = isinstance(text, dict | list) and str in options
        hint = " Put quotes around a text that starts with a bracket or a brace." if is_a_template else ""
        raise RunError(f"{name} cannot be {text!r:.80}{place}. Give {spell(keys[name])}.{hint}")
    if types.NoneType in options and text.lower() in ("none", "null"):
        return None
    for option in options:
        with suppress(KeyError, ValueError):
            if option is bool:
                return TRUTH[text.lower()]
            if option in (int, float, str, Path):
                return option(text)
            if str(option) == text:
                return option
    raise RunError(f"{name} cannot be {text!r:.80}{place}. Give {spell(keys[name])}.")


def unescaped(key: inspect.Parameter, text: str) -> str:
    """A line break in a template is awkward to type. A recipe that describes the key itself means something else."""
    if key.name not in _TEMPLATES or own_help(key):
        return text
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text)


def admits(key: inspect.Parameter, value: object) -> bool:
    options = choices(key)
    if isinstance(value, list):
        return list[str] in options and bool(value) and all(type(item) is str for item in value)
    stands_for_float = type(value) is int and float in options
    is_literal = any(type(option) is type(value) and option == value for option in options)
    return type(value) in options or stands_for_float or is_literal


def key_named(keys: Keys, name: str, place: str = "") -> inspect.Parameter:
    if name not in keys:
        close = difflib.get_close_matches(name, keys, 1) or (["lr"] if name == "learning_rate" else [])
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise RunError(f"Unknown key {name!r}{place}. {hint}--help lists the keys.")
    return keys[name]
