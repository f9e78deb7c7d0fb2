"""Excel workbooks as tables."""

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, cast

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils.escape import unescape

from tulkur.formats.reader import Pair, Reader
from tulkur.formats.table_layout import (
    MAX_COLUMNS,
    MAX_HEADER_ROW,
    Row,
    find_filled_columns,
    is_header,
    parse_labels,
)
from tulkur.formats.tabular import Table
from tulkur.utils.lines import PathLike, write_bytes

MAX_UNPACKED_BYTES = 500_000_000
MAX_ROWS = 1_048_576  # Excel's limit
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, NotImplementedError),
    *(LookupError, TypeError, ValueError, ArithmeticError),  # openpyxl's, for invalid content
)


class Xlsx(Table):
    """A row's record is its list of fields."""

    def read_rows(self) -> Iterator[Row]:
        """Yield the rows of the visible sheet that holds a table, with cells as text."""
        try:
            with Path(self.path).open("rb") as file:
                with zipfile.ZipFile(file) as archive:
                    unpacked_bytes = sum(member.file_size for member in archive.infolist())
                if unpacked_bytes > MAX_UNPACKED_BYTES:
                    raise self.build_error(
                        None,
                        f"it unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Save it as CSV.",
                    )
                with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                    workbook = openpyxl.load_workbook(
                        file, read_only=True, data_only=True, keep_links=False
                    )
                with closing(workbook):
                    yield from self._read_sheet(self._select_sheet(workbook))
        except _PARSE_ERRORS as error:
            raise self.build_error(
                None, f"not a valid .xlsx workbook ({error}). Save it again, without a password."
            ) from None

    def _select_sheet(self, workbook: Any) -> Any:
        """Return the only visible sheet with a header or, failing that, with two columns."""
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        if len(sheets) < 2:
            return (sheets or workbook.worksheets)[0]
        tables = []
        tables_with_header = []
        for sheet in sheets:
            rows = [row.fields for row in islice(self._read_sheet(sheet), MAX_HEADER_ROW)]
            if any(len(find_filled_columns(fields)) > 1 for fields in rows):
                tables.append(sheet)
            if any(map(self._is_header, rows)):
                tables_with_header.append(sheet)
        candidates = tables_with_header or tables or sheets[:1]
        if len(candidates) > 1:
            titles = ", ".join(repr(sheet.title) for sheet in candidates)
            raise self.build_error(None, f"the sheets {titles} all hold tables. Hide all but one.")
        self.report(f"only the sheet {candidates[0].title!r} is read")
        return candidates[0]

    def _is_header(self, fields: list[str]) -> bool:
        columns = self.settings.columns
        if columns and not all(map(str.isdecimal, columns)):
            return {name.lower() for name in columns} <= {cell.strip().lower() for cell in fields}
        return is_header(parse_labels(fields, self))

    def _read_sheet(self, sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs declare a wrong size
        width = 0
        for row_number, cells in enumerate(sheet.iter_rows(), 1):
            if row_number > MAX_ROWS:
                raise self.build_error(
                    None, f"the sheet {sheet.title!r} has over {MAX_ROWS:,} rows"
                )
            fields = list(map(_format_cell, cells[:MAX_COLUMNS]))
            width = max(width, len(fields))
            fields += [""] * (width - len(fields))  # empty cells at the end are not stored
            yield Row(row_number, fields, fields)


def _format_cell(cell: Any) -> str:
    """Return a cell's value as text, as a CSV export would have it."""
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no text
        return ""
    if isinstance(value, str):
        return unescape(value).encode(errors="replace").decode()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if "%" in cell.number_format:
            return f"{value * 100:.15g}%"
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


@contextmanager
def write_workbook(
    path: PathLike, get_reader: Callable[[], Reader]
) -> Iterator[Callable[[Pair], None]]:
    """Yield a function that appends a pair's row below the header of the current reader."""
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    is_empty = True

    def append_header() -> None:
        nonlocal is_empty
        if is_empty and (header := cast(Xlsx, get_reader()).header):
            sheet.append([_build_text_cell(sheet, text) for text in header.fields])
        is_empty = False

    def append_pair(pair: Pair) -> None:
        append_header()
        sheet.append([_build_text_cell(sheet, text) for text in pair.record])

    try:
        yield append_pair
        append_header()
    finally:
        sheet.close()
    with write_bytes(path) as file:
        workbook.save(file)


def _build_text_cell(sheet: Any, text: str) -> Any:
    """Return a cell that is text even if it starts with `=`."""
    if not text:
        return None
    escaped_text = ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    cell = WriteOnlyCell(sheet, escaped_text)
    cell.data_type = "s"
    return cell
