"""The token cache: tables are made once for the same content, settings and code."""

import ast
import dataclasses
import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import datasets
from filelock import FileLock

from lit_jit.data.notices import Messages
from lit_jit.data.prompt_format import PromptFormat
from lit_jit.data.store import TableStats, TokenTable

_INDEX = "index.json"


@dataclass
class CacheEntry:
    """A folder with a table for each role."""

    folder: Path = dataclasses.field(compare=False)
    stats: dict[str, TableStats]
    messages: Messages
    prompt_format: PromptFormat
    has_corrections: bool  # see `Notices`

    def tables(self) -> dict[str, TokenTable]:
        return {role: TokenTable(self.folder / f"{role}.arrow", stats) for role, stats in self.stats.items()}


def cached(key: tuple | None, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    """One process builds while the others wait. With no key, the entry lasts as long as this process."""
    if key is not None:
        name = hashlib.sha256(repr((_own_code_digest(), key)).encode()).hexdigest()[:32]
        folder = Path(datasets.config.HF_DATASETS_CACHE, "lit_jit", name)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError:  # a read-only home is no reason to stop
            pass
        else:
            with lock:
                return _read(folder) or _build(folder, build)
    return build(Path(tempfile.mkdtemp(dir=_scratch().name)))


def code_digest(folder: Path) -> str:
    """Of what the Python files do. Comments, docstrings and formatting have no part in it."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        digest.update(ast.dump(tree).encode())
    return digest.hexdigest()


@cache
def _own_code_digest() -> str:
    """A change to how data is read must not be answered from the cache."""
    return code_digest(Path(__file__).parent)


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="lit_jit_data_", ignore_cleanup_errors=True)


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.glob("*.arrow")):
        sums[path.name] = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _read(folder: Path) -> CacheEntry | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if index["checksums"] != _checksums(folder):
            return None
        stats = {role: TableStats(**values) for role, values in index["stats"].items()}
        prompt_format = PromptFormat(**index["prompt_format"])
        return CacheEntry(folder, stats, Messages(**index["messages"]), prompt_format, index["has_corrections"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _build(folder: Path, build: Callable[[Path], CacheEntry]) -> CacheEntry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        entry = build(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    index = dataclasses.asdict(entry) | {"folder": None, "checksums": _checksums(folder)}
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")
    return entry
