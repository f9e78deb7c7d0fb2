"""A parallel corpus in any format: read as often as needed, and written back in the same form."""

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tulkur.errors import TulkurError
from tulkur.formats.plain import SEPARATOR, PlainText, TwoFiles
from tulkur.formats.reader import (
    MAIN_CORPUS,
    MALFORMED,
    SECONDARY_CORPUS,
    InputRole,
    Pair,
    Reader,
    drop_region,
)
from tulkur.text.languages import Language
from tulkur.text.settings import CorpusSettings
from tulkur.utils.lines import PathLike, get_display_name, open_bytes, spool_if_stream, write_text


class CorpusFormat(NamedTuple):
    """The reader of a one-file format. Its module is imported only when needed."""

    module: str
    class_name: str
    suffixes: list[str]  # the first is used for output


CorpusFiles = PathLike | Sequence[PathLike]
COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
READERS = {
    "tsv": CorpusFormat("tabular", "Tsv", [".tsv", ".tab"]),
    "csv": CorpusFormat("tabular", "Csv", [".csv"]),
    "xlsx": CorpusFormat("xlsx", "Xlsx", [".xlsx", ".xlsm"]),
    "jsonl": CorpusFormat("tabular", "JsonLines", [".jsonl", ".ndjson", ".json"]),
    "fast-align": CorpusFormat("plain", "FastAlign", [".txt"]),
    "m2": CorpusFormat("m2", "M2", [".m2"]),
    "tmx": CorpusFormat("tmx", "Tmx", [".tmx"]),
    "tbx": CorpusFormat("tmx", "Tbx", [".tbx"]),
    "xliff": CorpusFormat(
        "xliff", "XliffReader", [".xliff", ".xlf", ".sdlxliff", ".mqxliff", ".mxliff"]
    ),
    "po": CorpusFormat("po", "PoReader", [".po"]),
}
XML_FORMATS = ("tmx", "tbx", "xliff")
_UNSUPPORTED_SUFFIXES = {".xls", ".xlsb", ".ods", ".numbers", ".sdltb", ".sdltm", ".docx", ".zip"}
# These are language codes too, but in a file name they describe a side or a processing step.
_NON_LANGUAGE_SUFFIXES = {
    *("in", "out", "old", "new", "bad", "err", "cor", "ori", "ref", "hyp", "sys"),
    *("raw", "tok", "bpe", "spm", "seg", "low", "dev", "val", "tst", "trn", "tmp", "bak", "log"),
}
_ZIP_SIGNATURE = b"PK\x03\x04"
_XML_ROOT = re.compile(r"<(tmx|xliff|martif|tbx)\b", re.IGNORECASE)


