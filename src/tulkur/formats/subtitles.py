"""SubRip and WebVTT subtitles. Numbers and times stay, and a sentence may run over several cues."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part, join_parts
from tulkur.formats.subtitle_cues import (
    SUBRIP_TAG,
    WEBVTT_TAG,
    Cue,
    Subtitles,
    parse_subtitles,
    parse_tag,
)
from tulkur.text.sentences import find_sentence_ranges
from tulkur.utils.replacements import Replacement, apply_replacements

MAX_SENTENCE_CUES = 8
MAX_UNPUNCTUATED_CUES = 4
MAX_PAUSE_SECONDS = 10.0
MAX_PAUSE_BEFORE_CAPITAL_SECONDS = 2.0
_MIN_PHRASE_WORDS = 3
_MAX_EDGE_TOKENS = 40  # tags and signs at either end of a text that are examined
_NOTES = "♪♫♬♩"
_TURN_SIGN = rf"[-‐–—]++(?!\d)|(?:>|&gt;){{2,3}}|[{_NOTES}]++"
_LABEL = r"[^\W\d_][\w.'’-]{0,30}+(?: [\w.'’#()-]{1,30}+){0,2}:(?=\s|<|$)"
_SOUND_DESCRIPTION = re.compile(r"\[[^\[\]]*+\]|\([^()]*+\)")
_SENTENCE_END = re.compile(r"[.!?…。！？؟।॥۔።։][\"'”“’»«」』)\] ]{0,5}\Z")
_ELLIPSES = ("...", "…")
_CHARACTER_REFERENCE = re.compile(r"&#?\w{1,32};?")
_LANGUAGE_HEADER = re.compile(r"WEBVTT.*+\n(?:(?!Language:)[^\r\n]++\r?\n)*+Language: *+([\w-]+)")
_FRAGMENT_BREAK = "fragment"


@dataclass
class Fragment:
    """Consecutive lines of one speaker in one cue, without the tags and signs around them."""

    cue: Cue
    start: int
    end: int
    parts: list[Part]
    starts_turn: bool
    """It follows a dash, a speaker's name or a musical note."""
    ends_turn: bool

    @property
    def plain_text(self) -> str:
        return _get_plain_text(self.parts)


@dataclass
class _Token:
    start: int
    end: int
    code: InlineCode | None = None


def rewrite(text: str, context: DocumentContext) -> str:
    """Return the subtitles with the text of their cues translated."""
    subtitles = parse_subtitles(text)
    context.statistics.skipped += subtitles.stray_block_count
    language = context.source_language.base if context.source_language else None
    fragments = list(_FragmentFinder(text, subtitles, language).find_fragments())
    escape = _escape_webvtt if subtitles.is_webvtt else _remove_line_ends
    replacements: list[Replacement] = []
    for sentence in _group_sentences(fragments, language):
        for previous, fragment in pairwise(sentence):
            _exclude_ellipses(text, previous, fragment)
        if pieces := _translate_sentence(sentence, context):
            replacements += [
                (fragment.start, fragment.end, join_parts(piece, escape))
                for fragment, piece in zip(sentence, pieces, strict=True)
            ]
    header = _LANGUAGE_HEADER.match(text, 0, subtitles.cues[0].start if subtitles.cues else 0)
    if header and context.target_language:
        replacements.append((*header.span(1), context.target_language))
    return apply_replacements(text, replacements)


