"""Splitting TSV and CSV files into rows, whichever program wrote them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from tulkur.formats.reader import Reader
from tulkur.formats.table_layout import MAX_HEADER_ROW, Row, is_header, parse_labels

SAMPLE_LINES = 1000
MAX_RECORD_LINES = 200
MIN_QUOTING_EVIDENCE = 10  # quoted cells that rule out quoted speech by coincidence
DELIMITERS = "\t;,|"  # from the least to the most likely to occur in text
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_OPEN_CELL = re.compile(r'(?:^|\t)"(?:[^"\t]++|"")*+(?:\t|$)')
_UNCLOSED_CELL = re.compile(r'"(?:[^"]++|"")*+')
_CSV_CELL = re.compile(r'("(?:[^"]++|"")*+"|[^"\t\n]*+)(\t|\n|\Z)')
_DELIMITER_DECLARATION = re.compile(r'"?sep=(.)"?\1*')  # as Excel reads it
_OMEGAT_HEADER = re.compile(r"#.*-\*- ?coding")
_SENTENCE_ENDINGS = tuple(f'{mark}"' for mark in ".!?,…。！？؟।")


class LineQueue:
    """An iterator of lines that can look ahead, for cells with line breaks."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._buffer: deque[str] = deque()

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            yield line
            while self._buffer:
                yield self._buffer.popleft()

    def parse_record(self, first_line: str, delimiter: str) -> tuple[list[str], list[str]]:
        """Return the fields and lines of the CSV record that starts with `first_line`.

        The further lines stay queued until `discard_lines` is called.

        Raises:
            csv.Error: If the quotes are invalid or the record is too long.
        """
        record_lines = [first_line]

        def iter_record_lines() -> Iterator[str]:
            yield first_line.replace("\r", " ") + "\n"
            for index in range(MAX_RECORD_LINES - 1):
                if index == len(self._buffer):
                    self._buffer.extend(islice(self._lines, 1))
                if index == len(self._buffer):
                    return
                record_lines.append(self._buffer[index])
                yield self._buffer[index].replace("\r", " ") + "\n"

        return next(csv.reader(iter_record_lines(), _build_dialect(delimiter))), record_lines

    def discard_lines(self, count: int) -> None:
        """Drop the next `count` lines, which must already be in the look-ahead buffer."""
        for _ in range(count):
            self._buffer.popleft()


