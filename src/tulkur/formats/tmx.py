"""Translation memories in TMX, and term bases in TBX."""

from collections.abc import Iterator
from itertools import product
from xml.etree.ElementTree import Element, SubElement, tostring

from tulkur.formats.reader import Pair, Reader, drop_region, join_lines
from tulkur.formats.xml import (
    DECLARATION,
    INVALID_CHARACTER,
    XML_LANG,
    extract_segment_text,
    stream_elements,
)
from tulkur.text.languages import Language

MAX_CONCEPT_PAIRS = 10_000
_TERM_GROUP_TAGS = {"tig", "ntig", "termSec"}
_STATUS_NAMES = {"administrativeStatus", "normativeAuthorization", "termStatus", "status"}
_DEPRECATED_STATUSES = ("deprecated", "superseded", "notrecommended", "obsolete", "forbidden")


class MultilingualReader(Reader):
    """A file in which each unit holds any number of languages."""

    def select_unit_languages(self, codes: list[str], source_hint: str) -> tuple[str, str] | None:
        """Return the source and target language among a unit's `codes`, or None if one is missing.

        `source_hint` is the source language that the file declares, if any.
        """
        if len(codes) < 2:
            return None
        self.declares_languages = True
        if self.languages is None:
            source = Language((Language(source_hint).select_matches(codes) or codes)[0])
            target = Language(next(code for code in codes if code != source))
            self.languages = (source, target)
            if source.base != target.base:  # later units may have other regions
                self.languages = (drop_region(source), drop_region(target))
        selected = self.select_languages(codes)
        if not self.settings.langs and (not selected or len(codes) > 2):
            known_bases = {Language(code).base for code in self.languages}
            if len(codes) > 2 or not known_bases >= {Language(code).base for code in codes}:
                raise self.build_language_error({*codes, *self.languages})
        return selected

    def check_has_pairs(self, pair_count: int, available_codes: set[str]) -> None:
        """Raise `TulkurError` if the file has `available_codes`, but yielded no pair."""
        if available_codes and not pair_count:
            codes = ", ".join(sorted(available_codes))
            raise self.build_error(
                None, f"no unit has both sides. Pick two of {codes} with --langs."
            )

    def render(self, pair: Pair) -> tuple[str, ...]:
        """Return the XML of the pair's unit."""
        pair.record.tail = "\n"
        return (tostring(pair.record, "unicode").replace(INVALID_CHARACTER, "\ufffd"),)


class Tmx(MultilingualReader):
    """Reads TMX 1.1 to 1.4, and skips the units that lack a side."""

    closing = "</body>\n</tmx>\n"

    def __iter__(self) -> Iterator[Pair]:
        declared_source = ""
        pair_count = 0
        # Most units have the same codes, and matching them is slow.
        selections: dict[tuple[str, ...], tuple[str, str] | None] = {}
        available_codes: set[str] = set()
        for element, ancestors in stream_elements(self.path, {"header", "tu"}):
            if not self.opening:
                header = tostring(element, "unicode") if element.tag == "header" else ""
                version = "1.1" if ancestors[0].get("version") == "1.1" else "1.4"
                self.opening = f'{DECLARATION}<tmx version="{version}">\n{header}<body>\n'
            if element.tag == "header":
                declared_source = element.get("srclang", "")
                continue
            segments: dict[str, Element] = {}
            for variant in element.findall("tuv"):
                if (segment := variant.find("seg")) is not None:
                    segments.setdefault(_get_language(variant), segment)
            codes = tuple(segments)
            if codes not in selections:
                selections[codes] = self.select_unit_languages(list(codes), declared_source)
                available_codes.update(codes)
            sides = [extract_segment_text(segments[code]) for code in selections[codes] or ()]
            if sides and all(sides):
                pair_count += 1
                source, target = sides
                yield Pair(source, target, element)
            else:
                self.skipped["untranslated"] += 1
        self.check_has_pairs(pair_count, available_codes)


class Tbx(MultilingualReader):
    """TBX 2 (`martif`) and 3. A concept gives each source term with each usable target term."""

    opening = (
        f'{DECLARATION}<martif type="TBX" xml:lang="en">\n<martifHeader><fileDesc><sourceDesc>'
        "<p>Tulkur</p></sourceDesc></fileDesc></martifHeader>\n<text><body>\n"
    )
    closing = "</body></text>\n</martif>\n"

    def __iter__(self) -> Iterator[Pair]:
        pair_count = 0
        available_codes: set[str] = set()
        for entry, ancestors in stream_elements(self.path, {"termEntry", "conceptEntry"}):
            sections: dict[str, list[Element]] = {}
            for section in entry:
                if section.tag in ("langSet", "langSec"):
                    sections.setdefault(_get_language(section), []).extend(section)
            available_codes.update(sections)
            # The root's language is that of the file's metadata, and only hints at the source.
            codes = self.select_unit_languages(list(sections), ancestors[0].get(XML_LANG, ""))
            if not codes:
                self.skipped["untranslated"] += 1
                continue
            source_code, target_code = codes
            sources = _list_terms(sections[source_code], allow_deprecated=True)
            targets = _list_terms(sections[target_code], allow_deprecated=False)
            if not sources or not targets:
                self.skipped["untranslated"] += 1
                continue
            if len(sources) * len(targets) > MAX_CONCEPT_PAIRS:
                raise self.build_error(
                    None, f"a concept has over {MAX_CONCEPT_PAIRS:,} pairs of terms"
                )
            if not self.settings.langs and not pair_count:
                self.report(f"the source is {source_code} and the target is {target_code}")
            for source, target in product(sources, targets):
                pair_count += 1
                yield Pair(source, target, _build_term_entry(codes, (source, target)))
        self.check_has_pairs(pair_count, available_codes)


def _get_language(element: Element) -> Language:
    return Language(element.get(XML_LANG) or element.get("lang", ""))


def _list_terms(groups: list[Element], allow_deprecated: bool) -> list[str]:
    """Return the terms of one language, the preferred ones first."""
    preferred_terms = []
    other_terms = []
    for group in groups:
        term = group.find(".//term") if group.tag in _TERM_GROUP_TAGS else None
        text = "" if term is None else join_lines("".join(term.itertext()))
        if not text:
            continue
        statuses = [
            (note.text or "").lower().replace(" ", "").strip()
            for note in group.iter()
            if _STATUS_NAMES & {note.tag, note.get("type"), note.get("type", "").lower()}
        ]
        if any(status.startswith("preferred") for status in statuses):
            preferred_terms.append(text)
        elif allow_deprecated or not any(
            status.startswith(_DEPRECATED_STATUSES) for status in statuses
        ):
            other_terms.append(text)
    return preferred_terms + other_terms


def _build_term_entry(codes: tuple[str, str], terms: tuple[str, str]) -> Element:
    entry = Element("termEntry")
    for code, term in zip(codes, terms, strict=True):
        section = SubElement(entry, "langSet", {XML_LANG: str(code)})
        SubElement(SubElement(section, "tig"), "term").text = term
    return entry
