"""Corpora and word lists with columns: TSV, CSV and JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from typing import Any

from tulkur.formats.delimited import read_csv_rows, read_tsv_rows
from tulkur.formats.reader import Pair, Reader, join_lines
from tulkur.formats.table_layout import (
    Layout,
    LayoutDetector,
    Row,
    is_header,
    parse_labels,
    select_labelled_columns,
)
from tulkur.text.languages import Language
from tulkur.utils.lines import UNDECODABLE

SAMPLE_ROWS = 100


class Table(Reader):
    """Turns rows into pairs. A subclass supplies the rows."""

    keeps_blank_rows = False  # as empty pairs, so that line numbers hold in a file with no header
    header: Row | None = None

    def read_rows(self) -> Iterator[Row]:
        """Yield all rows of the file, including any title and header."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Pair]:
        rows = self.read_rows()
        sample = list(islice(rows, SAMPLE_ROWS))
        layout = LayoutDetector(sample, self).detect_layout()
        self.header = layout.header
        if layout.header:
            self.opening = f"{layout.header.record}\n"
        rows = chain(sample[layout.data_start :], rows)
        if layout.language_columns:
            rows = self._orient_rows(rows, layout)
        yield from self._make_pairs(rows, layout)

    def _make_pairs(self, rows: Iterable[Row], layout: Layout) -> Iterator[Pair]:
        source_column = layout.source_columns[0]
        target_column = layout.target_columns[0]
        min_columns = max(source_column, target_column) + 1
        max_columns = layout.max_columns
        header_fields = layout.header.fields if layout.header else None
        keeps_blank_rows = self.keeps_blank_rows and not layout.header
        has_synonyms = len(layout.source_columns) + len(layout.target_columns) > 2
        allows_gaps = self.role.is_word_list and (layout.is_multilingual or has_synonyms)
        row_count = 0
        for line_number, fields, record, problem in rows:
            self.line_number = line_number
            if not "".join(fields).strip():
                if keeps_blank_rows:
                    yield Pair("", "", record)
                continue
            row_count += 1
            column_count = len(fields)
            if not problem and (
                (column_count < min_columns and not allows_gaps)
                or (max_columns and column_count > max_columns and _has_text(fields[max_columns:]))
            ):
                problem = (
                    f"expected {max_columns or min_columns} columns, got {column_count}. "
                    "Correct the row, or remove it if it is a title."
                )
            if problem:
                yield self.reject_record(line_number, record, " ".join(fields), problem)
            elif fields == header_fields:  # as where files were concatenated
                self.skipped["repeated header"] += 1
                self.report("a row that repeats the header is skipped")
            elif allows_gaps:
                yield from self._combine_synonyms(fields, record, layout)
            else:
                yield Pair(
                    join_lines(fields[source_column]), join_lines(fields[target_column]), record
                )
        self.check_malformed_fraction(row_count)

    def _combine_synonyms(self, fields: list[str], record: Any, layout: Layout) -> Iterator[Pair]:
        sources, targets = (
            [
                text
                for column in columns
                if (text := join_lines("".join(fields[column : column + 1])))
            ]
            for columns in (layout.source_columns, layout.target_columns)
        )
        if not sources or not targets:
            self.skipped["untranslated"] += 1
        for source, target in product(sources, targets):
            yield Pair(source, target, record)

    def _orient_rows(self, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
        """Select rows by the languages that each names, and swap those of the other direction."""
        source_column = layout.source_columns[0]
        target_column = layout.target_columns[0]
        self.declares_languages = True
        available: set[str] = set()
        reversed_rows = []
        has_rows = False
        for row in rows:
            codes = [
                Language(row.fields[column])
                for column in layout.language_columns
                if column < len(row.fields) and row.fields[column].strip()
            ]
            if len(codes) < 2 or len(row.fields) <= max(source_column, target_column):
                yield row
                continue
            available.update(codes)
            self.languages = self.languages or (codes[0], codes[1])
            selected = self.select_languages(codes)
            if not selected and not all(code.script for code in codes):
                yield row._replace(problem=f"expected two language codes, got {', '.join(codes)}")
                continue
            if not selected:
                if not self.settings.langs:
                    raise self.build_language_error(available)
                self.skipped["in other languages"] += 1
                continue
            has_rows = True
            if selected[0] != codes[0]:
                fields = list(row.fields)
                fields[source_column] = row.fields[target_column]
                fields[target_column] = row.fields[source_column]
                row = row._replace(fields=fields)
                if self.role.is_word_list:  # a term's first translation is the one enforced
                    reversed_rows.append(row)
                    continue
            yield row
        yield from reversed_rows
        if available and not has_rows:
            raise self.build_language_error(available)
        if skipped_count := self.skipped["in other languages"]:
            self.report(f"rows in other languages are skipped: {skipped_count}")


def _has_text(fields: Sequence[str]) -> bool:
    return bool("".join(fields).strip())


class Tsv(Table):
    """Reads tab-separated values."""

    keeps_blank_rows = True

    def read_rows(self) -> Iterator[Row]:
        """Yield the rows, with spreadsheet quoting removed if the file uses it."""
        return read_tsv_rows(self)


class Csv(Table):
    """Reads comma-separated values, with any common delimiter."""

    def read_rows(self) -> Iterator[Row]:
        """Yield the rows, split at the declared or detected delimiter."""
        return read_csv_rows(self)


class JsonLines(Reader):
    """Reads one JSON object, or one list of two strings, from each line."""

    def __iter__(self) -> Iterator[Pair]:
        keys: Sequence[str] = ()
        record_count = 0
        for line_number, line in enumerate(self.iter_lines(), 1):
            if not line.strip():
                continue
            record_count += 1
            self.line_number = line_number
            if UNDECODABLE in line:
                yield Pair(line, line, line)
                continue
            try:
                record = _parse_json_record(line)
                keys = keys or self._select_keys(line_number, record)
                source, target = (_get_text(record, key) for key in keys)
            except ValueError as error:
                yield self.reject_record(line_number, line, line, str(error))
            else:
                yield Pair(source, target, line)
        self.check_malformed_fraction(record_count)

    def _select_keys(self, line_number: int, record: dict[str, Any]) -> Sequence[str]:
        names = list(record)
        if columns := self.settings.columns:
            names_by_case = {name.strip().lower(): name for name in names}
            return [names_by_case.get(column.lower(), column) for column in columns]
        labels = parse_labels(names, self)
        if len(names) > 2 and "id" not in (self.settings.langs or ()):
            labels = {index: labels[index] for index in labels if names[index].lower() != "id"}
        if is_header(labels):
            sources, targets = select_labelled_columns(labels, line_number, self)
            return names[sources[0]], names[targets[0]]
        if names == ["1", "2"]:
            return names
        advice = "Use --columns." if self.role.has_layout_flags else "Name them source and target."
        raise self.build_error(line_number, f"which of {', '.join(names)} are the sides? {advice}")


def _parse_json_record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error}); expected one object on each line") from None
    if isinstance(record, list):
        return {str(index): value for index, value in enumerate(record, 1)}
    if not isinstance(record, dict):
        raise ValueError("expected an object with a source and a target")
    nested_record = record.get("translation")  # as in Hugging Face data sets
    return nested_record if isinstance(nested_record, dict) else record


def _get_text(record: dict[str, Any], key: str) -> str:
    text = record.get(key, ...)
    if text is None:
        return ""
    if not isinstance(text, str):
        raise ValueError(f"expected text under {key!r}")
    # JSON can spell half a surrogate pair, which is no character.
    return join_lines(text).encode(errors="replace").decode()
