"""Finding a table's header and the columns that hold the two sides, from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tulkur.formats.reader import Reader
from tulkur.formats.table_header import (
    MAX_LABEL_LENGTH,
    Label,
    parse_label,
    parse_language_code,
    parse_lemma_label,
)

MAX_HEADER_ROW = 20
MAX_COLUMNS = 256  # in which the two sides are looked for
# Language codes that are also frequent words, so that they may open a list of words.
_WORD_LIKE_CODES = set("am an as be he her hi is it may my no or so to la da".split())
_NUMBER = re.compile(r"[\d.,+-]+")


class Row(NamedTuple):
    """One row of a table."""

    line_number: int
    fields: list[str]
    record: Any  # the row as it is written back
    problem: str = ""  # why the row could not be parsed


@dataclass
class Layout:
    """Columns are indices from 0. In a word list, a side may have further columns of synonyms."""

    source_columns: list[int]
    target_columns: list[int]
    data_start: int = 0  # the index of the first row below any title and header
    header: Row | None = None
    max_columns: int | None = None  # a row with text beyond these is malformed
    language_columns: list[int] = field(default_factory=list)  # of each row's language pair
    is_multilingual: bool = False


def find_filled_columns(fields: Sequence[str]) -> list[int]:
    """Return the indices of the non-blank fields among the first MAX_COLUMNS."""
    return [index for index, text in enumerate(fields[:MAX_COLUMNS]) if text.strip()]


def parse_labels(fields: Sequence[str], reader: Reader) -> dict[int, Label]:
    """Return the label of each column whose cell is a known column name."""
    fields = fields[:MAX_COLUMNS]
    if reader.role.is_monolingual:
        labels = (parse_lemma_label(cell) for cell in fields)
    else:
        labels = (parse_label(cell, reader.settings.langs or ()) for cell in fields)
    return {index: label for index, label in enumerate(labels) if label}


def is_header(labels: dict[int, Label]) -> bool:
    """Return whether the labels tell two columns apart. `German, Deutsch` is a pair instead."""
    languages = {label.language for label in labels.values()} - {None}
    sides = {label.side for label in labels.values()} - {None}
    has_side_beside_language = bool(languages) and any(
        not label.language for label in labels.values()
    )
    if has_side_beside_language and len(languages) == 1:
        # "word, it" is more likely a pair than a header.
        has_side_beside_language = not all(
            label.is_generic or (label.is_bare_code and label.language in _WORD_LIKE_CODES)
            for label in labels.values()
        )
    return len(languages) > 1 or len(sides) > 1 or has_side_beside_language


def select_labelled_columns(
    labels: dict[int, Label], line_number: int, reader: Reader
) -> tuple[list[int], list[int]]:
    """Return the source's and the target's columns of a header, and set the reader's languages."""
    columns_by_language: dict[str, list[int]] = {}
    for index, label in labels.items():
        if label.language:
            columns_by_language.setdefault(label.language, []).append(index)
    sources = [index for index, label in labels.items() if label.side == "source"]
    targets = [index for index, label in labels.items() if label.side == "target"]
    sources = [index for index in sources if not labels[index].is_generic] or sources
    has_sides = len(sources) == len(targets) == 1
    requested = reader.settings.langs

    if requested and (codes := reader.select_languages(columns_by_language)):
        sources, targets = (columns_by_language[code] for code in codes)
    elif len(columns_by_language) == 1 and not has_sides:
        sources, targets = _pair_with_unnamed_language(labels, line_number, reader)
    elif requested and len(columns_by_language) > 1:
        raise reader.build_error(
            line_number,
            f"the header names the languages {', '.join(columns_by_language)}, which do not match "
            f"--langs ({', '.join(filter(None, requested))}). If this line is a pair, put a header "
            "with the names source and target above it.",
        )
    elif len(columns_by_language) == 2 and not has_sides:
        sources, targets = columns_by_language.values()
    elif len(columns_by_language) > 2 and not has_sides:
        raise reader.build_language_error(columns_by_language)

    has_synonyms = reader.role.is_word_list and len(columns_by_language) > 1
    if not sources or not targets or (len(sources) + len(targets) > 2 and not has_synonyms):
        raise reader.build_error(
            line_number, f"several columns fit one side. {format_column_advice(reader)}"
        )
    _set_languages(labels.get(sources[0]), labels.get(targets[0]), reader)
    return sources, targets


