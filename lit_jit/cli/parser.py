"""A recipe's flags and its `--help`."""

import argparse
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from lit_jit.cli.keys import TRUTH, Keys, choices, own_help, spell
from lit_jit.cli.settings import help_by_heading

# Keys that the bundled recipes declare themselves.
_RECIPE_HELP = {
    "model": "a hub id, a model folder or an adapter folder",
    "data": "a hub id, a file, a folder, or 'sample'; with mix, it can be repeated",
    "val_data": "validation data, in place of a held-out part; with mix, it can be repeated",
    "prompt": r"a template over columns, such as '{question}\n'",
    "completion": "a template for the part to learn, such as '{answer}'",
}
_OWN_FLAGS = ("help", "preview", "print_config", "config")  # a key of such a name is written key=value only


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}. --help lists the settings.")


def parse_arguments(recipe: Callable, keys: Keys, argv: Sequence[str] | None) -> argparse.Namespace:
    """Its `settings` are `key=value` texts. Those of flags come first, so a `key=value` of the user's wins."""
    parser = _Parser(
        description=inspect.getdoc(recipe),
        epilog=_listing(keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flagged = [name for name in keys if name not in _OWN_FLAGS]
    for name in flagged:
        spellings = dict.fromkeys([flag_of(name), f"--{name}"])
        parser.add_argument(*spellings, dest="flags", action="append", type=f"{name}=".__add__, help=argparse.SUPPRESS)
    parser.add_argument("--preview", type=int, metavar="N", help="print the first N examples with their loss, and stop")
    parser.add_argument("--print-config", action="store_true", help="print the settings as JSON, and stop")
    parser.add_argument("--config", type=Path, metavar="FILE", help="take settings from a YAML or JSON file")
    parser.add_argument("pairs", nargs="*", metavar="key=value", help="any of the settings below")
    words = _with_truth_values(list(sys.argv[1:] if argv is None else argv), {name: keys[name] for name in flagged})
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if flags := [word for word in unknown if word.startswith("--")]:  # refused by name, with the nearest key
        unknown = [flags[0].removeprefix("--").partition("=")[0] + "="]
    arguments.flags = getattr(arguments, "flags", None) or []
    arguments.settings = [*unknown, *arguments.flags, *arguments.pairs]
    return arguments


def _with_truth_values(words: list[str], keys: Keys) -> list[str]:
    """`--lora` and `--no-lora` need no value. argparse would take a following `key=value` for one."""
    result = []
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name = word[2:].replace("-", "_") if word.startswith("--") else ""
        negated = name.removeprefix("no_")
        if name in keys and bool in choices(keys[name]):
            is_a_setting = following.startswith("--") or following.partition("=")[0].replace("-", "_") in keys
            has_value = following.lower() in TRUTH or (choices(keys[name]) != [bool] and not is_a_setting)
            word = word if has_value else f"{word}=true"
        elif name not in keys and negated in keys and bool in choices(keys[negated]):
            word = f"--{negated}=false"
        result.append(word)
    return result


def _listing(keys: Keys) -> str:
    shared = help_by_heading()
    shared_names = {name for group in shared.values() for name in group}
    own = {name: _RECIPE_HELP.get(name, "") for name in keys if name not in shared_names}
    own |= {name: text for name, key in keys.items() if (text := own_help(key))}
    groups = {heading: {name: group[name] for name in group if name not in own} for heading, group in shared.items()}
    lines = ["Settings, with their defaults. Write each as key=value or as a flag: lr=3e-4 is --lr 3e-4."]
    for heading, group in ({"This recipe": own} | groups).items():
        names = [name for name in group if name in keys]
        if names:
            lines.append(f"\n{heading}")
        for name in names:
            default = keys[name].default
            shown = "(required)" if default is inspect.Parameter.empty else json.dumps(default, default=str)
            flag = "" if name in _OWN_FLAGS else flag_of(name)
            lines.append(f"  {f'{name}={shown}':36} {flag} {spell(keys[name])}")
            lines += textwrap.wrap(group[name], 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
