"""M2, the format of annotated errors: tokenised sentences, each with its annotators' edits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.formats.reader import Pair, Reader
from tulkur.utils.lines import get_display_name

_SPAN = re.compile(r"A (-?\d{1,9}) (-?\d{1,9})")
# These mark an error without correcting it: Um is NUCLE's "unclear meaning".
DETECTION_ONLY_TYPES = {"UNK", "Um"}


class GoldEdit(NamedTuple):
    """An annotator's replacement of the tokens in `range(start, end)`."""

    start: int  # in tokens
    end: int
    error_type: str
    corrections: tuple[str, ...]  # any of which is right; an empty one deletes


class AnnotatedSentence(NamedTuple):
    """A tokenized sentence, with its gold edits by annotator id."""

    tokens: list[str]
    annotators: dict[str, list[GoldEdit]]
    text: str  # its lines in the file

    def apply_gold_edits(self) -> list[str]:
        """Return the tokens with the first annotator's edits applied."""
        result: list[str] = []
        offset = 0
        edits = next(iter(self.annotators.values()))
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            if edit.start >= offset and edit.error_type not in DETECTION_ONLY_TYPES:
                result += self.tokens[offset : edit.start] + edit.corrections[0].split()
                offset = edit.end
        return result + self.tokens[offset:]


def parse_m2(lines: Iterable[str], name: str) -> Iterator[AnnotatedSentence]:
    """Yield the sentences in the lines of an M2 file. `name` identifies the file in errors."""
    block: list[tuple[int, str]] = []
    for line_number, line in enumerate(chain(lines, ["S"]), 1):
        if line.partition(" ")[0] == "S":
            if block:
                yield _parse_sentence(block, name)
            block = [(line_number, line)]
        elif line.startswith("A ") and block:
            block.append((line_number, line))
        elif line.strip():
            raise TulkurError(
                f"{name}, line {line_number}: expected an M2 sentence ('S ') or its edits ('A ')"
            )


def _parse_sentence(block: list[tuple[int, str]], name: str) -> AnnotatedSentence:
    (_, sentence_line), *edit_lines = block
    tokens = sentence_line.split()[1:]
    annotators: dict[str, list[GoldEdit]] = {}
    for line_number, line in edit_lines:
        span, *fields = line.split("|||")
        match = _SPAN.fullmatch(span)
        if not match or len(fields) < 4 or not int(match[1]) <= int(match[2]) <= len(tokens):
            raise TulkurError(f"{name}, line {line_number}: not an M2 edit that fits its sentence")
        error_type, correction, *_, annotator = fields
        edits = annotators.setdefault(annotator.strip(), [])
        if error_type != "noop" and int(match[1]) >= 0:
            corrections = (text.replace("-NONE-", "").strip() for text in correction.split("||"))
            edits.append(GoldEdit(int(match[1]), int(match[2]), error_type, tuple(corrections)))
    return AnnotatedSentence(
        tokens, annotators or {"0": []}, "".join(f"{line}\n" for _, line in block)
    )


def format_m2(tokens: Sequence[str], edits: Iterable[tuple[int, int, str, str]]) -> str:
    """Return one sentence's block. An edit is its start, end, error type and correction.

    A deletion has an empty correction: ERRANT compares the field literally.
    """
    rows = [f"{start} {end}|||{error_type}|||{text}" for start, end, error_type, text in edits]
    lines = (f"A {row}|||REQUIRED|||-NONE-|||0\n" for row in rows or ["-1 -1|||noop|||-NONE-"])
    return f"S {' '.join(tokens)}\n{''.join(lines)}"


class M2(Reader):
    """Pairs each sentence with its first annotator's correction."""

    def __iter__(self) -> Iterator[Pair]:
        for sentence in parse_m2(self.iter_lines(), get_display_name(self.path)):
            yield Pair(
                " ".join(sentence.tokens), " ".join(sentence.apply_gold_edits()), sentence.text
            )
