"""Bytes to text, however an editor or a shell saved them."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from exporter.errors import ExporterError

MAX_BYTES = 128 * 2**20

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_text(path: Path, name: str | None = None) -> str:
    """The text of a file. Errors call it `name`, by default its path."""
    name = name or printable(str(path))
    try:
        with path.open("rb") as stream:
            if path.stat().st_size > MAX_BYTES:
                raise _too_large(name)
            return read_stream(stream, name)
    except FileNotFoundError:
        raise ExporterError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise ExporterError(f"{name}: cannot be read ({error.strerror}); check the path and its permissions") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    """The text of a stream, reading no further than the size limit."""
    return decode_text(stream.read(MAX_BYTES + 1), name)


def decode_text(data: bytes, name: str) -> str:
    """Text with LF line ends and no byte-order marks."""
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and b"\0" in data:
            raise ExporterError(f"{name}: is a binary file, not YAML or JSON; unpack it or leave it out") from None
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ExporterError(
            f"{name}:{line}: byte 0x{data[error.start]:02x} is not valid {encoding.upper()}; save the file as UTF-8"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves a mark at the start of each part, and the DOS `copy` ends its output with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ExporterError(
            f"{name}:{line}: holds the control character U+{ord(control[0]):04X}, as a binary file or coloured "
            "terminal output would; save it as plain UTF-8 text"
        )
    return text


def printable(text: str) -> str:
    """Text that stays on one line and cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # YAML and JSON start with an ASCII character, so the zero bytes around it tell the encoding.
    match tuple(byte == 0 for byte in data[:4]):
        case (False, True, True, True):
            return "utf-32-le"
        case (True, True, True, False):
            return "utf-32-be"
        case (False, True, *_):
            return "utf-16-le"
        case (True, False, *_):
            return "utf-16-be"
    return "utf-8"


def _too_large(name: str) -> ExporterError:
    return ExporterError(f"{name}: is over the limit of {MAX_BYTES // 2**20} MiB for one file; split it")
