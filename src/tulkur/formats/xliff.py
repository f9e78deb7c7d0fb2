"""XLIFF 1.2 and 2, with Trados's SDLXLIFF, as documents to translate and as corpora."""

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.sax.saxutils import quoteattr

from tulkur.formats.existing_output import get_existing_output
from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part, Unit, join_parts
from tulkur.formats.messages import MessageTranslator
from tulkur.formats.reader import Pair, Reader
from tulkur.formats.unit_notes import (
    GENERATED_NOTES,
    compute_match_rate,
    format_notes,
    is_from_memory,
)
from tulkur.formats.xliff_inline import extract_parts
from tulkur.formats.xliff_matches import write_matches
from tulkur.formats.xliff_merge import merge_xliff
from tulkur.formats.xliff_units import (
    PREVIOUS_NOTE,
    UNIT_TAGS,
    UNTRANSLATED_STATES,
    Segment,
    find_extension_name,
    find_notes,
    find_segment_marks,
    format_note,
    get_target_language,
    is_blank,
    iterate_segments,
    iterate_units,
    parse_xliff,
    update_notes,
)
from tulkur.formats.xml import DECLARATION, extract_segment_text, stream_elements
from tulkur.formats.xml_tree import XmlEditor, XmlTree, escape_text
from tulkur.text.languages import Language

_MAX_COPY_WORDS = 4
_REVIEW_STATE = "needs-review-translation"
_REVIEW_SUBSTATE = "tulkur:needs-review"
_TRADOS_DRAFT = {"conf": "Draft", "origin": "mt", "origin-system": "Tulkur"}
_TRADOS_MATCH_ATTRIBUTES = ("percent", "text-match", "struct-match")
_EXTENSION_DRAFT = {"status": "MachineTranslated", "confirmed": "0"}  # of memoQ and of Phrase


def rewrite(text: str, context: DocumentContext) -> str:
    """Return the file with its missing translations filled in."""
    tree = _set_target_language(parse_xliff(text), context)
    if existing_text := get_existing_output(context):
        tree = merge_xliff(tree, existing_text, context.target_language)
    output = _UnitTranslator(tree, context).translate_units()
    return re.sub(
        r"""\A(<\?xml[^>]*?encoding\s*=\s*["'])(?!(?i:utf-8))[^"']+""", r"\1UTF-8", output
    )


def _set_target_language(tree: XmlTree, context: DocumentContext) -> XmlTree:
    """Declare the target language, and clear the translations that are in another one."""
    if not (language := context.target_language):
        return tree
    editor = XmlEditor(tree)
    if "srcLang" in tree.root.attrib:
        declarations = [(tree.root, "trgLang")]
    else:
        declarations = [(file, "target-language") for file in tree.root.iterfind("file")]
    for element, name in declarations:
        if not element.get(name) or context.is_for_another_language(element.get(name)):
            editor.set_attribute(element, name, language)
    for unit in iterate_units(tree.root):
        if not context.is_for_another_language(get_target_language(tree, unit)):
            continue
        for segment in iterate_segments(unit):
            if segment.target is None or segment.is_locked:
                continue
            if tree.get_inherited(unit, "translate") == "no":
                continue
            if extract_segment_text(segment.target) not in (
                "",
                extract_segment_text(segment.source),
            ):
                context.statistics.dropped += 1
            editor.set_content(segment.target, "")
        for target in (*unit.iterfind("target"), *unit.iterfind("*/target")):
            if "xml:lang" in target.attrib and tree.parents[target].tag != "alt-trans":
                editor.set_attribute(target, "xml:lang", language)
    text = editor.render()
    return tree if text == tree.text else parse_xliff(text)


