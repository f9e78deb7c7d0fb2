"""Gives the target of a memory entry the tags, placeholders and numbers of a new source."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tulkur.text.languages import Language
from tulkur.text.masked_spans import MaskedSpan, blank_out_spans, find_syntax_spans, match_tag_pairs
from tulkur.translation.memory.parsing import NUMBER, ParsedText, normalize_wording
from tulkur.utils.replacements import Replacement, apply_replacements

GROUP_SEPARATORS = "'’ \xa0\u2009\u202f"  # besides the full stop and the comma

_TARGET_NUMBER = re.compile(
    rf"[0-9]{{1,3}}(?:[{GROUP_SEPARATORS}][0-9]{{3}}(?![0-9])){{1,9}}(?:[.,][0-9]+)?|{NUMBER.pattern}"
)
_NON_DIGIT = re.compile("[^0-9]")
_GROUPED_INTEGER = re.compile(r"[1-9][0-9]{0,2}(?:([.,])[0-9]{3})(?:\1[0-9]{3})*")
_FOLLOWING_WORD = re.compile(r"\s[^\W\d_]")
_READER_CODE = re.compile(r"</?g[^\W_]*>|<x[^\W_]*/>")  # see `formats.xml.extract_segment_text`
_OTHER_SEPARATOR = {".": ",", ",": "."}


class Transfer(NamedTuple):
    """An entry's target, adapted to a source that has the same key."""

    text: str
    is_identical: bool  # the sources have the same numbers, and tags at the same positions
    lacks_tags: bool  # `text` has no tags, because the entry does not show where they go


def transfer_variables(
    query: ParsedText, source: ParsedText, target: str, languages: Sequence[Language | None]
) -> Transfer | None:
    """Return `target` with the variables of `query` in place of those of `source`.

    Returns None if a changed number or placeholder cannot be found in `target`.
    """
    target_spans = find_syntax_spans(target, "native")
    if query.text == source.text:
        source_texts = {span.text for span in source.spans}
        # These stand for the formatting of the entry's own file, which the new text does not have.
        codes = [span for span in target_spans if _READER_CODE.fullmatch(span.text)]
        removals = (_remove_tag(target, code) for code in codes if code.text not in source_texts)
        return Transfer(apply_replacements(target, removals).strip(), True, False)
    old_numbers, new_numbers = (
        NUMBER.findall(blank_out_spans(side.text, side.spans, " ")) for side in (source, query)
    )
    old_words, new_words = (
        [span.text for span in side.spans if span.role == "word"] for side in (source, query)
    )
    if len(old_numbers) != len(new_numbers) or len(old_words) != len(new_words):
        return None  # the text has one of the key's own symbols
    blanked_target = blank_out_spans(target, target_spans, " ")
    number_edits = _transfer_numbers(old_numbers, new_numbers, blanked_target, languages)
    word_edits = _transfer_placeholders(old_words, new_words, target_spans)
    if number_edits is None or word_edits is None:
        return None
    old_tags = _locate_tags(source)
    new_tags = _locate_tags(query)
    tag_edits = _transfer_tags(old_tags, new_tags, target, target_spans)
    lacks_tags = tag_edits is None
    if tag_edits is None:
        tag_edits = [_remove_tag(target, span) for span in target_spans if span.role != "word"]
    text = apply_replacements(target, [*number_edits, *word_edits, *tag_edits]).strip()
    is_identical = old_numbers == new_numbers and old_tags.keys() == new_tags.keys()
    return Transfer(text, is_identical and not lacks_tags, lacks_tags)


def _transfer_placeholders(
    old_texts: Sequence[str], new_texts: Sequence[str], target_spans: Sequence[MaskedSpan]
) -> list[Replacement] | None:
    """Replace the occurrences of each placeholder in order."""
    spans_by_text = defaultdict(list)
    for span in target_spans:
        spans_by_text[span.text].append(span)
    edits: list[Replacement] = []
    for old_text, replacements in _group_replacements(old_texts, new_texts).items():
        spans = spans_by_text[old_text]
        if set(replacements) == {old_text}:
            continue
        if len(spans) != len(replacements):
            return None
        edits += (
            (span.start, span.end, text) for span, text in zip(spans, replacements, strict=True)
        )
    return edits


def _group_replacements(old_texts: Sequence[str], new_texts: Sequence[str]) -> dict[str, list[str]]:
    replacements = defaultdict(list)
    for old_text, new_text in zip(old_texts, new_texts, strict=True):
        replacements[old_text].append(new_text)
    return replacements


def _transfer_numbers(
    old_numbers: Sequence[str],
    new_numbers: Sequence[str],
    target: str,
    languages: Sequence[Language | None],
) -> list[Replacement] | None:
    """Replace each changed number, which is recognized in `target` by its digits."""
    if old_numbers == new_numbers:
        return []
    matches_by_digits = defaultdict(list)
    for match in _TARGET_NUMBER.finditer(target):
        matches_by_digits[_NON_DIGIT.sub("", match[0])].append(match)
    replacements_by_digits = defaultdict(list)
    for old_number, new_number in zip(old_numbers, new_numbers, strict=True):
        replacements_by_digits[_NON_DIGIT.sub("", old_number)].append((old_number, new_number))
    edits = []
    for digits, replacements in replacements_by_digits.items():
        if all(old_number == new_number for old_number, new_number in replacements):
            continue
        matches = matches_by_digits[digits]
        if len(matches) != len(replacements) or len(set(replacements)) > 1:
            return None
        old_number, new_number = replacements[0]
        for match in matches:
            is_count = _FOLLOWING_WORD.match(target, match.end())
            if is_count and _changes_plural_form(old_number, new_number, languages):
                return None
            text = _format_number(new_number, old_number, match[0], languages)
            edits.append((match.start(), match.end(), text))
    return edits