class _FragmentFinder:
    def __init__(self, text: str, subtitles: Subtitles, language: str | None) -> None:
        self.text = text
        self.subtitles = subtitles
        self.language = language
        tag = WEBVTT_TAG if subtitles.is_webvtt else SUBRIP_TAG
        self.line_pattern = re.compile(rf"(?:{tag}|[^\r\n])++")
        self.token_pattern = re.compile(rf"(?P<tag>{tag})|(?<![ \t])[ \t]*+[\r\n]++[ \t]*+")
        edge = rf"(?:{tag}|[ \t]){{0,{_MAX_EDGE_TOKENS}}}+"
        self.turn_pattern = re.compile(
            rf"(?:{edge}(?P<sign>{_TURN_SIGN}))?(?:{edge}(?P<label>{_LABEL}))?"
        )
        self.lines = {cue: self._find_lines(cue) for cue in subtitles.cues}
        self.label_counts = Counter(
            self._match_turn(*line)["label"] for lines in self.lines.values() for line in lines
        )

    def find_fragments(self) -> Iterator[Fragment]:
        for cue, lines in self.lines.items():
            label_count = sum(1 for line in lines if self._match_turn(*line)["label"])
            fragments = [self._make_fragment(cue, *line, label_count) for line in lines]
            starts = [0]
            for index, (previous, fragment) in enumerate(pairwise(fragments), 1):
                if self._is_boundary(previous, fragment):
                    starts.append(index)
            for first, stop in pairwise([*starts, len(lines)]) if lines else ():
                start, _ = lines[first]
                _, end = lines[stop - 1]
                yield self._make_fragment(cue, start, end, label_count)

    def _find_lines(self, cue: Cue) -> list[tuple[int, int]]:
        lines = self.line_pattern.finditer(self.text, cue.start, cue.end)
        return [line.span() for line in lines]

    def _match_turn(self, start: int, end: int) -> re.Match[str]:
        match = self.turn_pattern.match(self.text, start, end)
        assert match
        return match

    def _is_boundary(self, previous: Fragment, fragment: Fragment) -> bool:
        """Return whether two lines of a cue must each keep their own text."""
        gap = self.text[previous.end : fragment.start]
        before_line_end, after_line_end = re.split(r"[\r\n]+", gap, maxsplit=1)
        return (
            not previous.plain_text
            or not fragment.plain_text
            or fragment.starts_turn
            or previous.ends_turn
            or len(re.findall(r"\r{0,2}\n|\r", gap)) > 1
            or bool(before_line_end.strip() and after_line_end.strip())  # each line is styled
            or _is_sentence_boundary(previous, fragment, self.language)
        )

    def _make_fragment(self, cue: Cue, start: int, end: int, label_count: int) -> Fragment:
        turn = self._match_turn(start, end)
        label = turn["label"] or ""
        is_speaker = label.isupper() and not self.text[turn.end() : end].isupper()
        if label.isupper() or label.istitle():
            is_speaker = is_speaker or label_count > 1 or self.label_counts[label] > 1
        text_start = turn.end() if is_speaker else max(turn.end("sign"), start)
        tokens = self._tokenize(text_start, end)
        first, stop = self._trim_tokens(tokens)
        if first == stop:
            return Fragment(cue, start, start, [], starts_turn=True, ends_turn=True)
        parts = [token.code or self._decode(token) for token in tokens[first:stop]]
        prefix = self.text[start : tokens[first].start]
        suffix = self.text[tokens[stop - 1].end : end]
        is_sound = bool(_SOUND_DESCRIPTION.fullmatch(_get_plain_text(parts)))
        has_voice = bool(re.search(r"<v[ \t.]", prefix))
        starts_turn = text_start > start or has_voice or is_sound
        ends_turn = is_sound or any(note in suffix for note in _NOTES)
        return Fragment(
            cue, tokens[first].start, tokens[stop - 1].end, parts, starts_turn, ends_turn
        )

    def _tokenize(self, start: int, end: int) -> list[_Token]:
        tokens = []
        for match in self.token_pattern.finditer(self.text, start, end):
            code = parse_tag(match[0]) if match["tag"] else InlineCode(match[0], "line_break")
            tokens += [_Token(start, match.start()), _Token(*match.span(), code)]
            start = match.end()
        return [token for token in (*tokens, _Token(start, end)) if token.start < token.end]

    def _trim_tokens(self, tokens: list[_Token]) -> tuple[int, int]:
        """Return the range of `tokens` without the tags, spaces and notes that enclose the text.

        A tag at the edge stays if its partner is inside the text. Modifies the outer tokens.
        """
        padding = f" \t{_NOTES}"
        indices = [
            index
            for index, token in enumerate(tokens)
            if not token.code and self.text[token.start : token.end].strip(padding)
        ]
        if not indices:
            return 0, 0
        first = indices[0]
        last = indices[-1]
        pairs, _ = _pair_codes([token.code or "" for token in tokens])
        for opening_index, closing_index in pairs:
            if opening_index < indices[0] < closing_index < indices[-1]:
                first = min(first, opening_index)
            if indices[0] < opening_index < indices[-1] < closing_index:
                last = max(last, closing_index)
        if not (token := tokens[first]).code:
            token.start = token.end - len(self.text[token.start : token.end].lstrip(padding))
        if not (token := tokens[last]).code:
            token.end = token.start + len(self.text[token.start : token.end].rstrip(padding))
        return first, last + 1

    def _decode(self, token: _Token) -> str:
        text = self.text[token.start : token.end]
        if self.subtitles.is_webvtt:
            text = _CHARACTER_REFERENCE.sub(lambda match: html.unescape(match[0]), text)
        return _remove_line_ends(text)


