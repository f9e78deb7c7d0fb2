"""Reading input files and writing output files. Any of them may be compressed or a pipe."""

import codecs
import io
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from tulkur.errors import TulkurError
from tulkur.utils.files import atomic_write, create_temporary_file, remove_temporary_path
from tulkur.utils.lazy_imports import defer_imports

with defer_imports("multiprocessing"):  # zlib-ng imports it only to count the cores
    from xopen import xopen

PathLike = str | os.PathLike[str]
STANDARD_STREAM = "-"
MAX_LINE_CHARACTERS = 10_000_000
ENCODING_SAMPLE_LINES = 200
BYTE_ORDER_MARK = "\ufeff"
UNDECODABLE = "\udcff"
"""Replaces bytes that do not decode. No decoder produces it for valid input."""

# xopen uses whichever of these is installed, and their exceptions share no base class.
_DECOMPRESSOR_MODULES = {"zlib", "zlib_ng", "igzip_lib", "_lzma", "compression.zstd"}
# The mark of UTF-32-LE starts with that of UTF-16-LE, so it is tested first.
_UNICODE_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")

codecs.register_error("tulkur.mark", lambda error: (UNDECODABLE, error.end))


def get_display_name(path: PathLike) -> str:
    """Return the name of `path` for messages: "standard input" for `-`."""
    return "standard input" if str(path) == STANDARD_STREAM else str(path)


def is_stream(path: PathLike) -> bool:
    """Return whether `path` can be read only once, as a pipe can."""
    return str(path) == STANDARD_STREAM or (Path(path).exists() and not Path(path).is_file())


class SpooledPipe(os.PathLike[str]):
    """A pipe's content in a temporary file. `str()` gives the pipe's name, for messages."""

    def __init__(self, pipe: PathLike) -> None:
        self.name = get_display_name(pipe)
        self.path = create_temporary_file()
        weakref.finalize(self, remove_temporary_path, self.path)
        with self.path.open("wb") as file, open_bytes(pipe) as stream:
            # Unlike read(), read1() returns to Python, and to signal handlers, after each chunk.
            file.writelines(iter(lambda: cast(io.BufferedReader, stream).read1(), b""))

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.name


def is_valid_utf8(path: PathLike) -> bool:
    """Return whether the file decodes without an encoding option."""
    try:
        # ISO-2022 encodings consist of ASCII bytes and escape sequences.
        return not any("\x1b$" in line for line in read_lines(path, allow_cr=True))
    except TulkurError:
        return False


def spool_if_stream(path: PathLike) -> PathLike:
    """Return a path with the content of `path` that can be read repeatedly."""
    return SpooledPipe(path) if is_stream(path) else path


