"""Reading files as people save them, and writing them whole and only over their own kind."""

import gzip
import io
import json
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from memviz.support.errors import FileError
from memviz.support.units import MIB, format_size

FilePath = str | os.PathLike[str]

MOST_FILE_BYTES = 256 * MIB

PICKLE_START, _GZIP_START = b"\x80", b"\x1f\x8b"
_OTHER_FORMATS = {
    b"\x12\x01\0\0\0\0\0\0": "MXNet weights (a .params file); give the -symbol.json beside it",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x89HDF": "an HDF5 file",
    PICKLE_START: "a pickle; only a PyTorch memory snapshot opens as one, with `read_snapshot`",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "an HTML or XML page; if it was downloaded, fetch the raw file",
}
_RECORDS = ("graph", "plan", "measurement", "timeline", "run")
_OWN_OUTPUTS = {
    **{kind: rb'\{\s*"format":\s*"memviz-%b"' % kind.encode() for kind in _RECORDS},
    "symbol file": rb'\{"nodes":\[\{"op":(?!.*"node_row_ptr")',  # MXNet's own have that key
    "checkpoint code": rb'"""Checkpointing with PyTorch alone',
    "page": rb'<!doctype html>.*<main class="memviz">',
    "figure": rb"(%PDF-1.4\n%\xac\xdc|\x89PNG|<\?xml).*(Keywords \(|Keywords\0|<rdf:li>)memviz",
    "LaTeX table": rb"([%{][^\n]*\n)*\\begin\{tabular\}.* % memviz\n\\end\{tabular\}[}%\n]*\Z",
}
"""How each kind of file that memviz writes begins."""


def bundled(folder: str) -> Path:
    """`data` or `notebooks`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is complete."""
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".memviz-{secrets.token_hex(6)}{target.suffix}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def kind_of(content: bytes) -> str:
    """What bears no mark of ours goes by its first line: a CSV, by the names of its columns."""
    for kind, start in _OWN_OUTPUTS.items():
        if re.match(start, content, re.DOTALL):
            return kind
    return repr(content.partition(b"\n")[0])


def is_replaceable(path: FilePath, kind: str) -> bool:
    """An output takes the place of nothing but an earlier output of its kind, or an empty file."""
    target = os.path.expanduser(path)
    if not os.path.exists(target) or standard_stream(path) or _is_pipe_or_device(path):
        return True
    try:
        with open(target, "rb") as file:
            earlier = _unzipped(file, MOST_FILE_BYTES)
    except (EOFError, zlib.error, gzip.BadGzipFile, IsADirectoryError):
        return False
    except OSError as error:
        raise _unwritable(path, error) from None
    return not earlier or kind_of(earlier) == kind


def require_replaceable(path: FilePath, kind: str) -> None:
    if not is_replaceable(path, kind):
        what = f"{kind} that memviz saved" if kind in _OWN_OUTPUTS else "table with these columns"
        raise FileError(
            f"{path} exists, and is no {what}. Choose another name, or delete it first."
        )


def write_file(path: FilePath, content: bytes) -> None:
    require_replaceable(path, kind_of(content))
    if Path(path).suffix == ".gz":
        content = gzip.compress(content, mtime=0)
    if (stream := standard_stream(path)) is None and not _is_pipe_or_device(path):
        with replacing(path) as draft:
            draft.write_bytes(content)
        return
    try:
        sys.stdout.flush()
        with open(stream or Path(path).expanduser(), "wb", closefd=not stream) as file:
            file.write(content)
    except OSError as error:
        raise _unwritable(path, error) from None


def standard_stream(path: FilePath) -> int | None:
    """1 or 2, if that is where the path leads, be it a terminal, a pipe or a file."""
    for number in (1, 2):
        with suppress(OSError):
            status = Path(path).expanduser().stat()
            if status.st_ino and os.path.samestat(status, os.fstat(number)):
                return number
    return None


def same_file(one: FilePath, other: FilePath) -> bool:
    """Through links of either kind. Neither need exist yet."""
    one, other = (os.path.realpath(os.path.expanduser(each)) for each in (one, other))
    return os.path.samefile(one, other) if all(map(os.path.exists, (one, other))) else one == other


def _is_pipe_or_device(path: FilePath) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _unwritable(path: FilePath, error: OSError) -> FileError:
    return FileError(f"Cannot write {path}: {error.strerror or error}.")


def read_json(path: FilePath) -> Any:
    """The JSON in a file: Unicode or Windows' "ANSI", maybe with a byte-order mark or gzipped."""
    content = read_bytes(path)
    text = UnicodeDammit(
        content, [json.detect_encoding(content), "cp1252", "latin-1"]
    ).unicode_markup
    try:
        return json.loads(text or "")
    except RecursionError:
        raise FileError(f"{path} is nested too deeply to be a model or a memviz file.") from None
    except json.JSONDecodeError as error:
        if not (text := error.doc.strip()):
            raise FileError(f"{path} is empty.") from None
        if text.startswith("{") and text.count("{") > text.count("}"):
            raise FileError(f"{path} is truncated: its JSON stops before its end.") from None
        raise FileError(f"{path} is not JSON: {error}.") from None
    except ValueError:
        raise FileError(f"{path} holds a number too long to read.") from None


def read_bytes(path: FilePath, most: int = MOST_FILE_BYTES, expected: bytes = b"") -> bytes:
    """Unzipped. A format that is known by its start is refused, unless it is `expected`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            start = file.peek(32)
            for mark, meaning in _OTHER_FORMATS.items():
                if start.startswith(mark) and mark != expected:
                    raise FileError(f"{path} is {meaning}.")
            is_too_large = os.fstat(file.fileno()).st_size > most
            content = b"" if is_too_large else _unzipped(file, most)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise FileError(f"{path} is a truncated or damaged gzip file.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from None
    if is_too_large or len(content) > most:
        raise FileError(f"{path} is larger than the limit of {format_size(most)}.")
    return content


def _unzipped(file: io.BufferedReader, most: int) -> bytes:
    """It stops soon after `most` bytes. `read(most)` would allocate them all for any file."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_START) else file
    content = io.BytesIO()
    while content.tell() <= most and (piece := source.read(MIB)):
        content.write(piece)
    return content.getvalue()
