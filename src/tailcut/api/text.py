"""Reads the files that people save: settings, tasks, trajectories and tables."""

import gzip
import io
import zlib
from pathlib import Path

import chardet

from tailcut.api.errors import InputError, TooLargeError

MAX_TEXT_BYTES = 256 << 20

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ZIP_START = b"PK\x03\x04"


def read_text(path: Path, *, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with `\\n` line ends and no byte order mark, or an InputError that names the file.

    The file may be gzipped, and may hold `limit` bytes once unpacked. `decode_text` lists the encodings.
    """
    return decode_text(_read_bytes(path, limit), str(path))


def decode_text(data: bytes, name: str) -> str:
    """The text of UTF-8, UTF-16, UTF-32 or Windows-1252. Messages call it `name`."""
    # chardet names no encoding for text with many control characters, such as a log in colour.
    encoding = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    not_text = InputError(
        f"{name} isn't text that tailcut reads. If it is a workbook, save the sheet as CSV; if an archive, unpack it; "
        "otherwise save it as UTF-8."
    )
    if data.startswith(_ZIP_START):
        raise not_text
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if b"\0" in data:
            raise not_text from None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not valid {encoding}. Save the whole file as UTF-8.") from None
    if "\0" in text:
        raise not_text
    del data  # A table can be large, and the next line may copy it.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, limit: int) -> bytes:
    data = io.BytesIO()
    try:
        with path.open("rb") as file:
            unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while data.write(unpacked.read(1 << 20)):
                if data.tell() > limit:
                    raise TooLargeError(f"{path} has over {limit:,} bytes, which is the limit. Split it.")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from error
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    return data.getvalue()
