"""Carries the translations, notes and comments of an existing XLIFF output into a new input."""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from xml.etree.ElementTree import Element

from tulkur.errors import TulkurError
from tulkur.formats.existing_output import attribute_errors_to_output, check_output_language
from tulkur.formats.xliff_units import (
    OBSOLETE_GROUP_ID,
    PREVIOUS_NOTE,
    UNIT_TAGS,
    find_notes,
    format_note,
    get_target_language,
    is_blank,
    iterate_segments,
    iterate_units,
    parse_xliff,
    update_notes,
)
from tulkur.formats.xml import extract_segment_text
from tulkur.formats.xml_tree import XmlEditor, XmlTree

# Units refer to these: Trados keeps comments in `doc-info`, and `phase-name` names a phase.
_REFERENCED_TAGS = ("doc-info", "header/phase-group")


def merge_xliff(tree: XmlTree, existing_text: str, language: str | None) -> XmlTree:
    """Return `tree` with the units of the existing output that have the same source.

    A unit whose source changed gets its previous translation as a note. Translated units that
    `tree` no longer has move to a group that is marked `translate="no"`.

    Raises:
        TulkurError: If the existing output is malformed, or has another language or version.
    """
    units = list(iterate_units(tree.root))
    language = language or next((get_target_language(tree, unit) for unit in units), None)
    with attribute_errors_to_output():
        existing = parse_xliff(existing_text)
        existing_units = list(iterate_units(existing.root, include_obsolete=True))
        for declared_language in {get_target_language(existing, unit) for unit in existing_units}:
            check_output_language(declared_language, language)
        versions = [xliff.root.get("version", "unknown") for xliff in (existing, tree)]
        if len({unit.tag for unit in (*units, *existing_units)}) > 1:
            raise TulkurError("its XLIFF version is {}, expected {}".format(*versions))
        if existing_units and tree.root.find("file") is None:
            raise TulkurError("the input has no <file> to merge it into")
    return parse_xliff(_Merger(tree, existing).merge(units, existing_units))


