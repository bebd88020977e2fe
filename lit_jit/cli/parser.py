"""A recipe's flags and its `--help`."""

import argparse
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from lit_jit.cli.keys import Keys, choices, own_help, spell
from lit_jit.cli.settings import help_by_heading

# Keys that the bundled recipes declare themselves.
_RECIPE_HELP = {
    "model": "a hub id, a model folder or an adapter folder",
    "data": "a hub id, a file, a folder, or 'sample'",
    "val_data": "validation data, in place of a held-out part",
    "prompt": r"a template over columns, such as '{question}\n'",
    "completion": "a template for the part to learn, such as '{answer}'",
}
FLAGS = (*_RECIPE_HELP, "out", "devices", "epochs", "max_steps", "jit", "lora", "resume")


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}. --help lists the flags, and the settings that are written key=value.")


def make_parser(recipe: Callable, keys: Keys) -> argparse.ArgumentParser:
    groups = help_by_heading()
    shared_help = {name: text for group in groups.values() for name, text in group.items()}
    described = {name: text for name, key in keys.items() if (text := own_help(key))}
    own = {name: _RECIPE_HELP.get(name, "") for name in keys if name not in shared_help} | described
    groups = {heading: {name: group[name] for name in group if name not in own} for heading, group in groups.items()}
    parser = _Parser(
        description=inspect.getdoc(recipe),
        epilog=_listing(keys, {"This recipe": own} | groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name in (name for name in FLAGS if name in keys):
        flag = f"--{name.replace('_', '-')}"
        text = (_RECIPE_HELP | shared_help | described)[name]
        if choices(keys[name]) == [bool]:
            parser.add_argument(flag, help=text, action="store_const", const="true")
        else:
            parser.add_argument(flag, help=text)
    parser.add_argument("--preview", type=int, metavar="N", help="print the first N examples with their loss, and stop")
    parser.add_argument("--print-config", action="store_true", help="print the settings as JSON, and stop")
    parser.add_argument("--config", type=Path, metavar="FILE", help="take settings from a run's config.json")
    parser.add_argument("pairs", nargs="*", metavar="key=value", help="any of the keys below")
    return parser


def _listing(keys: Keys, groups: dict[str, dict[str, str]]) -> str:
    lines = ["keys, with their defaults:"]
    for heading, group in groups.items():
        names = [name for name in group if name in keys]
        if names:
            lines.append(f"\n{heading}")
        for name in names:
            default = keys[name].default
            shown = "(required)" if default is inspect.Parameter.empty else json.dumps(default, default=str)
            lines.append(f"  {f'{name}={shown}':42} {spell(keys[name])}")
            if group[name]:
                lines.append(f"      {group[name]}")
    return "\n".join(lines)