class _UnitTranslator:
    def __init__(self, tree: XmlTree, context: DocumentContext) -> None:
        self.tree = tree
        self.context = context
        self.editor = XmlEditor(tree)
        self.units = list(iterate_units(tree.root))
        languages = {get_target_language(tree, unit) or "" for unit in self.units}
        if not context.target_language and len(languages) == 1 and (code := languages.pop()):
            context.target_language = Language(code)
        locations = [file.get("original", "") for file in tree.root.iterfind("file")]
        contexts = tree.root.iterfind(".//context[@context-type='sourcefile']")
        locations += [element.text or "" for element in contexts]
        sources = ["".join(source.itertext()) for source in tree.root.iter("source")]
        self.translator = MessageTranslator(context, sources, locations)
        is_copy = [
            extract_segment_text(segment.source) == target
            for unit in self.units
            for segment in iterate_segments(unit)
            if (target := extract_segment_text(segment.target))
        ]
        self.is_prefilled = is_copy.count(True) > is_copy.count(False)

    def translate_units(self) -> str:
        for unit in self.units:
            self._translate_unit(unit)
        return self.editor.render()

    def _needs_translation(self, segment: Segment) -> bool:
        if self.context.retranslate or is_blank(segment.target):
            return True
        source = extract_segment_text(segment.source)
        target = extract_segment_text(segment.target)
        if not target or segment.is_confirmed:
            return bool(source) and not target
        if source != target:
            # People who edit the file by hand leave `state="new"` beside their translation.
            return "needs-translation" in segment.states
        # Tools fill untranslated targets with the source, but "OK" may be a real translation.
        is_marked = not segment.states.isdisjoint(UNTRANSLATED_STATES)
        return is_marked or self.is_prefilled or len(source.split()) > _MAX_COPY_WORDS

    def _translate_unit(self, unit: Element) -> None:
        statistics = self.context.statistics
        segments = list(iterate_segments(unit))
        notes = find_notes(unit)
        has_previous = any((note.text or "").startswith(PREVIOUS_NOTE) for note in notes)
        parts_by_source = extract_parts(self.tree, unit, [segment.source for segment in segments])
        translations: dict[Segment, str] = {}
        outcomes: dict[Segment, Unit] = {}
        note_texts = []
        for segment in segments:
            parts = parts_by_source[segment.source]
            if parts is None or segment.is_locked or is_blank(segment.source):
                statistics.skipped += 1
                continue
            if not self._needs_translation(segment):
                statistics.kept += 1
                if segment.is_fuzzy:
                    statistics.kept_for_review += 1
                continue
            with self.context.open_unit() as outcome:
                translations[segment] = self._translate_source(segment.source, parts)
                target = extract_segment_text(segment.target)
                if not self.context.retranslate and target not in (
                    "",
                    extract_segment_text(segment.source),
                ):
                    note_texts.append(f"{PREVIOUS_NOTE} {target}")
                    outcome.flags.append("source_changed")
                elif has_previous and not target:
                    outcome.flags.append("source_changed")
            if not outcome.is_translated and not outcome.flags:
                statistics.skipped += 1
            outcomes[segment] = outcome
        if not translations:
            return

        if unit.tag == "unit":
            for segment, content in translations.items():
                self._write_segment(segment, content, bool(outcomes[segment].flags))
        else:
            self._write_trans_unit(unit, translations, outcomes)
        matches = {
            segment: [match for line in outcome.translations for match in line.matches]
            for segment, outcome in outcomes.items()
        }
        write_matches(self.editor, unit, matches)
        note_texts += format_notes(list(outcomes.values()))
        stale_notes = []
        if len(translations) == len(segments):
            stale_notes = [note for note in notes if (note.text or "").startswith(GENERATED_NOTES)]
        remaining_texts = {note.text for note in notes if note not in stale_notes}
        added = [format_note(self.tree, unit, t) for t in note_texts if t not in remaining_texts]
        update_notes(self.editor, unit, added, stale_notes)

    def _translate_source(self, source: Element, parts: list[Part]) -> str:
        translation = self.translator.translate(parts)
        if translation is None:
            return self.tree.get_content(source)
        # The parser turned each CRLF into LF.
        newline = "\r\n" if "\r\n" in self.tree.get_content(source) else "\n"
        translation = [
            part._replace(raw=part.raw.replace("\n", newline))
            if isinstance(part, InlineCode) and part.role == "line_break"
            else part
            for part in translation
        ]
        return join_parts(translation, lambda text: escape_text(text).replace("\n", newline))

    def _write_segment(self, segment: Segment, content: str, is_flagged: bool) -> None:
        """Write the target and state of a version 2 segment."""
        needs_review = is_flagged or self.context.review
        self.editor.set_attribute(
            segment.parent, "state", "initial" if needs_review else "translated"
        )
        self.editor.set_attribute(
            segment.parent, "subState", _REVIEW_SUBSTATE if needs_review else None
        )
        if segment.target is None:
            self._insert_target(segment.source, content)
        else:
            self.editor.set_content(segment.target, content)

    def _write_trans_unit(
        self, unit: Element, translations: dict[Segment, str], outcomes: dict[Segment, Unit]
    ) -> None:
        """Write the target and states of a version 1.2 unit."""
        editor = self.editor
        target = unit.find("target")
        needs_review = self.context.review or any(outcome.flags for outcome in outcomes.values())
        lines = [line for outcome in outcomes.values() for line in outcome.translations]
        qualifier = None
        if compute_match_rate(lines) is not None:
            qualifier = "exact-match" if is_from_memory(lines) else "fuzzy-match"
        anchor = next(iter(translations)).source
        content = translations[next(iter(translations))]
        if anchor.tag == "mrk":
            anchor = unit.findall("seg-source")[0]
            content = self._fill_marks(anchor, target, translations)
        if target is None:
            state = f' state="{_REVIEW_STATE}"' if needs_review else ""
            state += f' state-qualifier="{qualifier}"' if qualifier else ""
            self._insert_target(anchor, content, state)
        else:
            editor.set_content(target, content)
            if needs_review or "state" in target.attrib:
                editor.set_attribute(target, "state", _REVIEW_STATE)
            if qualifier or "state-qualifier" in target.attrib:
                editor.set_attribute(target, "state-qualifier", qualifier or "mt-suggestion")
        if unit.get("approved") == "yes":
            editor.set_attribute(unit, "approved", "no")
        for local_name, value in _EXTENSION_DRAFT.items():
            if name := find_extension_name(unit, local_name):
                editor.set_attribute(unit, name, value)
        for segment, outcome in outcomes.items():
            if segment.definition is not None:
                attributes = dict.fromkeys(_TRADOS_MATCH_ATTRIBUTES) | _TRADOS_DRAFT
                if is_from_memory(outcome.translations):
                    match_rate = compute_match_rate(outcome.translations)
                    attributes |= {"origin": "tm", "percent": str(match_rate)}
                for name, new_value in attributes.items():
                    editor.set_attribute(segment.definition, name, new_value)

    def _fill_marks(
        self, seg_source: Element, target: Element | None, translations: dict[Segment, str]
    ) -> str:
        """Return the content of a segmented target, with `translations` in its marks."""
        editor = XmlEditor(self.tree)
        if target is not None and all(segment.target is not None for segment in translations):
            frame = target
            contents = {segment.target: content for segment, content in translations.items()}
        else:  # the target lacks marks, so it takes the structure of the source
            frame = seg_source
            source_marks = find_segment_marks(seg_source)
            contents = {
                source_marks[mark_id]: self.tree.get_content(mark)
                for mark_id, mark in find_segment_marks(target).items()
                if mark_id in source_marks
            }
            contents |= {segment.source: content for segment, content in translations.items()}
        for mark, content in contents.items():
            assert mark is not None
            editor.set_content(mark, content)
        start_tag, end_tag = self.tree.get_tags(frame)
        return editor.render(frame).removeprefix(start_tag).removesuffix(end_tag)

    def _insert_target(self, source: Element, content: str, attributes: str = "") -> None:
        name = f"{self.tree.get_prefix(source)}target"
        if source.get("xml:space") == "preserve":
            attributes += ' xml:space="preserve"'
        self.editor.insert_after(source, f"<{name}{attributes}>{content}</{name}>")