class _Merger:
    def __init__(self, tree: XmlTree, existing: XmlTree) -> None:
        self.tree = tree
        self.existing = existing
        self.editor = XmlEditor(tree)
        self.matches: dict[Element, Element] = {}  # the unit of `tree` for each existing unit
        self.copied_units: set[Element] = set()  # existing units that are carried over whole

    def merge(self, units: list[Element], existing_units: list[Element]) -> str:
        file_names = {unit: _get_file_name(self.tree, unit) for unit in units}
        file_names |= {unit: _get_file_name(self.existing, unit) for unit in existing_units}
        sources = {unit: _compute_source_key(unit) for unit in file_names}
        key_functions: list[Callable[[Element], Hashable]] = [
            lambda unit: (file_names[unit], unit.get("id"), sources[unit]),
            lambda unit: (unit.get("id"), sources[unit]),
            lambda unit: sources[unit],  # ids that count paragraphs shift when one is inserted
            lambda unit: (file_names[unit], unit.get("id")),
        ]
        for get_key in key_functions:
            self._match_units(units, existing_units, get_key)
        for existing_unit, unit in self.matches.items():
            self._merge_unit(unit, existing_unit, sources[unit] == sources[existing_unit])

        files = self.tree.root.findall("file")
        files_by_name = {_get_file_name(self.tree, file): file for file in files}
        existing_files = defaultdict(list)
        for existing_file in self.existing.root.iterfind("file") if files else ():
            name = _get_file_name(self.existing, existing_file)
            existing_files[files_by_name.get(name, files[-1])].append(existing_file)
        for file, counterparts in existing_files.items():
            self._merge_file(file, counterparts)
        self._merge_referenced_elements(self.tree.root, self.existing.root)
        self._merge_comments(existing_units)
        return self.editor.render()

    def _match_units(
        self,
        units: list[Element],
        existing_units: list[Element],
        get_key: Callable[[Element], Hashable],
    ) -> None:
        candidates: dict[Hashable, deque[Element]] = defaultdict(deque)
        for existing_unit in existing_units:
            if existing_unit not in self.matches:
                candidates[get_key(existing_unit)].append(existing_unit)
        matched_units = set(self.matches.values())
        for unit in units:
            if unit not in matched_units and (queue := candidates.get(get_key(unit))):
                self.matches[queue.popleft()] = unit

    def _merge_unit(self, unit: Element, existing_unit: Element, has_same_source: bool) -> None:
        has_translation = _has_translation(existing_unit)
        is_superseded = _is_finished(unit) and not _is_finished(existing_unit)
        if has_same_source and has_translation and not is_superseded:
            self.editor.replace(unit, self._update_existing_unit(existing_unit, unit))
            return
        notes = _copy_missing_notes(self.existing, existing_unit, self.tree, unit)
        if has_translation:
            segments = list(iterate_segments(existing_unit))
            source = " ".join(extract_segment_text(segment.source) for segment in segments)
            target = " ".join(extract_segment_text(segment.target) for segment in segments)
            if source != target:
                text = f"{PREVIOUS_NOTE} {target} (source: {source})"
                notes.append(format_note(self.tree, unit, text))
        update_notes(self.editor, unit, notes)

    def _update_existing_unit(self, existing_unit: Element, unit: Element) -> str:
        """Return the markup of `existing_unit` with the attributes and locations of `unit`."""
        self.copied_units.add(existing_unit)
        editor = _start_copy(self.existing, existing_unit, self.tree, unit)
        for name, value in unit.attrib.items():
            # Attributes of other namespaces hold a CAT tool's status.
            if name != "approved" and not name.startswith("xmlns") and ":" not in name:
                editor.set_attribute(existing_unit, name, value)
        existing_groups = existing_unit.findall("context-group")
        groups = [
            _copy_element(self.tree, e, self.tree, unit) for e in unit.iterfind("context-group")
        ]
        for existing_group, markup in zip(existing_groups, groups, strict=False):
            editor.replace(existing_group, markup)
        for existing_group in existing_groups[len(groups) :] if groups else ():
            editor.remove(existing_group)
        added = groups[len(existing_groups) :]
        added += _copy_missing_notes(self.tree, unit, self.existing, existing_unit)
        texts = {note.text for note in find_notes(unit)}
        locations = [note for note in find_notes(existing_unit) if _is_location(note)]
        update_notes(editor, existing_unit, added, [e for e in locations if e.text not in texts])
        return editor.render(existing_unit)

    def _merge_file(self, file: Element, existing_files: Sequence[Element]) -> None:
        self._merge_referenced_elements(file, existing_files[0])
        notes = []
        obsolete_units = []
        for existing_file in existing_files:
            notes += _copy_missing_notes(self.existing, existing_file, self.tree, file)
            obsolete_units += [
                unit
                for unit in iterate_units(existing_file, include_obsolete=True)
                if unit not in self.matches and (_has_translation(unit) or find_notes(unit))
            ]
        update_notes(self.editor, file, notes)
        if not obsolete_units:
            return

        parent = next(file.iterfind("body"), file)
        used_ids = {unit.get("id") for unit in iterate_units(file, include_obsolete=True)}
        markups = []
        for index, unit in enumerate(obsolete_units):
            editor = _start_copy(self.existing, unit, self.tree, parent)
            unit_id = unit.get("id", "")
            while unit_id in used_ids:
                unit_id += f"-obsolete{index}"
            used_ids.add(unit_id)
            editor.set_attribute(unit, "id", unit_id)
            editor.set_attribute(unit, "translate", None)
            markups.append(self.existing.get_indentation(unit) + editor.render(unit))
        self.copied_units.update(obsolete_units)
        group = parent.find(f"group[@id='{OBSOLETE_GROUP_ID}']")
        if group is not None:
            self.editor.append_child(group, "".join(markups))
            return
        name = f"{self.tree.get_prefix(parent)}group"
        indentation = self.tree.get_indentation(parent[-1]) if len(parent) else ""
        start_tag = f'<{name} id="{OBSOLETE_GROUP_ID}" translate="no">'
        self.editor.append_child(parent, f"{start_tag}{''.join(markups)}{indentation}</{name}>")

    def _merge_referenced_elements(self, parent: Element, existing_parent: Element) -> None:
        for path in _REFERENCED_TAGS:
            if (existing_element := existing_parent.find(path)) is None:
                continue
            markup = _copy_element(self.existing, existing_element, self.tree, parent)
            if (element := parent.find(path)) is not None:
                self.editor.replace(element, markup)
            elif parent is self.tree.root:
                self.editor.prepend_child(parent, markup)
            elif (skeleton := parent.find("header/skl")) is not None:
                self.editor.insert_after(skeleton, markup)
            elif (header := parent.find("header")) is not None:
                self.editor.prepend_child(header, markup)

    def _merge_comments(self, existing_units: list[Element]) -> None:
        """Insert each XML comment that the input lacks before the unit that it belonged to."""
        known_comments = {markup for _, markup in self.tree.comments}
        unit_ends = [self.existing.spans[unit].end for unit in existing_units]
        for offset, markup in self.existing.comments:
            index = bisect_right(unit_ends, offset)
            unit = existing_units[index] if index < len(existing_units) else None
            is_copied = unit in self.copied_units and self.existing.spans[unit].start < offset
            if markup in known_comments or is_copied:
                continue
            if offset < self.existing.spans[self.existing.root].start:
                self.editor.insert_before(self.tree.root, markup)
            elif unit is not None and unit in self.matches:
                self.editor.insert_before(self.matches[unit], markup)
            else:
                self.editor.append_child(self.tree.root, markup)


