"""The command line of a recipe."""

import argparse
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lit_jit.errors import LitJitError
from lit_jit.train import settings as flat
from lit_jit.train.errors import RunError
from lit_jit.train.files import FORMAT_VERSION, read_json

_MISTAKES = (LitJitError, OSError)
_FLAGS = {
    "model": "a hub id, a model folder or an adapter folder",
    "data": "a hub id, a file, a folder, or 'sample'",
    "val_data": "validation data, in place of a held-out part",
    "prompt": r"a template over columns, such as '{question}\n'",
    "completion": "a template for the part to learn, such as '{answer}'",
    "out": "the run folder",
    "devices": "devices on each node",
    "epochs": "passes over the data; 0 only scores",
    "max_steps": "optimizer steps, in place of --epochs",
    "jit": "torch, thunder, onnxruntime or off",
    "lora": "train adapters only",
    "resume": "go on from the newest checkpoint in --out",
}
_LENGTH = ("epochs", "max_steps")


def run_recipe(recipe: Callable[..., Any], argv: Sequence[str] | None = None) -> Any:
    """Read the command line into `recipe`'s keyword arguments, and build the fiddle config that it returns.

    A user's mistake ends the process with one message and status 2.
    """
    keys = flat.keys_of(recipe)
    parser = _parser(recipe, keys)
    arguments = parser.parse_intermixed_args(argv)
    try:
        values = _values(arguments, keys)
        config = {"recipe": recipe.__name__, "settings": values}
        if arguments.print_config:
            print(json.dumps({"format_version": FORMAT_VERSION} | config, indent=2, default=str))
            return None
        from lit_jit.train import build

        with warnings.catch_warnings():
            build.tidy_output()
            if arguments.preview is not None:
                return build.preview(recipe(**values), arguments.preview, values)
            result = build.run(recipe(**values), config)
        if isinstance(result, Path) and build.is_leader() and (result / "summary.json").exists():
            print(_closing_lines(read_json(result / "summary.json"), result))
        return result
    except BrokenPipeError:  # `--preview 1000 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except _MISTAKES as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message}. --help lists the flags, and the settings that are written key=value.")


def _parser(recipe: Callable[..., Any], keys: flat.Keys) -> argparse.ArgumentParser:
    listing = [
        f"  {f'{name}={json.dumps(key.default, default=str)}':42} {flat.spell(key)}" for name, key in keys.items()
    ]
    parser = _Parser(
        description=inspect.getdoc(recipe),
        epilog="keys, with their defaults:\n" + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, text in _FLAGS.items():
        if name in keys:
            switch: dict[str, Any] = (
                {"action": "store_const", "const": "true"} if flat.choices(keys[name]) == [bool] else {}
            )
            parser.add_argument(f"--{name.replace('_', '-')}", help=text, **switch)
    parser.add_argument("--preview", type=int, metavar="N", help="print the first N examples as read, and stop")
    parser.add_argument("--print-config", action="store_true", help="print the settings as JSON, and stop")
    parser.add_argument("--config", type=Path, metavar="FILE", help="take settings from a run's config.json")
    parser.add_argument("pairs", nargs="*", metavar="key=value", help="any of the keys below")
    return parser


def _values(arguments: argparse.Namespace, keys: flat.Keys) -> dict[str, Any]:
    """Defaults, then the resumed run's settings, then --config, then the command line."""
    typed = {name: text for name in _FLAGS if (text := getattr(arguments, name, None)) is not None}
    for pair in arguments.pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise RunError(f"{pair!r} is neither a flag nor key=value. Quote values that hold spaces.")
        typed[name.replace("-", "_")] = text
    for name in typed.keys() & {"prompt", "completion"}:  # shells make a real line break awkward to type
        typed[name] = re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), typed[name])
    layers = [{name: flat.parse(keys, name, text) for name, text in typed.items()}]
    if arguments.config:
        layers.insert(0, flat.load(keys, arguments.config))
        if "resolved" in read_json(arguments.config):  # a run's own file: running it again makes a new run
            layers[0] = {name: value for name, value in layers[0].items() if name not in ("out", "resume")}
    given = layers[0] | layers[-1]
    if given.get("resume") and not given.get("out"):
        raise RunError("--resume needs --out, the folder of the run to go on with.")
    if given.get("resume") and (saved := Path(given["out"], "config.json").expanduser()).exists():
        layers.insert(0, flat.load(keys, saved))
    values = {name: key.default for name, key in keys.items()}
    for layer in layers:
        if any(layer.get(name) is not None for name in _LENGTH):  # either replaces the other
            values |= {name: None for name in _LENGTH if name in keys}
        values |= layer
    if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
        raise RunError(f"This recipe needs {f'--{missing[0]}' if missing[0] in _FLAGS else f'{missing[0]}=...'}.")
    if (arguments.preview or 0) < 0:
        raise RunError(f"--preview is {arguments.preview}. Give a number of examples.")
    return values


def _closing_lines(summary: dict[str, Any], folder: Path) -> str:
    before, after = summary["before"] or {}, summary["after"] or {}
    lines = [f"\n{'':14}{'before':>9}{'after':>9}"] if before or after else []
    for name in dict.fromkeys([*before, *after]):
        digits = {"examples": 0, "val_loss": 3}.get(name, 1)
        cells = ["-" if side.get(name) is None else f"{side[name]:.{digits}f}" for side in (before, after)]
        lines.append(f"{name:14}{cells[0]:>9}{cells[1]:>9}")
    if summary["steps"]:
        lines.append(
            f"{summary['steps']} steps on {summary['examples']:,} examples in {summary['train_seconds']:.0f} s: "
            f"{summary['examples_per_second'] or 0:.2f} examples/s, {summary['jit']['graphs']} compiled graph(s)"
            + (f", coverage {summary['jit']['coverage']:.0%}." if summary["jit"].get("compiled_steps") else ".")
        )
    return "\n".join([*lines, f"Run folder: {folder}"])
