"""Extracts the translation from a language model's answer."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from tulkur.text.languages import Language
from tulkur.text.masked_text import WORD_BOUNDARY, normalize_boundaries
from tulkur.text.placeholders import find_spans
from tulkur.translation.checks import measure_length
from tulkur.translation.remote.prompts import WORD_JOINER
from tulkur.utils.replacements import apply_replacements

# After its reasoning, an answer is read up to a length that `is_reply` is sure to reject.
MAX_READ_FACTOR = 10  # times the source's length
MAX_READ_ALLOWANCE = 1000  # characters
MAX_LENGTH_RATIO = 2.5  # of a translation to its source
LENGTH_ALLOWANCE = 30  # characters, since the ratio of a short source varies much
LANGUAGES_WITHOUT_QUESTION_MARK = {"bo", "dz", "ja", "km", "lo", "my", "th"}  # or an optional one

_REASONING_START = regex.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|<\|channel\|?>")
_REASONING_END = regex.compile(
    r"(?r)</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>"
)
# Code fences, horizontal rules, and control tokens that the server failed to remove.
_MARKUP = regex.compile(
    r"(?m)^[ \t]*+(?:```\w*+|---++)[ \t]*+$|<\|\w{1,30}\|>|<end_of_turn>|</?(?:answer|translation)>"
)
_INTRODUCTION = regex.compile(
    r"(?i)(?:sure|certainly|of course|okay)[!.]?|(?:\w++[!,.] )?here(?:['’]s| is) .*translat.*"
)
_NOTE = regex.compile(
    r"(?i)[(*_\[]*+(?:notes?\b|explanation\b|translator|alternativ|let me know|i hope|hope this)"
    r"|\(.*\)$"
)
_LABEL = regex.compile(r"([^:：]{1,400}+)[:：]\**+\s*+(?=\S)")
_COLON = regex.compile(r"[:：]")
_QUOTATION_MARK = regex.compile(r"[\p{Quotation_Mark}--['’]]", regex.VERSION1)
_QUESTION_MARK = regex.compile(r"[?？؟;\u037e՞፧]")
_QUOTED = regex.compile(r"\p{Quotation_Mark}(.+)\p{Quotation_Mark}")
_EMPHASIZED = regex.compile(r"(\*{1,3}+|`{1,3}+)([^*`]+)\1")
_REFUSAL = regex.compile(
    r"(?i)\bas an ai\b"
    r"|\bI(?: can(?:not|['’]t)| won['’]t| will not|(?: am|['’]m) (?:unable|not able) to)"
    r" (?:translate|comply|fulfill?|provide (?:a|the|that) translation"
    r"|(?:help|assist)(?: you)? with (?:that|this|translating))"
)


class ExtractedAnswer(NamedTuple):
    text: str
    """One line, which is empty if the answer has no translation."""
    has_commentary: bool
    """Whether further text was dropped that may belong to the translation."""
    reaches_end: bool
    """Whether `text` extends to the end of the answer, so that a cut-off affects it."""


def has_reasoning(answer: str) -> bool:
    """Return whether `answer` has the start or the end of a reasoning block."""
    return bool(_REASONING_START.search(answer) or _REASONING_END.search(answer))


def is_refusal(text: str, source: str) -> bool:
    """Return whether `text` has an English phrase of refusal that `source` lacks."""
    return bool(_REFUSAL.search(text)) and not _REFUSAL.search(source)


def is_reply(text: str, source: str, target_language: Language) -> bool:
    """Return whether `text` is too long for a translation, or answers a question in `source`."""
    if measure_length(text) > MAX_LENGTH_RATIO * measure_length(source) + LENGTH_ALLOWANCE:
        return True
    return (
        source.endswith(("?", "？", "؟"))
        and not _QUESTION_MARK.search(text)
        and target_language.base not in LANGUAGES_WITHOUT_QUESTION_MARK
    )


def remove_invented_markup(text: str, prompt: str) -> tuple[str, bool]:
    """Remove the tags and emoji of `text` that `prompt` lacks, since the source's are masked.

    Returns:
        The text, and whether it has a URL or a variable that `prompt` lacks.
    """
    spans = [span for span in find_spans(text) if text[span.start : span.end] not in prompt]
    removals = [(span.start, span.end, WORD_BOUNDARY) for span in spans if not span.is_word]
    return normalize_boundaries(apply_replacements(text, removals)), len(removals) < len(spans)


def extract_translation(answer: str, source: str, language_names: Sequence[str]) -> ExtractedAnswer:
    """Remove reasoning, introductions, labels, notes, line breaks and added quotation marks.

    Args:
        source: The text in the prompt. Punctuation that it has too is not removed.
        language_names: The English names of both languages, which models use as labels.
    """
    if reasoning_end := _REASONING_END.search(answer):
        answer = answer[reasoning_end.end() :]
    if reasoning_start := _REASONING_START.search(answer):
        answer = answer[: reasoning_start.start()]
    max_length = MAX_READ_FACTOR * len(source) + MAX_READ_ALLOWANCE
    answer = _MARKUP.sub("", answer.strip()[:max_length]).replace(WORD_JOINER, "")
    lines = [
        " ".join(filter(None, regex.split(r"[ \p{Cc}]", line))) for line in answer.splitlines()
    ]
    indices = [index for index, line in enumerate(lines) if line.strip()]
    if not indices:
        return ExtractedAnswer("", has_commentary=False, reaches_end=True)
    start = indices[0]
    for index in indices[1:]:
        if not _is_preamble(lines[start], source, language_names) or _NOTE.match(lines[index]):
            break
        start = index
    end = start + 1
    while end < len(lines) and _is_continuation(lines[end - 1], lines[end]):
        end += 1
    next_line = next((lines[index] for index in indices if index >= end), "")
    text = _remove_label(" ".join(lines[start:end]).strip(), source, language_names)
    return ExtractedAnswer(
        _remove_wrappers(text, source),
        has_commentary=bool(next_line) and not _NOTE.match(next_line),
        reaches_end=not next_line,
    )


def _is_preamble(line: str, source: str, language_names: Sequence[str]) -> bool:
    """Return whether `line` announces the translation, or repeats the source after a label."""
    unlabeled = _remove_label(line, source, language_names)
    if unlabeled != line and _remove_wrappers(unlabeled, source) == source:
        return True
    if line.rstrip("* ").endswith((":", "：")):
        return not source.endswith((":", "：")) or _is_label(line, language_names)
    return bool(_INTRODUCTION.fullmatch(line))


def _is_continuation(previous_line: str, line: str) -> bool:
    """Return whether `line` continues a sentence that was wrapped after `previous_line`."""
    has_ended = regex.search(r"(?r)[\p{Sentence_Terminal}\p{Quotation_Mark}]$", previous_line)
    is_new_block = _NOTE.match(line) or regex.match(r"[-*•#]|\d+\.|\w+:", line)
    return bool(line.strip()) and not has_ended and not is_new_block


def _is_label(text: str, language_names: Sequence[str]) -> bool:
    return any(word in text.lower() for word in ("translat", *map(str.lower, language_names)))


def _remove_label(text: str, source: str, language_names: Sequence[str]) -> str:
    """Remove a label such as `German:`, if its colon is one more than `source` has."""
    label = _LABEL.match(text)
    has_extra_colon = len(_COLON.findall(text)) > len(_COLON.findall(source))
    if label and has_extra_colon and _is_label(label[1], language_names):
        return text[label.end() :]
    return text


def _remove_wrappers(text: str, source: str) -> str:
    """Remove emphasis and quotation marks around all of `text` that `source` does not have."""
    if (emphasized := _EMPHASIZED.fullmatch(text)) and emphasized[1][0] not in source:
        text = emphasized[2]
    is_source_quoted = regex.search(r"^\p{Quotation_Mark}|\p{Quotation_Mark}\W*$", source)
    if (quoted := _QUOTED.fullmatch(text)) and not is_source_quoted:
        inner_count = len(_QUOTATION_MARK.findall(quoted[1]))
        if inner_count == len(_QUOTATION_MARK.findall(source)):
            text = quoted[1]
    return text.strip()