def _build_dialect(delimiter: str) -> Any:
    """Return the parser's compiled dialect, which makes each further parser cheap to create."""
    parser = csv.reader([], delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    return parser.dialect


def _read_sample(reader: Reader) -> tuple[list[str], Iterator[str]]:
    """Return the first lines and an iterator of the others. Comments become blank lines."""
    lines = reader.iter_lines(allow_cr=True)
    sample = list(islice(lines, SAMPLE_LINES))
    if len(sample) == 1 and "\r" in sample[0]:  # Excel for Mac ends lines with CR
        lines = iter(sample[0].split("\r"))
        sample = list(islice(lines, SAMPLE_LINES))
    if not reader.role.is_word_list or not sample:
        return sample, lines
    if _OMEGAT_HEADER.match(sample[0][:200]):
        comment = re.compile("#")
    elif any("\t" in line for line in sample):
        comment = re.compile(r"#[^\t]*$")
    else:  # "#hashtag,#Hashtag" is an entry
        comment = re.compile(r"#[^;,|]*$")
    lines = ("" if comment.match(line) else line for line in chain(sample, lines))
    return list(islice(lines, SAMPLE_LINES)), lines


def read_csv_rows(reader: Reader) -> Iterator[Row]:
    """Yield the rows of a CSV file, whose delimiter is declared by `sep=` or detected."""
    sample, remaining_lines = _read_sample(reader)
    declaration = _DELIMITER_DECLARATION.fullmatch(sample[0][:100]) if sample else None
    if declaration and declaration[1] != '"':
        sample[0] = ""
        delimiter = declaration[1]
    else:
        delimiter = _detect_delimiter(sample[: 5 * MAX_HEADER_ROW], reader)
    queue = LineQueue(chain(sample, remaining_lines))
    dialect = _build_dialect(delimiter)
    line_number = 0
    for line in queue:
        line_number += 1
        text = line.replace("\r", " ")
        try:
            fields = next(csv.reader([text], dialect)) if '"' in text else text.split(delimiter)
        except csv.Error:
            pass  # a cell may continue on the next line
        else:
            yield Row(line_number, fields, line)
            continue
        try:
            fields, record_lines = queue.parse_record(line, delimiter)
        except csv.Error as error:
            yield Row(line_number, [line], line, f"not valid CSV ({error}). Check its quotes.")
            continue
        queue.discard_lines(len(record_lines) - 1)
        yield Row(line_number, fields, "\n".join(record_lines))
        line_number += len(record_lines) - 1


def _detect_delimiter(lines: Sequence[str], reader: Reader) -> str:
    """Choose by the header, then by the rows that are split, then by a following space."""
    lines = [line[:1000].replace("\r", " ") + "\n" for line in lines]
    tables = {
        delimiter: [row for row in csv.reader(lines, delimiter=delimiter) if len(row) > 1]
        for delimiter in DELIMITERS
    }
    max_row_count = max(map(len, tables.values()))
    candidates = [name for name in DELIMITERS if len(tables[name]) >= 0.8 * max_row_count]
    if len(candidates) == 1:
        return candidates[0]

    def rank_delimiter(delimiter: str) -> tuple[bool, bool]:
        rows = tables[delimiter]
        has_header = any(is_header(parse_labels(row, reader)) for row in rows[:3])
        spaced_count = sum(row[1].startswith(" ") for row in rows)
        return has_header, delimiter == "\t" or spaced_count <= len(rows) / 2

    return max(candidates, key=rank_delimiter)


class TsvQuoting(NamedTuple):
    """Which cells of a TSV file have quotes that are not part of the text."""

    is_csv: bool = False  # every quote that opens a cell is syntax
    special_characters: str = ""  # otherwise, a cell is quoted because it holds one of these

    def unquote_cell(self, cell: str) -> str:
        """Return `cell` without its quotes if they are spreadsheet quoting, and otherwise as is."""
        if not cell.startswith('"') or not _QUOTED_CELL.fullmatch(cell):
            return cell
        text = cell[1:-1]
        if self.is_csv or '""' in text or any(char in text for char in self.special_characters):
            return text.replace('""', '"')
        return cell


def read_tsv_rows(reader: Reader) -> Iterator[Row]:
    """Yield rows in which quotes are text, unless the file shows that a spreadsheet added them."""
    sample, remaining_lines = _read_sample(reader)
    tab_counts = Counter(line.count("\t") for line in sample if "\t" in line)
    tab_count = min(tab_counts, key=lambda count: (-tab_counts[count], count), default=1)
    is_csv = _has_csv_quoting(sample, tab_count, reader)
    quoting = TsvQuoting(is_csv=True) if is_csv else _detect_quoting(sample, reader)
    queue = LineQueue(chain(sample, remaining_lines))
    line_number = 0
    for line in queue:
        line_number += 1
        fields = line.split("\t")
        if '"' not in line or not (line.startswith('"') or '\t"' in line):
            yield Row(line_number, fields, line)
            continue
        record_lines = [line]
        fields = list(map(quoting.unquote_cell, fields))
        if _OPEN_CELL.search(line):
            with suppress(csv.Error):
                csv_fields, csv_lines = queue.parse_record(line, "\t")
                # Lines that are valid rows on their own are never joined on a guess.
                is_complete = len(csv_fields) == tab_count + 1
                if quoting.is_csv or (is_complete and not _has_tab_count(csv_lines, tab_count)):
                    fields = csv_fields
                    record_lines = csv_lines
        queue.discard_lines(len(record_lines) - 1)
        yield Row(line_number, fields, "\n".join(record_lines))
        line_number += len(record_lines) - 1


def _has_tab_count(lines: Iterable[str], tab_count: int) -> bool:
    return all(line.count("\t") == tab_count for line in lines if line.strip())


def _has_csv_quoting(lines: Sequence[str], tab_count: int, reader: Reader) -> bool:
    """Return whether `lines` are valid with CSV's quoting, and make no sense without it."""
    text = "\n".join(dropwhile(lambda line: "\t" not in line and '"' not in line, lines))
    if '"' not in text:
        return False
    rows: list[list[str]] = [[]]
    offset = 0
    while offset < len(text):
        if not (match := _CSV_CELL.match(text, offset)):
            # The end of the sample may cut the last record.
            if len(lines) < SAMPLE_LINES or not _UNCLOSED_CELL.fullmatch(text, offset):
                return False
            rows.pop()
            break
        rows[-1].append(match[1])
        if match[2] == "\n":
            rows.append([])
        offset = match.end()
    rows = [row for row in rows if "".join(row).strip()]
    quoted_texts = [cell[1:-1] for row in rows for cell in row if cell.startswith('"')]
    if any('""' in text for text in quoted_texts):
        return True
    if any("\t" in text or "\n" in text for text in quoted_texts):
        widths = {len(row) for row in rows}
        is_regular = len(widths) == 1 or reader.role.is_word_list
        if is_regular and 1 not in widths and not _has_tab_count(text.split("\n"), tab_count):
            return True
    return any(
        row[0].startswith('"')
        and is_header(parse_labels([cell.strip('"') for cell in row], reader))
        for row in rows[:3]
    )


def _detect_quoting(lines: Sequence[str], reader: Reader) -> TsvQuoting:
    """Infer from the cells that are quoted, and those that are not, why they are.

    Raises:
        TulkurError: If the quotes may as well mark speech, and `--format` does not decide it.
    """
    cells = [cell for line in lines if "\t" in line for cell in line.split("\t") if cell.strip()]
    quoted_cells = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    unquoted_cells = [cell for cell in cells if not _QUOTED_CELL.fullmatch(cell)]
    unquoted_text = "".join(unquoted_cells)
    if quoted_cells and not unquoted_text.strip("0123456789.-"):
        quoting = TsvQuoting(is_csv=True)
    else:
        # Excel quotes each cell that holds a quote or the list separator of its locale.
        candidates = ",;" if any(";" in cell for cell in quoted_cells) else ","
        separators = "".join(char for char in candidates if char not in unquoted_text)
        quoting = TsvQuoting(special_characters=separators)
        if '"' in unquoted_text or any(quoting.unquote_cell(cell) == cell for cell in quoted_cells):
            return TsvQuoting()
        if len(quoted_cells) >= MIN_QUOTING_EVIDENCE:
            return quoting

    sentence_count = sum(cell.endswith(_SENTENCE_ENDINGS) for cell in quoted_cells)
    if reader.role.is_word_list or sentence_count <= len(quoted_cells) / 2:
        return quoting
    if reader.settings.format == "tsv":
        return TsvQuoting()
    line_number = next(index for index, line in enumerate(lines, 1) if quoted_cells[0] in line)
    advice = "Save the two sides as two files, or as a .csv or .xlsx file."
    if reader.role.has_layout_flags:
        advice = "Add --format tsv to keep them, or --format csv to remove them."
    raise reader.build_error(
        line_number, f"the quotes around its cells may be text or a spreadsheet's. {advice}"
    )
