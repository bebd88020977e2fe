"""Reads a text file, gzipped or not, in the encoding that it was saved in."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bs4 import UnicodeDammit

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import ReadOptions

_GZIP_MARK = b"\x1f\x8b"
_NOT_A_LETTER = re.compile(r"[\x00-@\[-`{-\x7f]")  # among ASCII
_NOT_TEXT = "If it is a workbook, an archive or Parquet, give it its true ending."


@dataclass
class TextFile:
    path: Path
    content: bytes  # UTF-8, which takes a quarter of a StringIO's memory

    def open(self) -> IO[str]:
        # Where every line break is CRLF or CR, those inside cells were converted along with the rest.
        was_converted = self.content.count(b"\n") == self.content.count(b"\r\n")
        newline = None if was_converted else ""
        return io.TextIOWrapper(io.BytesIO(self.content), "utf-8", "surrogatepass", newline)


def text_file(path: Path, options: ReadOptions) -> TextFile:
    data = path.read_bytes()
    if data.startswith(_GZIP_MARK):
        data = gzip.decompress(data)
    text = _decode_as(options.encoding, data, path) if options.encoding else _decode(data, path, options)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: a zero byte; the file is damaged or not text. {_NOT_TEXT}")
    return TextFile(path, text.removeprefix("\ufeff").encode(errors="surrogatepass"))


@contextmanager
def open_lines(path: Path, options: ReadOptions) -> Iterator[IO[str]]:
    """An encoding cannot be told from a part of a file, so a stream is UTF-8 unless the user names another."""
    if not options.streams:
        with text_file(path, options).open() as lines:
            yield lines
        return
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=options.encoding or "utf-8-sig") as lines:
            yield lines
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{path} cannot be streamed as text ({error}). Name its encoding with encoding=.") from None


def _decode(data: bytes, path: Path, options: ReadOptions) -> str:
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    failed = [name for name, _ in decoded.tried_encodings[:-1]]
    if "cp1252" in failed:  # what comes after it is a guess, or replaces characters
        raise DataError(f"{path} is neither Unicode nor cp1252. Save it as UTF-8, or set encoding=. {_NOT_TEXT}")
    text = decoded.unicode_markup or ""
    if decoded.original_encoding == "cp1252":
        options.notices.add(
            f"{path} is not Unicode throughout, so it was read as cp1252, which gives {_telling_word(text)!r}. "
            "If that looks wrong, save it as UTF-8 or set encoding=."
        )
    return text


def _decode_as(encoding: str, data: bytes, path: Path) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise DataError(f"encoding={encoding!r} is unknown. Use a Python codec name such as 'cp1250'.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"{path}, line {line}: the text is not valid {encoding}. Save it as UTF-8, or change encoding=."
        ) from None


def _telling_word(text: str) -> str:
    """A word that is not ASCII. Misread UTF-8 shows as two such characters in a row, so those come first."""
    match = re.search(r"[^\x00-\x7f]{2}", text) or re.search(r"[^\x00-\x7f]", text)
    place = match.start() if match else 0
    before = _NOT_A_LETTER.split(text[max(place - 20, 0) : place])[-1]
    after = _NOT_A_LETTER.split(text[place : place + 20])[0]
    return before + after
