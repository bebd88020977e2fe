"""Gathers a recipe's values from everywhere that they can be given."""

import argparse
import inspect
import re
from pathlib import Path

from lit_jit import formats
from lit_jit.cli.keys import Keys, Values, load, own_help, parse
from lit_jit.cli.parser import FLAGS
from lit_jit.cli.trust import without_own_code
from lit_jit.train import ownership
from lit_jit.train.errors import RunError
from lit_jit.train.json_files import read_json

_RUN_LENGTH = ("epochs", "max_steps")
_TEMPLATES = ("prompt", "completion")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


def gather_values(arguments: argparse.Namespace, keys: Keys) -> Values:
    """Defaults, then the resumed run's settings, then --config, then the command line."""
    typed = _typed(arguments, keys)
    from_config = _config_values(arguments.config, keys, typed) if arguments.config else {}
    resumed = _from_resumed_run(from_config | typed, keys)
    values = {name: key.default for name, key in keys.items()}
    for layer in (resumed, from_config, typed):
        if any(layer.get(name) is not None for name in _RUN_LENGTH):  # either replaces the other
            values |= {name: None for name in _RUN_LENGTH if name in keys}
        values |= layer
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            spelling = f"--{name}" if name in FLAGS else f"{name}=..."
            raise RunError(f"This recipe needs {spelling}.")
    return values


def _typed(arguments: argparse.Namespace, keys: Keys) -> Values:
    texts = {name: getattr(arguments, name) for name in FLAGS if getattr(arguments, name, None) is not None}
    for pair in arguments.pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise RunError(f"{pair!r} is neither a flag nor key=value. Quote values that hold spaces.")
        texts[name.replace("-", "_")] = text
    for name in texts.keys() & _TEMPLATES:  # shells make a real line break awkward to type
        if name in keys and own_help(keys[name]):  # a recipe's own meaning of the name
            continue
        texts[name] = re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], texts[name])
    return {name: parse(keys, name, text) for name, text in texts.items()}


def _config_values(path: Path, keys: Keys, typed: Values) -> Values:
    values = load(keys, path)
    is_a_runs = "resolved" in read_json(path, formats.CONFIG)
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
    return without_own_code(load(keys, path), path.parent, given) if ownership.is_run_config(path) else {}