def _get_file_name(tree: XmlTree, element: Element) -> str:
    file = next((e for e in tree.get_ancestors(element) if e.tag == "file"), element)
    return file.get("original") or file.get("id", "")


def _compute_source_key(unit: Element) -> tuple[str, ...]:
    """Return the source text and the code behind its inline elements, however it is segmented."""
    sources = unit.findall("source") or unit.findall("*/source")
    data = {element.get("id"): element.text or "" for element in unit.iterfind("originalData/data")}
    codes = [
        data.get(element.get("dataRef", ""), "") or "".join(element.itertext())
        for source in sources
        for element in source.iter()
        if element.tag in ("ph", "bpt", "ept", "it", "sc", "ec")
    ]
    return re.sub(r"\s+", "", "".join(map(extract_segment_text, sources))), *codes


def _has_translation(unit: Element) -> bool:
    return not all(is_blank(segment.target) for segment in iterate_segments(unit))


def _is_finished(unit: Element) -> bool:
    """Return whether some segment has a translation that is neither a copy nor fuzzy."""
    return any(
        extract_segment_text(segment.target) not in ("", extract_segment_text(segment.source))
        and not segment.is_fuzzy
        for segment in iterate_segments(unit)
    )


def _is_location(note: Element) -> bool:
    return note.get("category") == "location"


def _copy_missing_notes(
    origin: XmlTree, origin_element: Element, destination: XmlTree, destination_element: Element
) -> list[str]:
    """Return the markup of the notes of `origin_element` that `destination_element` lacks."""
    texts = {note.text for note in find_notes(destination_element)}
    return [
        _copy_element(origin, note, destination, destination_element)
        for note in find_notes(origin_element)
        if note.text not in texts
    ]


def _copy_element(origin: XmlTree, element: Element, destination: XmlTree, scope: Element) -> str:
    return _start_copy(origin, element, destination, scope).render(element)


def _start_copy(
    origin: XmlTree, element: Element, destination: XmlTree, scope: Element
) -> XmlEditor:
    """Return an editor that declares on `element` the namespaces that it would lack in `scope`."""
    editor = XmlEditor(origin)
    if scope.tag in UNIT_TAGS:  # the unit may be replaced, with its declarations
        scope = destination.parents[scope]
    markup = origin.get_markup(element)
    ancestors = origin.get_ancestors(element)
    for name in sorted({name for e in ancestors for name in e.attrib if name.startswith("xmlns")}):
        uri = origin.get_inherited(element, name)
        if destination.get_inherited(scope, name) != uri and f"{name[6:]}:".lstrip(":") in markup:
            editor.set_attribute(element, name, uri)
    return editor