def _changes_plural_form(
    old_number: str, new_number: str, languages: Sequence[Language | None]
) -> bool:
    """Return whether the target language inflects a counted noun where the source does not."""
    from tulkur.formats.plurals import DEFAULT_RULE, compile_plural_rule

    if not (old_number.isdigit() and new_number.isdigit()):
        return False
    # For every rule, a number from 200 on has the form of the one in 100..199 that ends alike.
    counts = [
        int(number) if len(number) < 3 else 100 + int(number[-2:])
        for number in (old_number, new_number)
    ]
    rules = ((language and compile_plural_rule(language)) or DEFAULT_RULE for language in languages)
    source_form_count, target_form_count = (
        len(set(map(rule.select_form, counts))) for rule in rules
    )
    return target_form_count > source_form_count


def _format_number(
    number: str, old_source: str, old_target: str, languages: Sequence[Language | None]
) -> str:
    """Convert the separators of `number` as the entry converted those of its own number."""
    source_separators = _NON_DIGIT.findall(old_source)
    target_separators = _NON_DIGIT.findall(old_target)
    separators = dict(zip(source_separators, target_separators, strict=False))
    if not source_separators and (grouped := _GROUPED_INTEGER.fullmatch(number)):
        source_symbol, target_symbol = map(_get_group_symbol, languages)
        if grouped[1] == source_symbol and target_symbol:
            separators[source_symbol] = target_symbol
    for old, new in list(separators.items()):
        if new == _OTHER_SEPARATOR[old]:
            separators.setdefault(new, old)
    return number.translate(str.maketrans(separators))


def _get_group_symbol(language: Language | None) -> str | None:
    """Return CLDR's thousands separator, or None if it lacks the language."""
    from babel import localedata, numbers

    identifiers = (language.replace("-", "_"), language.base) if language else ()
    identifier = next(filter(localedata.exists, identifiers), None)
    return identifier and numbers.get_group_symbol(identifier)


type TagSlot = tuple[str, int, int, int]
"""A tag's role, its position in the key, its partner's or -1, and its rank among equals."""


def _locate_tags(parsed: ParsedText) -> dict[TagSlot, MaskedSpan]:
    """Return the tags by slot. Positions count the characters of the key, without spaces."""
    positions = []
    position = 0
    offset = 0
    for span in parsed.spans:
        position += len("".join(normalize_wording(parsed.text[offset : span.start]).split()))
        positions.append(position)
        if span.role == "word":
            position += 1
        offset = span.end
    partners = match_tag_pairs(parsed.spans)
    ranks: dict[int, int] = {}
    counts: defaultdict[tuple[str, int, int], int] = defaultdict(int)
    tags: dict[TagSlot, MaskedSpan] = {}
    for index, span in enumerate(parsed.spans):
        if span.role == "word":
            continue
        partner = partners.get(index, index)
        role = span.role if index in partners else "standalone"
        location = (role, positions[index], positions[partner] if index in partners else -1)
        ranks[index] = ranks[partner] if partner < index else counts[location]
        counts[location] += 1
        tags[*location, ranks[index]] = span
    return tags


def _transfer_tags(
    old_tags: dict[TagSlot, MaskedSpan],
    new_tags: dict[TagSlot, MaskedSpan],
    target: str,
    target_spans: Sequence[MaskedSpan],
) -> list[Replacement] | None:
    """Replace each tag of `target` with the new one in its slot, or remove it.

    Returns None unless every new tag has a counterpart.
    """
    edits = []
    used_slots = set()
    for span, slot in _assign_slots(old_tags, target_spans):
        if slot in new_tags:
            used_slots.add(slot)
            edits.append((span.start, span.end, new_tags[slot].text))
        elif slot or span.text.startswith("<"):  # an emoji that the translator added is kept
            edits.append(_remove_tag(target, span))
    return edits if len(used_slots) == len(new_tags) else None


def _assign_slots(
    source_tags: dict[TagSlot, MaskedSpan], target_spans: Sequence[MaskedSpan]
) -> Iterator[tuple[MaskedSpan, TagSlot | None]]:
    """Yield each target tag with the slot of the source's tag. Equal tags correspond in order."""
    pending_slots = defaultdict(list)
    for slot, span in reversed(source_tags.items()):
        role, *_ = slot
        pending_slots[role, span.text].append(slot)
    partners = match_tag_pairs(target_spans)
    slots: dict[int, TagSlot] = {}
    for index, span in enumerate(target_spans):
        if span.role == "word":
            continue
        partner = partners.get(index, index)
        if partner in slots:
            _, start, end, rank = slots[partner]
            slots[index] = ("close", end, start, rank)
        elif partner >= index:
            role = "open" if index in partners else "standalone"
            if candidates := pending_slots[role, span.text]:
                slots[index] = candidates.pop()
        yield span, slots.get(index)


def _remove_tag(text: str, span: MaskedSpan) -> Replacement:
    """Return the edit that removes a tag, and leaves one space between its neighbors' words."""
    before = text[span.start - 1 : span.start]
    after = text[span.end : span.end + 1]
    if before == after == " ":
        return span.start, span.end + 1, ""
    separates_words = span.role in ("standalone", "block") and before and after.isalnum()
    return span.start, span.end, " " if separates_words and before != " " else ""