class XliffReader(Reader):
    """Streams the finished translations of a file, one pair for each segment."""

    def __iter__(self) -> Iterator[Pair]:
        self._unit_ids = count(1)
        for unit, ancestors in stream_elements(self.path, UNIT_TAGS):
            inherited = {key: value for e in (*ancestors, unit) for key, value in e.attrib.items()}
            if inherited.get("translate") == "no":
                self.skipped["not to be translated"] += 1
                continue
            declared_languages = [
                inherited.get("source-language") or inherited.get("srcLang", ""),
                inherited.get("target-language") or inherited.get("trgLang", ""),
            ]
            if not (step := self._find_direction(declared_languages)):
                self.skipped["in other languages"] += 1
                continue
            if not self.opening:
                self.declares_languages = all(declared_languages)
                self._set_frame(unit.tag, declared_languages)
            data = {
                element.get("id", ""): element for element in unit.iterfind("originalData/data")
            }
            for segment in iterate_segments(unit):
                source = extract_segment_text(_resolve_data(segment.source, data))
                target = extract_segment_text(_resolve_data(segment.target, data))
                is_pending = source == target or not segment.states.isdisjoint(UNTRANSLATED_STATES)
                if not source or not target or (is_pending and not segment.is_confirmed):
                    self.skipped["untranslated"] += 1
                elif segment.is_fuzzy:
                    self.skipped["fuzzy"] += 1
                else:
                    first, second = (source, target)[::step]
                    yield Pair(first, second, (unit.tag, segment, data))

    def render(self, pair: Pair) -> tuple[str, ...]:
        """Return the pair as an XLIFF unit, with the original data that its codes refer to."""
        tag, segment, data = pair.record
        unit = Element(tag, id=str(next(self._unit_ids)))
        data_ids = dict.fromkeys(
            value
            for side in (segment.source, segment.target)
            for element in side.iter()
            for name, value in element.attrib.items()
            if name.startswith("dataRef") and value in data
        )
        if data_ids:
            SubElement(unit, "originalData").extend(data[data_id] for data_id in data_ids)
        parent = SubElement(unit, "segment", state="translated") if tag == "unit" else unit
        for name, side in (("source", segment.source), ("target", segment.target)):
            copy = SubElement(parent, name)
            copy.text = side.text
            copy.extend(side)
        if tag != "unit":
            copy.set("state", "translated")
        return (tostring(unit, "unicode") + "\n",)

    def _find_direction(self, declared_languages: list[str]) -> int:
        """Return 1 for the declared direction, -1 for the reverse, or 0 for other languages."""
        if self.languages is None and all(declared_languages):
            source_language, target_language = map(Language, declared_languages)
            self.languages = (source_language, target_language)
        for step in (1, -1):
            sides = zip(
                self.languages or declared_languages, declared_languages[::step], strict=True
            )
            if all(
                not code or not expected or Language(expected).matches(code)
                for expected, code in sides
            ):
                return step
        if not self.settings.langs:
            raise self.build_error(None, "it holds several language pairs. Pick one with --langs.")
        return 0

    def _set_frame(self, unit_tag: str, declared_languages: list[str]) -> None:
        source, target = (quoteattr(code or "und") for code in declared_languages)
        root = DECLARATION + '<xliff xmlns="urn:oasis:names:tc:xliff:document:{0}" version="{0}"'
        if unit_tag == "unit":
            self.opening = (
                f'{root.format("2.0")} srcLang={source} trgLang={target}>\n<file id="1">\n'
            )
            self.closing = "</file>\n</xliff>\n"
        else:
            self.opening = (
                f'{root.format("1.2")}>\n<file original="corpus" datatype="plaintext" '
                f"source-language={source} target-language={target}>\n<body>\n"
            )
            self.closing = "</body>\n</file>\n</xliff>\n"


def _resolve_data(side: Element | None, data: dict[str, Element]) -> Element | None:
    """Return a copy of `side` whose codes hold their original data, as codes do in version 1.2."""
    if side is None or not data:
        return side
    side = deepcopy(side)
    for element in side.iter():
        if (reference := element.get("dataRef", "")) in data:
            element.text = data[reference].text
    return side
