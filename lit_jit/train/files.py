"""Atomic writes, and the versioned JSON files of a run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lit_jit.train.errors import RunError

FORMAT_VERSION = 1


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all. It is written beside its target, since a move across disks is a copy."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"{path} could not be written: {cause}. Earlier files are whole. Free some space or mend the folder's "
            "permissions, then resume."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION} | content, indent=2, default=str).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RunError(f"{path} cannot be read as JSON: {error}. Give a run's config.json, or mend the file.") from None
    if not isinstance(content, dict):
        raise RunError(f"{path} must hold one JSON object, as a run's config.json does.")
    check_version(content, path)
    return content


def check_version(content: dict[str, Any], path: Path) -> None:
    if (version := content.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RunError(f"{path} has format_version {version!r}, and this lit_jit reads {FORMAT_VERSION}. Upgrade it.")
