"""Bytes to text, however an editor or a shell saved them."""

import json
import re
from pathlib import Path
from typing import BinaryIO

from exporter.errors import ExporterError

MAX_BYTES = 128 * 2**20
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
    encoding = json.detect_encoding(data)  # It goes by the mark or the first character, as YAML does.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and b"\0" in data:
            raise ExporterError(f"{name}: is a binary file, not YAML or JSON; unpack it or leave it out") from None
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ExporterError(
            f"{name}:{line}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}; "
            "save the file as UTF-8"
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


def _too_large(name: str) -> ExporterError:
    return ExporterError(f"{name}: is over the limit of {MAX_BYTES // 2**20} MiB for one file; split it")