def _pair_with_unnamed_language(
    labels: dict[int, Label], line_number: int, reader: Reader
) -> tuple[list[int], list[int]]:
    """Select the columns of a header that names one language, such as `English, Translation`."""
    named = [index for index, label in labels.items() if label.language]
    unnamed = [index for index, label in labels.items() if not label.language]
    language = labels[named[0]].language
    assert language
    is_source = labels[unnamed[0]].side == "target"
    if requested := reader.settings.langs:
        matches = [language.matches(code) for code in requested]
        if not any(matches) and all(requested):
            raise reader.build_error(
                line_number,
                f"the header names the language {language}, which does not match --langs "
                f"({', '.join(requested)})",
            )
        is_source = matches[0] if any(matches) else not requested[0]
    return (named, unnamed) if is_source else (unnamed, named)


def _set_languages(source: Label | None, target: Label | None, reader: Reader) -> None:
    if source and target and source.language and target.language:
        reader.declares_languages = True
        reader.languages = reader.settings.langs or (source.language, target.language)


def format_column_advice(reader: Reader) -> str:
    """Return the sentence of an error message that says how to select two columns."""
    names = "form and lemma" if reader.role.is_monolingual else "source and target"
    flag_advice = ", or pick them as in --columns 1 2" if reader.role.has_layout_flags else ""
    return f"Name two columns {names} in a header{flag_advice}."