def _remove_line_ends(text: str) -> str:
    return re.sub(r"[\r\n]", " ", text)


def _escape_webvtt(text: str) -> str:
    return html.escape(_remove_line_ends(text), quote=False)


def _get_plain_text(parts: Sequence[Part]) -> str:
    texts = (p if isinstance(p, str) else " " if p.role == "line_break" else "" for p in parts)
    return "".join(texts).strip()


def _is_tag(part: Part) -> bool:
    return isinstance(part, InlineCode) and part.role != "line_break"


def _pair_codes(parts: Sequence[Part]) -> tuple[list[tuple[int, int]], list[int]]:
    """Return the indices of each well-nested pair of tags, and those of all other tags."""
    pairs = []
    unpaired_indices = []
    stack: list[tuple[int, str]] = []
    for index, part in enumerate(parts):
        if isinstance(part, str) or part.role == "line_break":
            continue
        if part.role == "open":
            stack.append((index, part.name))
        elif part.role == "close" and stack and stack[-1][1] == part.name:
            opening_index, _ = stack.pop()
            pairs.append((opening_index, index))
        else:
            unpaired_indices.append(index)
    return pairs, [*unpaired_indices, *(index for index, _ in stack)]


def _has_ordered_tags(fragment: Fragment) -> bool:
    """Return whether the order of the tags matters: timestamps, ruby text or unclosed tags."""
    _, unpaired_indices = _pair_codes(fragment.parts)
    return bool(unpaired_indices)


def _is_sentence_boundary(previous: Fragment, fragment: Fragment, language: str | None) -> bool:
    left = previous.plain_text
    right = fragment.plain_text
    if not _SENTENCE_END.search(left[-10:]):
        return False
    if left.endswith(_ELLIPSES):
        return not right.lstrip(".… ")[:1].islower()
    if not left.endswith("."):
        return True
    # Ask the sentence splitter, since the period may end an abbreviation or ordinal.
    last_words = left[-40:]
    ranges = find_sentence_ranges(f"{last_words} {right[:40].capitalize()}", language)
    return any(end == len(last_words) for _, end in ranges)


def _can_continue(previous: Fragment, fragment: Fragment, language: str | None) -> bool:
    """Return whether `fragment` may belong to the same sentence as `previous`."""
    if previous.ends_turn or fragment.starts_turn:
        return False
    if not all(any(map(str.isalnum, item.plain_text)) for item in (previous, fragment)):
        return False
    if _has_ordered_tags(previous) or _has_ordered_tags(fragment):
        return False
    if fragment.cue != previous.cue:
        pause = fragment.cue.start_time - previous.cue.end_time
        if fragment.cue.start_time < previous.cue.start_time or pause > MAX_PAUSE_SECONDS:
            return False
        if not _is_evident_continuation(previous, fragment):
            is_title = previous.plain_text.isupper() and not fragment.plain_text.isupper()
            if is_title or pause > MAX_PAUSE_BEFORE_CAPITAL_SECONDS:
                return False
    return not _is_sentence_boundary(previous, fragment, language)


def _is_evident_continuation(previous: Fragment, fragment: Fragment) -> bool:
    starts_in_lower_case = fragment.plain_text.lstrip(".… ")[:1].islower()
    return starts_in_lower_case or previous.plain_text.endswith((",", "，", "、"))


