"""What the readers of all corpus formats share."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tulkur.errors import TulkurError
from tulkur.text.languages import Language
from tulkur.text.settings import CorpusSettings
from tulkur.utils.lines import UNDECODABLE, PathLike, get_display_name, read_lines

log = logging.getLogger(__name__)

MALFORMED = f"{UNDECODABLE}\udcfe"
"""Ends the source of a pair made from an unparsable record. It contains `UNDECODABLE`, so that a
check for undecodable text rejects the pair too."""
MALFORMED_SAMPLE_LINES = 200


class Pair(NamedTuple):
    """A source sentence and its translation."""

    source: str
    target: str
    record: Any = None  # what its reader needs to write it back


@dataclass(frozen=True)
class InputRole:
    """What a file is to its command, which decides how it is read and what messages advise."""

    is_word_list: bool = False  # may have comments, notes and columns of synonyms
    is_monolingual: bool = False  # a word and its lemma
    has_layout_flags: bool = True  # --columns and --format apply to this file
    language_flags: str = "--langs"
    encoding_flag: str = "--encoding"


MAIN_CORPUS = InputRole()
SECONDARY_CORPUS = InputRole(has_layout_flags=False)


class Reader:
    """One pass over a corpus. `opening` and `closing` are known once the first pair is read."""

    opening = ""
    closing = ""
    has_one_pair_per_line = False

    def __init__(
        self,
        paths: list[PathLike],
        settings: CorpusSettings,
        keep_undecodable: bool,
        role: InputRole = MAIN_CORPUS,
    ) -> None:
        self.paths = paths
        self.path = paths[0]
        self.settings = settings
        self.keep_undecodable = keep_undecodable
        self.role = role
        self.skipped: Counter[str] = Counter()  # units that are no pairs, by reason
        self.languages: tuple[str, str] | None = settings.langs
        self.declares_languages = False  # whether the file itself names the sides' languages
        self.reported_messages: set[str] = set()  # shared by all passes over one corpus
        self.line_number: int | None = (
            None  # where the latest pair starts, in a table or JSON Lines
        )
        self._malformed_errors: list[TulkurError] = []

    def __iter__(self) -> Iterator[Pair]:
        raise NotImplementedError

    def render(self, pair: Pair) -> tuple[str, ...]:
        """Return the pair's text for each of the corpus's files."""
        return (f"{pair.record}\n",)

    def iter_lines(self, path: PathLike | None = None, *, allow_cr: bool = False) -> Iterator[str]:
        """Yield the decoded lines of `path`, by default the corpus's first file."""
        return read_lines(
            path or self.path,
            self.settings.encoding,
            encoding_flag=self.role.encoding_flag,
            keep_undecodable=self.keep_undecodable,
            allow_cr=allow_cr,
        )

    def build_error(self, line_number: int | None, message: str) -> TulkurError:
        """Build an error about this file. The flags in `message` become those of its role."""
        location = f", line {line_number}" if line_number else ""
        message = message.replace("--langs", self.role.language_flags)
        message = message.replace("--encoding", self.role.encoding_flag)
        return TulkurError(f"{get_display_name(self.path)}{location}: {message}")

    def report(self, message: str, level: int = logging.INFO) -> None:
        """Log how the file is read, once for all passes."""
        if message not in self.reported_messages:
            self.reported_messages.add(message)
            log.log(level, "%s: %s", get_display_name(self.path), message)

    def reject_record(self, line_number: int, record: Any, text: str, message: str) -> Pair:
        """Return a pair marked `MALFORMED` for a record that does not parse.

        Raises:
            TulkurError: Without `keep_undecodable`, or if so many of the first lines are malformed
                that the file must have another format.
        """
        if not self.keep_undecodable:
            raise self.build_error(line_number, message) from None
        if line_number <= MALFORMED_SAMPLE_LINES:
            self._malformed_errors.append(self.build_error(line_number, message))
            self.check_malformed_fraction(MALFORMED_SAMPLE_LINES)
        text = join_lines(text)
        return Pair(text + MALFORMED, text or MALFORMED, record)

    def check_malformed_fraction(self, record_count: int) -> None:
        """Raise the first error if over a third of `record_count` records were malformed."""
        error_count = len(self._malformed_errors)
        if error_count > max(1, record_count / 3) or error_count == record_count > 0:
            raise self._malformed_errors[0] from None

    def select_languages(self, available: Collection[str]) -> tuple[str, str] | None:
        """Return the source's and the target's code among `available`, or None if one is missing.

        In `self.languages`, an empty code stands for whichever language is not the other side's.

        Raises:
            TulkurError: If several codes fit a side.
        """
        assert self.languages
        matches = [Language(code).select_matches(available) for code in self.languages]
        for side, other_side in ((1, 0), (0, 1)):
            if len(matches[other_side]) == 1:
                candidates = matches[side] if self.languages[side] else available
                matches[side] = [code for code in candidates if code not in matches[other_side]]
        sources, targets = matches
        if not sources or not targets:
            return None
        if len(sources) > 1 or len(targets) > 1:
            raise self.build_language_error(available)
        return sources[0], targets[0]

    def build_language_error(self, available: Collection[str]) -> TulkurError:
        """Build the error that asks the user to select two of the languages `available`."""
        codes = ", ".join(sorted(available))
        return self.build_error(None, f"it holds the languages {codes}. Pick two with --langs.")


def drop_region(language: Language) -> str:
    """Return `de` for `de-AT`, but keep `zh-TW`, whose region implies another script."""
    return language.base if language.matches(language.base) else language


def join_lines(text: str) -> str:
    """Normalize a field of a structured file, whose line breaks and outer spaces are layout."""
    if "\n" not in text:
        return text.strip()
    return " ".join(filter(None, map(str.strip, text.split("\n"))))