class LayoutDetector:
    """Works on a sample of a table's first rows."""

    def __init__(self, rows: Sequence[Row], reader: Reader) -> None:
        self.rows = rows
        self.reader = reader
        self.filled_columns = [find_filled_columns(row.fields) for row in rows]
        # Rows with one cell are titles or errors, and tell nothing about the columns.
        self.candidate_indices = [
            index
            for index, row in enumerate(rows)
            if len(self.filled_columns[index]) > 1 and not row.problem
        ]

    def detect_layout(self) -> Layout:
        """Return the layout, and report any row that it drops.

        Raises:
            TulkurError: If the rows do not determine the two sides.
        """
        columns = self.reader.settings.columns
        if columns and not all(column.isdecimal() and int(column) for column in columns):
            layout = self._find_named_columns(columns)
        elif columns:
            layout = self._use_numbered_columns(int(columns[0]) - 1, int(columns[1]) - 1)
        else:
            layout = self._find_labelled_columns() or self._find_unlabelled_columns()
        if layout.header:
            layout.data_start = self.rows.index(layout.header) + 1
            source, target = (
                "".join(layout.header.fields[side[0] : side[0] + 1]).strip()
                for side in (layout.source_columns, layout.target_columns)
            )
            self.reader.report(
                f"line {layout.header.line_number} is read as a header, with the source under "
                f"{source!r} and the target under {target!r}"
            )
        title_end = layout.data_start - 1 if layout.header else layout.data_start
        if any(self.filled_columns[:title_end]):
            last_line = self.rows[title_end - 1].line_number
            self.reader.report(f"the text up to line {last_line} is skipped as a title")
        return layout

    def _find_named_columns(self, names: tuple[str, str]) -> Layout:
        source_name, target_name = (name.strip().lower() for name in names)
        for row in self.rows[:MAX_HEADER_ROW]:
            cells = [cell.strip().lower() for cell in row.fields]
            if source_name in cells and target_name in cells:
                source = cells.index(source_name)
                target = cells.index(target_name)
                labels = parse_labels(row.fields, self.reader)
                _set_languages(labels.get(source), labels.get(target), self.reader)
                return Layout([source], [target], header=row, max_columns=len(cells))
        raise self.reader.build_error(1, f"no header names the columns {' and '.join(names)}")

    def _use_numbered_columns(self, source: int, target: int) -> Layout:
        layout = Layout([source], [target])
        if header := self._find_header():
            layout.header, labels = header
            _set_languages(labels.get(source), labels.get(target), self.reader)
        return layout

    def _find_labelled_columns(self) -> Layout | None:
        if not (header := self._find_header()):
            return None
        row, labels = header
        sources, targets = select_labelled_columns(labels, row.line_number, self.reader)
        languages = {label.language for label in labels.values()} - {None}
        layout = Layout(sources, targets, header=row, is_multilingual=len(languages) > 2)
        layout.max_columns = len(row.fields)
        if not languages:
            layout.language_columns = self._find_language_columns(self.rows.index(row) + 1)
        return layout

    def _find_header(self) -> tuple[Row, dict[int, Label]] | None:
        """Return the first row that names columns, with its labels."""
        for index in self.candidate_indices:
            if index >= MAX_HEADER_ROW:
                break
            row = self.rows[index]
            short_cell_count = sum(0 < len(cell) <= MAX_LABEL_LENGTH for cell in row.fields)
            if short_cell_count < 2:
                continue
            labels = self._parse_header_labels(index)
            if not is_header(labels):
                continue
            preceding_count = self._count_preceding_data_rows(index)
            if preceding_count and not self._is_unmistakable(labels):
                continue
            if preceding_count > 1:
                raise self.reader.build_error(
                    row.line_number,
                    "this line looks like a header, but rows of text precede it. Remove it, or "
                    "leave an empty row between those rows and the header.",
                )
            self._check_header_is_not_a_pair(index, labels)
            return row, labels
        return None

    def _parse_header_labels(self, index: int) -> dict[int, Label]:
        """Parse a row's labels, except above columns of numbers or of language codes."""
        fields = self.rows[index].fields
        labels = parse_labels(fields, self.reader)
        if len(labels) < 2 or len(self.filled_columns[index]) == 2:
            return labels
        ignored = {*self._find_numeric_columns(index + 1), *self._find_language_columns(0)}
        if len(self.candidate_indices) > 1:
            ignored.update(self._find_code_columns(self.candidate_indices))
        if "id" not in (self.reader.settings.langs or ()):
            ignored |= {column for column in labels if fields[column].strip().lower() == "id"}
        return {column: label for column, label in labels.items() if column not in ignored}

    def _count_preceding_data_rows(self, index: int) -> int:
        """Count the rows of several cells between row `index` and the last empty row above it."""
        count = 0
        for previous in reversed(range(index)):
            if not self.filled_columns[previous]:
                break
            first_cell = self.rows[previous].fields[0].strip()
            is_metadata = first_cell.startswith("#") or first_cell.endswith(":")
            if len(self.filled_columns[previous]) > 1 and not is_metadata:
                count += 1
        return count

    def _is_unmistakable(self, labels: dict[int, Label]) -> bool:
        """Return whether labels below other rows are a header, and not words such as `it, es`."""
        languages = [label.language for label in labels.values() if label.language]
        if requested := self.reader.settings.langs:
            if all(any(language.matches(code) for language in languages) for code in requested):
                return True
        elif "en" in languages and len(languages) > 1 and not _WORD_LIKE_CODES & {*languages}:
            return True
        return sum(not label.is_bare_code and not label.is_generic for label in labels.values()) > 1

    def _check_header_is_not_a_pair(self, index: int, labels: dict[int, Label]) -> None:
        """Refuse a first row such as `it, es` above single words, unless the languages are set."""
        row = self.rows[index]
        codes = [row.fields[column].strip().lower() for column in self.filled_columns[index]]
        if self.reader.settings.langs or len(codes) > 2 or "en" in codes:
            return
        if not all(label.is_bare_code for label in labels.values()):
            return
        cells = [cell for row in self.rows[index + 1 :] for cell in row.fields if cell.strip()]
        word_count = sum(len(cell.split()) == 1 for cell in cells)
        if codes[0] in _WORD_LIKE_CODES and word_count >= len(cells) / 2:
            raise self.reader.build_error(
                row.line_number,
                f"{' and '.join(codes)} may be a header's languages or a pair of words. For a "
                "header, name the languages with --langs. For a pair, put a header with the names "
                "source and target above it.",
            )

    def _find_numeric_columns(self, start: int) -> list[int]:
        """Return the columns that hold only numbers from row `start` on."""
        is_numeric: dict[int, bool] = {}
        for index in self.candidate_indices:
            for column in self.filled_columns[index] if index >= start else ():
                if is_numeric.get(column, True):
                    text = self.rows[index].fields[column].strip()
                    is_numeric[column] = bool(_NUMBER.fullmatch(text))
        return [column for column, numeric in is_numeric.items() if numeric]

    def _find_code_columns(self, indices: Sequence[int]) -> list[int]:
        """Return the columns that hold a language code in most of the rows at `indices`."""
        code_counts = Counter(
            column
            for index in indices
            for column in self.filled_columns[index]
            if len(text := self.rows[index].fields[column]) < 16 and parse_language_code(text)
        )
        return sorted(column for column, count in code_counts.items() if count > len(indices) / 2)

    def _find_language_columns(self, start: int) -> list[int]:
        """Return the two columns with each row's languages, as in DeepL's `bike,Rad,en,de`."""
        indices = [index for index in self.candidate_indices if index >= start]
        wide_indices = [index for index in indices if len(self.filled_columns[index]) >= 4]
        columns = self._find_code_columns(wide_indices)
        if len(wide_indices) == 1:  # it may be a header, such as `id,note,en,de`
            has_text_below = sum(3 in self.filled_columns[index] for index in indices) > 1
            return columns if columns == [2, 3] and not has_text_below else []
        return columns if len(columns) == 2 else []

    def _find_unlabelled_columns(self) -> Layout:
        if not self.candidate_indices:
            self._check_has_two_columns()
            return Layout([0], [1], max_columns=2)
        self._check_direction()
        layout = Layout([0], [1], language_columns=self._find_language_columns(0))
        first_index = self.candidate_indices[0]
        if self.reader.role.is_word_list and first_index:
            has_gap = not self.filled_columns[first_index - 1]
            layout.data_start = first_index if has_gap else 0

        # The most frequent shape, so that a malformed first row does not set it.
        shapes = Counter(tuple(self.filled_columns[index]) for index in self.candidate_indices)
        shape = min(shapes, key=lambda shape: (-shapes[shape], len(shape)))
        columns = [column for column in shape if column not in layout.language_columns]
        if self.reader.role.is_word_list:
            columns = self._select_word_list_columns(layout)
        elif len(columns) > 2:
            raise self.reader.build_error(
                self.rows[first_index].line_number,
                f"more than two columns. {format_column_advice(self.reader)}",
            )
        else:
            layout.max_columns = max([*shape, *layout.language_columns]) + 1
        if len(shape) > 2 and len(self.candidate_indices) > 1:
            self._check_columns_are_text(columns[:2])
        layout.source_columns = [columns[0]]
        layout.target_columns = [columns[1]]
        return layout

    def _select_word_list_columns(self, layout: Layout) -> list[int]:
        """Return the columns of text. The first two are the sides, and the others are notes."""
        first_index = self.candidate_indices[0]
        first_row = self.rows[first_index]
        filled = {
            column for index in self.candidate_indices for column in self.filled_columns[index]
        }
        columns = sorted(filled - {*layout.language_columns})
        start = first_index + 1 if len(self.candidate_indices) > 1 else first_index
        numeric_columns = self._find_numeric_columns(start)
        text_columns = [column for column in columns if column not in numeric_columns]
        if len(text_columns) >= 2:
            if columns[0] in numeric_columns and not _NUMBER.fullmatch(
                first_row.fields[columns[0]].strip()
            ):
                layout.header = first_row  # its first cell is the name of a column of ids
            columns = text_columns
        if len(columns) > 2:
            self.reader.report(
                f"columns {columns[0] + 1} and {columns[1] + 1} are read as the two sides, and the "
                "others as notes. A header can name other columns."
            )
        return columns

    def _check_columns_are_text(self, columns: list[int]) -> None:
        for column in self._find_code_columns(self.candidate_indices):
            if column in columns:
                raise self.reader.build_error(
                    None,
                    f"column {column + 1} holds language codes where text is expected. "
                    f"{format_column_advice(self.reader)}",
                )

    def _check_has_two_columns(self) -> None:
        rows = [row for row in self.rows if "".join(row.fields).strip()]
        if rows and all(len(row.fields) == 1 and not row.problem for row in rows):
            raise self.reader.build_error(
                rows[0].line_number,
                "only one column. Separate the sides with tabs in a .tsv file, with commas or "
                "semicolons in a .csv file, and into two columns in a workbook.",
            )

    def _check_direction(self) -> None:
        """Refuse a half-recognized header that puts a requested language on the other side."""
        requested = self.reader.settings.langs
        index = self.candidate_indices[0]
        row = self.rows[index]
        labels = parse_labels(row.fields, self.reader)
        if not requested or len(labels) != 1 or len(self.filled_columns[index]) != 2:
            return
        ((column, label),) = labels.items()
        side = self.filled_columns[index].index(column)
        if not label.language or label.is_bare_code or label.language.matches(requested[side]):
            return
        if label.language.matches(requested[1 - side]):
            raise self.reader.build_error(
                row.line_number,
                f"{row.fields[column].strip()!r} names a language, but the other cell does not. "
                "Start the table with a header of two language codes, such as en and de.",
            )