def _group_sentences(
    fragments: Sequence[Fragment], language: str | None
) -> Iterator[list[Fragment]]:
    """Yield the fragments that are translated together."""
    groups: list[list[Fragment]] = []
    for fragment in fragments:
        if groups and _can_continue(groups[-1][-1], fragment, language):
            groups[-1].append(fragment)
        else:
            groups.append([fragment])
    for group in groups:
        # Where no sentence ends, as in lyrics, a capital letter is the only sign of a new one.
        is_punctuated = bool(_SENTENCE_END.search(group[-1].plain_text[-10:]))
        is_sentence = is_punctuated and len({item.cue for item in group}) <= MAX_SENTENCE_CUES
        max_cue_count = MAX_SENTENCE_CUES if is_punctuated else MAX_UNPUNCTUATED_CUES
        sentence = group[:1]
        cue_count = 1
        for previous, fragment in pairwise(group):
            if fragment.cue != previous.cue:
                is_phrase = len(previous.plain_text.split()) >= _MIN_PHRASE_WORDS
                continues = is_sentence or (
                    is_phrase and _is_evident_continuation(previous, fragment)
                )
                if not continues or cue_count == max_cue_count:
                    yield sentence
                    sentence = []
                    cue_count = 0
                cue_count += 1
            sentence.append(fragment)
        yield sentence


def _exclude_ellipses(text: str, previous: Fragment, fragment: Fragment) -> None:
    """Shrink two fragments of one sentence by the ellipses that mark its continuation."""
    for ellipsis in _ELLIPSES:
        last_part = previous.parts[-1]
        if isinstance(last_part, str) and text.endswith(ellipsis, previous.start, previous.end):
            previous.parts[-1] = last_part.removesuffix(ellipsis)
            previous.end -= len(ellipsis)
        first_part = fragment.parts[0]
        if isinstance(first_part, str) and text.startswith(ellipsis, fragment.start, fragment.end):
            fragment.parts[0] = first_part.removeprefix(ellipsis)
            fragment.start += len(ellipsis)


def _translate_sentence(
    sentence: Sequence[Fragment], context: DocumentContext
) -> list[list[Part]] | None:
    """Return the translation as one piece for each fragment, or None if it is unchanged."""
    parts = list(sentence[0].parts)
    for fragment in sentence[1:]:
        parts += [InlineCode("", "line_break", _FRAGMENT_BREAK), *fragment.parts]
    translation = context.translate_parts(parts)
    if translation is None or not _get_plain_text(translation):
        return None
    if _has_ordered_tags(sentence[0]):
        tags = filter(_is_tag, parts)
        return [_strip_piece([next(tags) if _is_tag(part) else part for part in translation])]

    pieces = _split_pieces(translation)
    # A translation with too few words stays on screen during the cues that get none.
    shown_piece = next(filter(_get_plain_text, pieces))
    for index, piece in enumerate(pieces):
        if _get_plain_text(piece):
            shown_piece = piece
        elif index == 0 or sentence[index].cue != sentence[index - 1].cue:
            pieces[index] = shown_piece
    return pieces


def _split_pieces(translation: Sequence[Part]) -> list[list[Part]]:
    """Split at the fragment breaks, closing the open tags before each and reopening them after."""
    pairs, _ = _pair_codes(translation)
    closing_indices = dict(pairs)
    open_indices: list[int] = []
    pieces: list[list[Part]] = [[]]
    for index, part in enumerate(translation):
        if isinstance(part, InlineCode) and part.role == "line_break" and part.name:
            pieces[-1] += [translation[closing_indices[i]] for i in reversed(open_indices)]
            pieces.append([translation[i] for i in open_indices])
            continue
        if index in closing_indices:
            open_indices.append(index)
        elif open_indices and closing_indices[open_indices[-1]] == index:
            open_indices.pop()
        pieces[-1].append(part)
    return [_strip_piece(piece) for piece in pieces]


def _strip_piece(piece: Sequence[Part]) -> list[Part]:
    """Remove the line breaks that would leave an empty line, which ends a cue."""
    result: list[Part] = []
    pending_break = None
    for part in piece:
        if isinstance(part, InlineCode) and part.role == "line_break":
            pending_break = part
        elif not isinstance(part, str) or part.strip() or (result and not pending_break):
            result += [pending_break, part] if pending_break and result else [part]
            pending_break = None
    return result
