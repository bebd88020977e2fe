"""Gathers a recipe's values from everywhere that they can be given."""

import argparse
import inspect
from pathlib import Path

from lit_jit.cli import config_file
from lit_jit.cli.console import warn
from lit_jit.cli.keys import Keys, Values, choices, key_named, parse, unescaped
from lit_jit.cli.parser import flag_of
from lit_jit.cli.trust import without_own_code
from lit_jit.train import ownership
from lit_jit.train.errors import RunError

_RUN_LENGTH = ("epochs", "max_steps")
_SOURCES = ("data", "val_data")


def gather_values(arguments: argparse.Namespace, keys: Keys) -> Values:
    """Defaults, then the resumed run's settings, then --config, then the command line."""
    texts = _texts(arguments.settings, keys)
    typed = {name: parse(keys, name, given[-1]) for name, given in texts.items()}
    from_config = _config_values(arguments.config, keys, typed) if arguments.config else {}
    resumed = _from_resumed_run(from_config | typed, keys)
    values = {name: key.default for name, key in keys.items()}
    for layer in (resumed, from_config, typed):
        if any(layer.get(name) is not None for name in _RUN_LENGTH):  # either replaces the other
            values |= {name: None for name in _RUN_LENGTH if name in keys}
        values |= layer
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise RunError(f"This recipe needs {flag_of(name)}.")
    if values.get("mix") and "data" in _texts(arguments.pairs, keys) and "data" in _texts(arguments.flags, keys):
        raise RunError("The order of --data and data= is unclear, and mix depends on it. Write all in one form.")
    return values | _repeated(texts, keys, mixes=bool(values.get("mix")))


def _texts(settings: list[str], keys: Keys) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    for pair in settings:
        name, equals, text = pair.partition("=")
        if not equals:
            raise RunError(f"{pair!r} is neither a flag nor key=value. Quote values that hold spaces.")
        key = key_named(keys, name.replace("-", "_"))
        texts.setdefault(key.name, []).append(unescaped(key, text))
    return texts


def _repeated(texts: dict[str, list[str]], keys: Keys, mixes: bool) -> Values:
    """Without `mix` the last source wins, as the last of any setting does."""
    several: Values = {}
    for name in (name for name in _SOURCES if len(texts.get(name, ())) > 1):
        takes_several = list[str] in choices(keys[name])
        if mixes and takes_several:
            several[name] = texts[name]
        else:
            fix = " To use them all, add mix=all." if takes_several else ""
            warn(
                f"{flag_of(name)} is given {len(texts[name])} times, and only the last is used: {texts[name][-1]}.{fix}"
            )
    return several


def _config_values(path: Path, keys: Keys, typed: Values) -> Values:
    content = config_file.read(path)
    values = config_file.values_in(content, keys, path)
    is_a_runs = "resolved" in content
    if is_a_runs:  # running it again makes a new run
        values.pop("out", None)
        values.pop("resume", None)
    return without_own_code(values, path.parent, typed) if is_a_runs or path.name == "config.json" else values


def _from_resumed_run(given: Values, keys: Keys) -> Values:
    if not given.get("resume"):
        return {}
    if not given.get("out"):
        raise RunError("--resume needs --out, the folder of the run to go on with.")
    path = Path(str(given["out"]), "config.json").expanduser()
    if not ownership.is_run_config(path):
        return {}
    return without_own_code(config_file.values_in(config_file.read(path), keys, path), path.parent, given)