class Corpus:
    """Two line-aligned files, or one file of pairs. `reader` describes the latest pass.

    A corpus can be iterated any number of times, and yields `Pair`s.

    Args:
        keep_undecodable: Yield a record that does not decode or parse as a pair that contains
            `UNDECODABLE`, instead of raising an error.
        text: One file whose suffix names no format is plain text, with each line as both sides of
            a pair. "target" gives any other corpus's targets in the same way.
    """

    def __init__(
        self,
        files: CorpusFiles,
        settings: CorpusSettings | None = None,
        *,
        keep_undecodable: bool = False,
        text: Literal["target", "both"] | None = None,
        role: InputRole = MAIN_CORPUS,
    ) -> None:
        paths = [files] if isinstance(files, str | os.PathLike) else list(files)
        if len(paths) not in (1, 2):
            raise TulkurError(f"a corpus is one file of pairs or two sides, not {len(paths)} files")
        self.paths = [spool_if_stream(path) for path in paths]
        self.name = " + ".join(map(get_display_name, self.paths))
        self.settings = settings or CorpusSettings()
        self.keep_undecodable = keep_undecodable
        self.text = text
        self.role = role
        self.is_swapped = False
        self.suffixes = [get_format_suffix(path) for path in self.paths]
        self._reported_messages: set[str] = set()
        self.format: str | None = None  # a key of READERS, for one file of pairs
        self.reader_class: type[Reader] = PlainText
        if len(paths) == 2:
            self._check_sides_are_text()
            self.reader_class = TwoFiles
            if self.suffixes[0] == self.suffixes[1] or not all(self.suffixes):
                self.suffixes = [".source", ".target"]
        elif corpus_format := self._detect_format():
            self.format = corpus_format
            module, class_name, suffixes = READERS[corpus_format]
            self.reader_class = getattr(import_module(f"tulkur.formats.{module}"), class_name)
            self.suffixes = suffixes[:1]
        self.reader = self._create_reader()

    @classmethod
    def open_secondary(cls, files: CorpusFiles, main: Corpus, **options: Any) -> Corpus:
        """Open another input of the same job, in the languages and encoding of `main`."""
        if len(main.paths) == 1:
            next(iter(main), None)  # its header may name the languages
        settings = CorpusSettings(langs=main.reader.languages, encoding=main.settings.encoding)
        return cls(
            files,
            settings,
            keep_undecodable=main.keep_undecodable,
            role=SECONDARY_CORPUS,
            **options,
        )

    def __iter__(self) -> Iterator[Pair]:
        self.reader = self._create_reader()
        pairs = iter(self.reader)
        if self.format in XML_FORMATS:
            pairs = self._reject_invalid_characters(pairs, self.reader)
        if self.is_swapped:
            pairs = (pair._replace(source=pair.target, target=pair.source) for pair in pairs)
        if self.text != "target" or self.reader_class is PlainText:
            return pairs
        return (pair._replace(source=pair.target) for pair in pairs)

    def swap_sides(self) -> Corpus:
        """Return a corpus that yields each pair with its source and target exchanged."""
        corpus = copy.copy(self)
        corpus.is_swapped = not self.is_swapped
        return corpus

    def detect_languages(self) -> tuple[str, str] | None:
        """Return the languages in the suffixes of two files, or in the header of one, or None.

        A region is dropped unless it distinguishes the two sides or implies another script.
        """
        if len(self.paths) == 1:
            next(iter(self), None)
            codes = self.reader.languages or ("", "")
        else:
            codes = (_get_language_suffix(self.paths[0]), _get_language_suffix(self.paths[1]))
        if not all(codes):
            return None
        source, target = map(Language, codes)
        if source.base == target.base:
            return None if source == target else (source, target)
        return drop_region(source), drop_region(target)

    @property
    def is_fast_align(self) -> bool:
        """Whether the corpus has `source ||| target` lines, which are usually tokenized."""
        return self.format == "fast-align"

    def describe_skipped(self) -> str:
        """Return what the latest pass skipped, such as `; 3 unfinished`, to append to an error."""
        return "".join(f"; {count} {reason}" for reason, count in self.reader.skipped.items())

    @contextmanager
    def open_writer(self, stem: Path) -> Iterator[Callable[[Pair], None]]:
        """Yield a function that writes pairs of the current pass to `stem` plus `suffixes`."""
        if self.format == "xlsx":
            from tulkur.formats.xlsx import write_workbook

            with write_workbook(f"{stem}.xlsx", lambda: self.reader) as write_row:
                yield write_row
            return
        with ExitStack() as stack:
            files = [stack.enter_context(write_text(f"{stem}{suffix}")) for suffix in self.suffixes]
            has_opening = False

            def write_pair(pair: Pair) -> None:
                nonlocal has_opening
                for file, text in zip(files, self.reader.render(pair), strict=True):
                    file.write(text if has_opening else self.reader.opening + text)
                has_opening = True

            yield write_pair
            if not has_opening:
                files[0].write(self.reader.opening)
            files[0].write(self.reader.closing)

    def _create_reader(self) -> Reader:
        reader = self.reader_class(self.paths, self.settings, self.keep_undecodable, self.role)
        reader.reported_messages = self._reported_messages
        return reader

    def _reject_invalid_characters(self, pairs: Iterator[Pair], reader: Reader) -> Iterator[Pair]:
        from tulkur.formats.xml import INVALID_CHARACTER

        reason = "with a character that XML forbids"
        for pair in pairs:
            if INVALID_CHARACTER not in pair.source and INVALID_CHARACTER not in pair.target:
                yield pair
            elif self.keep_undecodable:
                yield pair._replace(source=pair.source + MALFORMED, target=pair.target + MALFORMED)
            else:
                reader.skipped[reason] += 1
        if count := reader.skipped[reason]:
            reader.report(f"units {reason} are skipped: {count}", logging.WARNING)

    def _check_sides_are_text(self) -> None:
        for name in (*XML_FORMATS, "xlsx", "po"):
            for suffix in self.suffixes:
                if suffix in READERS[name].suffixes:
                    raise TulkurError(
                        f"two files are the two sides of one corpus, but a {suffix} file holds "
                        "both. train and build take further corpora with --corpus."
                    )

    def _detect_format(self) -> str | None:
        """Return the format of a one-file corpus, or None for plain text."""
        suffix = self.suffixes[0]
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise TulkurError(
                f"{self.name}: {suffix} files are not supported. Save it as .xlsx, .csv, .tmx "
                "or .tbx."
            )
        names = [name for name, entry in READERS.items() if suffix in entry.suffixes]
        if names == ["xlsx"]:
            return "xlsx"
        if self.settings.format:
            return self.settings.format
        if names and suffix != ".txt":
            return names[0]
        return None if self.text else self._detect_format_by_content()

    def _detect_format_by_content(self) -> str:
        with open_bytes(self.paths[0]) as file:
            if file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
                return "xlsx"
        lines = Reader(self.paths, self.settings, True, self.role).iter_lines(allow_cr=True)
        head = [line for line in islice(lines, 50) if line.strip()]
        text = "\n".join(head).lstrip()
        if text.startswith(("<?xml", "<!DOCTYPE")) or _XML_ROOT.match(text):
            root = _XML_ROOT.search(text)
            return (root[1].lower() if root else "tmx").replace("martif", "tbx")
        if text.startswith("S ") and "\nA " in text:
            return "m2"
        if text.startswith(('{"', '["')):
            return "jsonl"
        if "\nmsgstr" in text:
            return "po"
        separator_count = sum(1 for line in head if SEPARATOR.search(line))
        tab_count = sum(1 for line in head if "\t" in line)
        if not head or separator_count > len(head) / 2:
            return "fast-align"
        if tab_count > len(head) / 2 or any("\t" in line for line in head[:3]):
            return "tsv"
        if self.role.is_word_list:
            return "tsv" if tab_count else "csv"
        advice = "name its format with --format"
        if not self.role.has_layout_flags:
            advice = "give the file its format's suffix, such as .csv"
        raise TulkurError(
            f"{self.name} does not look like a file of pairs. Give both sides as two files, or "
            f"{advice}."
        )


def write_pairs(path: Path, pairs: Iterable[Sequence[str]]) -> int:
    """Write `pairs` as JSON Lines, and return their count."""
    count = 0
    with write_text(path) as file:
        for source, target, *_ in pairs:
            count += 1
            file.write(json.dumps({"source": source, "target": target}) + "\n")
    return count


def _get_language_suffix(path: PathLike) -> str:
    """Return the language code in a name such as `a.de`, `a.pt_BR.gz` or `a.de.txt`, or ""."""
    _, *suffixes = Path(path).name.split(".")
    while suffixes and f".{suffixes[-1].lower()}" in (*COMPRESSION_SUFFIXES, ".txt"):
        suffixes.pop()
    code = suffixes[-1] if suffixes else ""
    is_language = code.lower() not in _NON_LANGUAGE_SUFFIXES and Language(code).is_individual
    return code if is_language else ""


def get_format_suffix(path: PathLike) -> str:
    """Return the lower-case suffix before any compression: `.tmx` for `memory.TMX.gz`."""
    name = Path(str(path).lower())
    return (Path(name.stem) if name.suffix in COMPRESSION_SUFFIXES else name).suffix
