"""The versioned JSON files of a run."""

import json
from pathlib import Path

from lit_jit.atomic import write_text
from lit_jit.formats import Format
from lit_jit.train.errors import RunError


def to_json(content: dict, file_format: Format) -> str:
    return json.dumps(file_format.stamped(content), indent=2, default=str)


def write_json(path: Path, content: dict, file_format: Format) -> None:
    write_text(path, to_json(content, file_format) + "\n")


def read_json(path: Path, file_format: Format) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RunError(f"{path} cannot be read as JSON: {error}. Give a run's config.json, or mend the file.") from None
    if not isinstance(content, dict):
        raise RunError(f"{path} must hold one JSON object, as a run's config.json does.")
    file_format.upgrade(content, str(path), RunError)
    return content
