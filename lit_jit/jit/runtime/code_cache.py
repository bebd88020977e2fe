"""`cache_dir`: compiled code that is kept between runs.

Inductor writes its cache in place and trusts what it finds, so ranks race and a damaged library crashes the process.
Each process therefore works in a private folder. The shared one holds only checksummed archives, written atomically.
"""

import functools
import hashlib
import os
import platform
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from lit_jit.atomic import atomic_path

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class CodeCache:
    """One process's private folder of compiled code, filled from the shared folder and published back to it."""

    def __init__(self, folder: Path) -> None:
        kind = f"torch{torch.__version__}-{sys.implementation.cache_tag}-{platform.machine()}"
        self._shared = folder / f"v1-{kind}"
        self._scratch = tempfile.TemporaryDirectory(prefix="lit_jit_code_", ignore_cleanup_errors=True)
        self._private = Path(self._scratch.name)
        for archive in sorted(self._shared.glob("*.zip")):
            self._unpack(archive)
        self._published = self._files()

    @staticmethod
    def open(folder: str | Path) -> "CodeCache":
        return _open(Path(folder).expanduser().resolve(), os.getpid())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inductor has no setting for its folder, only the environment."""
        before = {name: os.environ.get(name) for name in _VARIABLES}
        os.environ.update(zip(_VARIABLES, (str(self._private), str(self._private / "triton")), strict=True))
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def publish(self) -> None:
        """Add what this process has compiled since the last call."""
        new = sorted(self._files() - self._published)
        if not new:
            return
        self._published.update(new)
        # Ranks that compiled the same code choose the same name, so it is stored once.
        target = self._shared / f"{hashlib.sha256(str(new).encode()).hexdigest()[:24]}.zip"
        try:
            with (
                atomic_path(target, has_other_writers=True) as partial,
                zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            ):
                for name in new:
                    archive.write(self._private / name, name)
        except OSError as error:
            problem = f"cache_dir cannot be written, so the next run compiles again: {error.__cause__}"
            warnings.warn(f"JitTransform: {problem}", stacklevel=2)

    def _files(self) -> set[str]:
        paths = (path.relative_to(self._private) for path in self._private.rglob("*") if path.is_file())
        return {str(path) for path in paths if not {"locks", "precompiled_headers"} & set(path.parts)}

    def _unpack(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("wrong checksum")
                archive.extractall(self._private)
        except Exception as error:  # zipfile raises half a dozen types for damaged input
            warnings.warn(f"JitTransform: {path} is damaged ({error}); its code will be rebuilt.", stacklevel=2)
            with suppress(OSError):
                path.unlink()


@functools.cache
def _open(folder: Path, pid: int) -> CodeCache:
    """One per process, kept to its end, since loaded code refers to files in the private folder."""
    return CodeCache(folder)
