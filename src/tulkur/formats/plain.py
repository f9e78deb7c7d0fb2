"""Corpora of plain lines: one text, two aligned files, and `source ||| target`."""

import re
from collections.abc import Iterator

from tulkur.errors import TulkurError
from tulkur.formats.reader import Pair, Reader
from tulkur.utils.lines import get_display_name

SEPARATOR = re.compile(r"(?:^|\s)\|\|\|(?:\s|$)")


class PlainText(Reader):
    """Reads monolingual text, with each line as both sides of a pair."""

    has_one_pair_per_line = True

    def __iter__(self) -> Iterator[Pair]:
        return (Pair(line, line, line) for line in self.iter_lines())


class TwoFiles(Reader):
    """Reads a source file and a target file with equal line counts."""

    has_one_pair_per_line = True

    def __iter__(self) -> Iterator[Pair]:
        # Count the lines first, so that no output is produced from misaligned files.
        source_count, target_count = (sum(1 for _ in self.iter_lines(path)) for path in self.paths)
        if source_count != target_count:
            source_name, target_name = map(get_display_name, self.paths)
            raise TulkurError(
                f"{source_name} has {source_count} lines, but {target_name} has {target_count}. "
                "The two sides of a corpus need one line for each pair."
            )
        return map(Pair, *(self.iter_lines(path) for path in self.paths), strict=True)

    def render(self, pair: Pair) -> tuple[str, ...]:
        """Return the source line and the target line."""
        return f"{pair.source}\n", f"{pair.target}\n"


class FastAlign(Reader):
    """Reads `source ||| target` lines. A blank line is an empty pair."""

    has_one_pair_per_line = True

    def __iter__(self) -> Iterator[Pair]:
        line_number = 0
        for line_number, line in enumerate(self.iter_lines(), 1):
            sides = SEPARATOR.split(line) if line.strip() else ["", ""]
            if len(sides) == 2:
                source, target = sides
                yield Pair(source.strip(), target.strip(), line)
            else:
                message = "expected one ' ||| ' between the source and the target"
                yield self.reject_record(line_number, line, line, message)
        self.check_malformed_fraction(line_number)
