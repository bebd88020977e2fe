"""The settings in a file for `--config`, or in a run's config.json, and which of them can be trusted.

Nothing in such a file is imported or called. A run folder may come from anyone, so its saved settings must not run code
either.
"""

import os
from pathlib import Path

import yaml

from lit_jit import formats
from lit_jit.cli.console import warn
from lit_jit.cli.keys import Keys, Values, admits, choices, key_named, parse, unescaped
from lit_jit.train.errors import RunError
from lit_jit.train.run_files import read_json

_COMMA_SEPARATED = ("mix", "lora_target_modules")
_PLAIN_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")]


class _Unquoted(str):
    """Its key decides its type. YAML's own rules would make text of `3e-4`, and false of `jit: off`."""


class _SingleQuoted(str):
    """YAML leaves its backslashes alone, as a shell does."""


def read(path: Path) -> dict:
    return _read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path, formats.CONFIG)


def values_in(content: dict, keys: Keys, path: Path) -> Values:
    stored = content.get("settings", content)
    if not isinstance(stored, dict):
        raise RunError(f"{path}: 'settings' must be an object of keys and values.")
    named = {name.replace("-", "_"): value for name, value in stored.items() if name != formats.VERSION_KEY}
    values = {}
    for name, value in named.items():
        key = key_named(keys, name, f" in {path}")
        if isinstance(value, _SingleQuoted):
            value = str(unescaped(key, value))
        elif isinstance(value, _Unquoted):
            value = _Unquoted(unescaped(key, value))
        elif isinstance(value, list) and name in _COMMA_SEPARATED:
            value = ",".join(map(str, value))
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = [str(item) for item in value]
        elif type(value) in (int, float) and choices(key)[0] is str:
            value = str(value)
        values[name] = value if admits(key, value) else parse(keys, name, value, f" (in {path})")
    return values


def _read_yaml(path: Path) -> dict:
    try:
        document = yaml.compose(path.read_bytes(), yaml.BaseLoader)  # nodes only: no object is constructed
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise RunError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}. Mend the file.") from None
    content = {} if document is None else _value(document, path, depth=0)
    if not isinstance(content, dict):
        raise RunError(f"{path} must hold keys with their values, one a line, such as `lr: 3e-4`.")
    return content


def _value(node: yaml.Node, path: Path, depth: int) -> object:
    place = f"{path}, line {node.start_mark.line + 1}"
    if node.tag not in _PLAIN_TAGS:
        raise RunError(f"{place}: the tag {node.tag} is not a plain value. Remove it.")
    if isinstance(node, yaml.ScalarNode):
        if node.style is not None:
            return _SingleQuoted(node.value) if node.style == "'" else node.value
        return None if node.value in ("", "~") else _Unquoted(node.value)
    if depth > 2:  # under `settings`, a key's list. An alias could nest without end.
        raise RunError(f"{place}: settings are not nested. Write one key a line, such as `lr: 3e-4`.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path, depth + 1) for item in node.value]
    content = {}
    for key, value in node.value:
        name = str(_value(key, path, depth + 1))
        if name in content:
            raise RunError(f"{path}, line {key.start_mark.line + 1}: {name!r} is given twice. Keep one.")
        content[name] = _value(value, path, depth + 1)
    return content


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
