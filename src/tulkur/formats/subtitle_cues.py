"""Finds the cues of SubRip and WebVTT files, and the tags in their text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.formats.inline_markup import InlineCode

# A second conversion to CRLF leaves CR CR LF.
_LINE = re.compile(r"([^\r\n]*+)(?:\r{0,2}\n|\r|\Z)")
_STRICT_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")
_SIGNATURE = re.compile(r"WEBVTT(?![^ \t\r\n])")
_TIME = r"\d{1,9}(?::\d{1,9}){1,3}(?:[.,]\d{1,9})?"
# Besides the standard arrow: those that editors and typists make of it, or none at all.
_TIMING = re.compile(rf"\s*+(?P<start>{_TIME})(?P<arrow>[-\s–—=>→]{{1,40}})(?P<end>{_TIME})")
_PRECISE_TIME = re.compile(r"[.,]\d{3}$")
_DAMAGED_TIMING = re.compile(r"\s*+-?\d++:.*-->")
_METADATA_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)\b")

# In WebVTT every "<" starts a tag, which ends at ">" or at the end of the cue.
WEBVTT_TAG = r"<rt\b[^>]*+>[^<]*+(?:</rt>)?|<[^>]*+>?"
SUBRIP_TAG = r"</?[a-zA-Z][^<>\r\n]{0,200}+>|\{[\\a-zA-Z](?:(?<=\\)|:)[^{}\r\n]{0,200}+\}"


class Cue(NamedTuple):
    """The offsets of a cue's text, and its times in seconds."""

    start: int
    end: int
    start_time: float
    end_time: float


class Subtitles(NamedTuple):
    """A parsed SRT or WebVTT file."""

    is_webvtt: bool
    cues: list[Cue]
    stray_block_count: int
    """Blocks of text that belong to no cue, so that players do not show them."""


def parse_subtitles(text: str) -> Subtitles:
    """Parse WebVTT if `text` has its signature, and otherwise SubRip.

    Raises:
        TulkurError: If the signature is malformed, or a SubRip file has text but no cue.
    """
    if _SIGNATURE.match(text):
        return _parse_webvtt(text)
    if text.lstrip()[:6].upper() == "WEBVTT":
        raise TulkurError(
            "line 1: a WebVTT file must start with WEBVTT and then a space or a line end, "
            f"got {text[:12]!r}"
        )
    subtitles = _parse_subrip(text)
    if text.strip() and not subtitles.cues:
        raise TulkurError("no line has times such as 00:00:01,000 --> 00:00:04,000")
    return subtitles


def parse_tag(markup: str) -> InlineCode:
    """Return the code for a match of `WEBVTT_TAG` or `SUBRIP_TAG`."""
    match = re.match(r"<(/?)([a-zA-Z]+)", markup)
    if not match or not markup.endswith(">") or (name := match[2].lower()) in ("rt", "br"):
        return InlineCode(markup, "standalone")
    return InlineCode(markup, "close" if match[1] else "open", name)


def _parse_webvtt(text: str) -> Subtitles:
    """Collect blocks as the standard does: an empty line, or one with "-->", ends a cue."""
    cues = []
    stray_block_count = 0
    _, *blocks = _split_webvtt_blocks(text)
    for block in blocks:
        if "-->" not in block[0][1] and _METADATA_BLOCK.match(block[0][1]):
            continue
        index = next((i for i, line in enumerate(block[:2]) if _parse_timing(line[1])), None)
        if index is not None:
            cues.append(_make_cue(block[index], block[index + 1 :]))
        elif len(block) > 1 or "-->" not in block[0][1]:
            stray_block_count += 1
    return Subtitles(True, cues, stray_block_count)


def _split_webvtt_blocks(text: str) -> Iterator[list[re.Match[str]]]:
    """Yield the lines of the header and of each block, without the identifiers of cues."""
    block: list[re.Match[str]] = []
    for line in _STRICT_LINE.finditer(text):
        has_arrow = "-->" in line[1] and line.start() > 0
        if block and (has_arrow or not line[1]):
            is_identifier = has_arrow and len(block) == 1 and "-->" not in block[0][1]
            if not is_identifier or block[0].start() == 0:
                yield block
            block = []
        if line[1]:
            block.append(line)
    if block:
        yield block


def _parse_subrip(text: str) -> Subtitles:
    """Take all lines between one timing line and the next cue's number as text."""
    lines = list(_LINE.finditer(text))
    indices = [
        index
        for index, line in enumerate(lines)
        if _parse_timing(line[1]) or _DAMAGED_TIMING.match(line[1])
    ]
    cues = []
    for index, next_index in zip(indices, [*indices[1:], len(lines)], strict=False):
        text_lines = lines[index + 1 : next_index]
        last_line = text_lines[-1][1] if text_lines and next_index < len(lines) else ""
        if last_line.strip(" \t\ufeff").isdecimal():
            text_lines.pop()
        cues.append(_make_cue(lines[index], text_lines))
    preamble = text[: lines[indices[0]].start()] if indices else ""
    return Subtitles(False, cues, 1 if any(map(str.isalpha, preamble)) else 0)


def _make_cue(timing_line: re.Match[str], text_lines: list[re.Match[str]]) -> Cue:
    start_time, end_time = _parse_timing(timing_line[1]) or (0.0, 0.0)
    start = timing_line.end()
    return Cue(start, text_lines[-1].end(1) if text_lines else start, start_time, end_time)


def _parse_timing(line: str) -> tuple[float, float] | None:
    if not (match := _TIMING.match(line)):
        return None
    has_arrow = ">" in match["arrow"] or "→" in match["arrow"]
    is_precise = all(_PRECISE_TIME.search(match[name]) for name in ("start", "end"))
    if not has_arrow and not is_precise:  # text, such as "10:30 - 11:00"
        return None
    return _parse_time(match["start"]), _parse_time(match["end"])


def _parse_time(text: str) -> float:
    fields = text.replace(",", ".").split(":")[:3]
    return sum(float(value) * 60**power for power, value in enumerate(reversed(fields)))
