"""Opens a text file, gzipped or not, in the encoding that it was saved in."""

import codecs
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lit_jit.data.errors import DataError
from lit_jit.data.readers.base import Reading

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CHUNK = 1 << 20


@dataclass
class TextFile:
    path: Path
    encoding: str
    converted: bool  # every line break is CRLF or CR, so those inside cells were converted along with the rest

    def open(self) -> IO[str]:
        stream = io.TextIOWrapper(_binary(self.path), self.encoding, newline=None if self.converted else "")
        if stream.read(1) != "\ufeff":
            stream.seek(0)
        return stream


def text_file(path: Path, reading: Reading) -> TextFile:
    """Decide on the encoding from the whole file, since the first accent may be in its last line."""
    encoding = reading.encoding or _announced(path)
    try:
        return _scan(path, encoding or "utf-8")
    except LookupError:
        raise DataError(f"encoding={encoding!r} is unknown. Use a Python codec name such as 'cp1250'.") from None
    except _Undecodable as failure:
        if encoding:
            raise failure.error(path, f"is not valid {encoding}") from None
        if _is_partly_utf8(path):
            raise failure.error(path, "is not valid UTF-8, although other parts of the file are") from None
    try:
        file = _scan(path, "cp1252")
    except _Undecodable as failure:
        raise failure.error(path, "is neither UTF-8 nor cp1252") from None
    reading.notices.add(f"{path} is not Unicode, so it was read as cp1252. Set encoding= if its accents look wrong.")
    return file


@dataclass
class _Undecodable(Exception):
    line: int

    def error(self, path: Path, problem: str) -> DataError:
        return DataError(f"{path}, line {self.line}: the text {problem}. Save it as UTF-8, or set encoding=.")


def _is_partly_utf8(path: Path) -> bool:
    """cp1252 text such as "é »" forms a valid UTF-8 character now and then, but mostly in lines with invalid bytes."""
    valid = invalid = 0
    with _binary(path) as file:
        for line in (line for line in file if not line.isascii()):
            text = line.decode(errors="replace")
            bad = text.count("\ufffd")
            good = len(text) - len(text.encode("ascii", "ignore")) - bad
            valid, invalid = valid + good * (good > bad), invalid + bad
    return 10 * valid >= invalid


def _binary(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def _chunks(path: Path) -> Iterator[bytes]:
    with _binary(path) as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _announced(path: Path) -> str | None:
    head = next(_chunks(path), b"")[:4096]
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise DataError(
            f"{path} is a workbook, an archive or Parquet, not text. Give it its true ending, or export CSV."
        )
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # Unmarked UTF-16: a header or JSON opens with ASCII, so every other byte is zero.
    for zeros, letters, name in ((head[1:8:2], head[0:8:2], "utf-16-le"), (head[0:8:2], head[1:8:2], "utf-16-be")):
        if zeros and not any(zeros) and all(letters):
            return name
    return None


def _scan(path: Path, encoding: str) -> TextFile:
    "".encode(encoding)  # refuses codecs that are not for text
    decoder = codecs.getincrementaldecoder(encoding)()
    feeds, pairs, tail = 0, 0, ""
    try:
        for chunk in _chunks(path):
            text = decoder.decode(chunk)
            if "\0" in text:
                line = feeds + text.count("\n", 0, text.index("\0")) + 1
                raise DataError(f"{path}, line {line}: a zero byte; the file is damaged or not text. Export it again.")
            feeds, pairs, tail = feeds + text.count("\n"), pairs + (tail + text).count("\r\n"), text[-1:]
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        raise _Undecodable(feeds + before.count(b"\n") + 1) from None
    return TextFile(path, encoding, converted=feeds == pairs)