@contextmanager
def open_bytes(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file, a pipe or standard input (`-`) in binary mode. A file is decompressed."""
    is_standard_input = str(path) == STANDARD_STREAM
    try:
        if not is_standard_input and not Path(path).exists():
            raise TulkurError(f"{path} does not exist")
        if is_stream(path):
            # Not sys.stdin: a thread that waits on it would block the interpreter's exit.
            source = 0 if is_standard_input else path
            with open(source, "rb", closefd=not is_standard_input) as stream:
                yield stream
        else:
            with xopen(Path(path), "rb", threads=0) as file:
                yield file
    except Exception as error:
        is_from_decompressor = type(error).__module__ in _DECOMPRESSOR_MODULES
        if not is_from_decompressor and not isinstance(error, OSError | EOFError):
            raise
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise TulkurError(f"cannot read {get_display_name(path)}: {reason}") from error


def find_marked_encoding(data: bytes) -> str | None:
    """Return the encoding that the byte-order mark of `data` names. Its codec keeps the mark."""
    for encoding in _UNICODE_ENCODINGS:
        if data.startswith(BYTE_ORDER_MARK.encode(encoding)):
            return encoding
    return None


def strip_newline(line: str) -> str:
    """Remove the line terminator, and a leading byte-order mark as left by `cat`."""
    return line.removeprefix(BYTE_ORDER_MARK).removesuffix("\n").removesuffix("\r")


def read_lines(
    path: PathLike,
    encoding: str | None = None,
    *,
    encoding_flag: str = "--encoding",
    keep_undecodable: bool = False,
    keep_ends: bool = False,
    allow_cr: bool = False,
) -> Iterator[str]:
    """Yield each line as soon as it arrives. Only LF or CRLF ends a line.

    Args:
        encoding: Applies unless the file has a byte-order mark. None is UTF-8, for a file whose
            encoding no flag can name.
        encoding_flag: The flag that sets `encoding`, for error messages.
        keep_undecodable: Replace invalid bytes with `UNDECODABLE`, unless they are so frequent
            that the encoding must be wrong.
        keep_ends: Keep line terminators and the byte-order mark.
        allow_cr: Yield a file whose lines all end in CR as one line, instead of refusing it.
    """
    name = get_display_name(path)
    with open_bytes(path) as file:
        marked_encoding = find_marked_encoding(cast(io.BufferedReader, file).peek(4))
        codec = marked_encoding or encoding or "utf-8"
        try:
            text = io.TextIOWrapper(file, codec, errors="tulkur.mark", newline="\n")
        except LookupError:
            raise TulkurError(f"{encoding_flag} {codec} is unknown; try utf-16 or cp1252") from None

        def build_encoding_error(line_number: int) -> TulkurError:
            advice = "Save the file as UTF-8."
            if encoding and not marked_encoding:
                advice = f"Name the file's encoding with {encoding_flag}, such as cp1252 or utf-16."
            return TulkurError(f"{name}, line {line_number}: not valid {codec}. {advice}")

        line_number = 0
        undecodable_lines: list[int] = []
        try:
            while line := text.readline(MAX_LINE_CHARACTERS):
                line_number += 1
                if len(line) == MAX_LINE_CHARACTERS:
                    raise TulkurError(
                        f"{name}, line {line_number}: longer than "
                        f"{MAX_LINE_CHARACTERS:,} characters. Break it into lines."
                    )
                if UNDECODABLE in line:
                    if not keep_undecodable:
                        raise build_encoding_error(line_number)
                    if line_number <= ENCODING_SAMPLE_LINES:
                        undecodable_lines.append(line_number)
                        if _is_wrong_encoding(len(undecodable_lines), ENCODING_SAMPLE_LINES):
                            raise build_encoding_error(undecodable_lines[0])
                if line_number == 1:
                    if "\0" in line:  # UTF-16 without a byte-order mark
                        raise build_encoding_error(1)
                    if not line.endswith("\n") and "\r" in line[:-1] and not allow_cr:
                        raise TulkurError(
                            f"{name}: its lines end in CR alone. Save it with LF or CRLF."
                        )
                yield line if keep_ends else strip_newline(line)
        except UnicodeError:  # the utf-16 codec raises it for a missing byte-order mark
            raise TulkurError(
                f"{name} has no byte-order mark, which {codec} requires. Name the byte order, "
                f"as in {encoding_flag} {codec}-le."
            ) from None
        if _is_wrong_encoding(len(undecodable_lines), line_number):
            raise build_encoding_error(undecodable_lines[0])


def _is_wrong_encoding(undecodable_count: int, line_count: int) -> bool:
    return undecodable_count > max(1, line_count / 3) or undecodable_count == line_count > 0


def check_output_paths(
    outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]
) -> None:
    """Check that every input exists and that writing the outputs destroys none of them.

    Files are compared by identity, so links, other spellings and redirected standard streams are
    recognized. None stands for an option that is not set.

    Raises:
        TulkurError: If an input is missing, or an output is an input, another output or read-only.
    """
    input_statuses = []
    for path in filter(None, inputs):
        if str(path) != STANDARD_STREAM and not Path(path).exists():
            raise TulkurError(f"{path} does not exist")
        if status := _stat_regular_file(path, 0):
            input_statuses.append((path, status))
    resolved_outputs = set()
    for output in filter(None, outputs):
        name = "standard output" if str(output) == STANDARD_STREAM else str(output)
        if not is_stream(output):
            resolved_output = os.path.normcase(Path(output).resolve())
            if resolved_output in resolved_outputs:
                raise TulkurError(f"{name} is named for two outputs; choose a file for each")
            resolved_outputs.add(resolved_output)
        if not (output_status := _stat_regular_file(output, 1)):
            continue
        for path, status in input_statuses:
            if os.path.samestat(status, output_status):
                input_name = "" if str(path) == name else f" ({get_display_name(path)})"
                raise TulkurError(
                    f"{name} is also the input{input_name}; choose another output file"
                )
        if not is_stream(output) and not os.access(output, os.W_OK):
            raise TulkurError(f"cannot write {name}: the file is read-only")


def _stat_regular_file(path: PathLike, standard_descriptor: int) -> os.stat_result | None:
    """Return the status of `path`, where `-` is `standard_descriptor`, if it is a regular file."""
    file = standard_descriptor if str(path) == STANDARD_STREAM else path
    return os.stat(file) if os.path.isfile(file) else None  # noqa: PTH113, PTH116


@contextmanager
def write_bytes(path: PathLike = STANDARD_STREAM) -> Iterator[IO[bytes]]:
    """Open an output. A regular file is replaced atomically, and compressed as its suffix says."""
    if str(path) in (STANDARD_STREAM, "/dev/stdout"):
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            yield stream
        return
    if Path(path).is_dir():
        raise TulkurError(f"cannot write {path}: it is a directory")
    if not Path(path).parent.is_dir():
        raise TulkurError(f"cannot write {path}: its directory does not exist")
    if is_stream(path):
        with Path(path).open("wb") as stream:
            yield stream
    else:
        with atomic_write(Path(path).resolve()) as partial, xopen(partial, "wb", threads=0) as file:
            yield file


@contextmanager
def write_text(path: PathLike = STANDARD_STREAM) -> Iterator[IO[str]]:
    """Open an output like `write_bytes`, as UTF-8 without newline translation."""
    with write_bytes(path) as file, io.TextIOWrapper(file, "utf-8", "replace", "\n") as text:
        yield text
