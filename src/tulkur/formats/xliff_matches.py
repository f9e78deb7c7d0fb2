"""Writes the translation memory matches of a unit: `alt-trans` in XLIFF 1.2, `mtc:match` in 2."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import PurePath
from xml.etree.ElementTree import Element

from tulkur.formats.inline_markup import MemoryEntry
from tulkur.formats.xliff_units import Segment
from tulkur.formats.xml_tree import XmlEditor, escape_text

_ORIGIN_PREFIX = "Tulkur: "
_NAMESPACE = 'xmlns:mtc="urn:oasis:names:tc:xliff:matches:2.0"'


def write_matches(
    editor: XmlEditor, unit: Element, matches: Mapping[Segment, Sequence[MemoryEntry]]
) -> None:
    """Replace the matches that an earlier run gave these segments. Those of other tools stay."""
    if unit.tag == "unit":
        _write_module_matches(editor, unit, matches)
    else:
        _write_alternatives(editor, unit, matches)


def _write_alternatives(
    editor: XmlEditor, unit: Element, matches: Mapping[Segment, Sequence[MemoryEntry]]
) -> None:
    name = f"{editor.tree.get_prefix(unit)}alt-trans"
    # Extension elements, such as `sdl:seg-defs`, must come last.
    anchor = [child for child in unit if child.tag in ("source", "seg-source", "target")][-1]
    mark_ids = {segment.source.get("mid") for segment in matches}
    for element in unit.iterfind("alt-trans"):
        if _is_tulkur_match(element) and element.get("mid") in mark_ids:
            editor.remove(element)
    for segment, entries in matches.items():
        mark_id = segment.source.get("mid")
        mark = f" mid={_quote(mark_id)}" if mark_id else ""
        for entry in entries:
            attributes = f'{mark} match-quality="{entry.match_rate}%"'
            editor.insert_after(anchor, _format_match(editor, unit, name, attributes, entry))


def _write_module_matches(
    editor: XmlEditor, unit: Element, matches: Mapping[Segment, Sequence[MemoryEntry]]
) -> None:
    used_ids = {element.get("id") for element in unit.iter()}
    unused_ids = (f"s{index}" for index in count(1) if f"s{index}" not in used_ids)
    container = unit.find("matches")
    namespace = "" if container is None else f" {_NAMESPACE}"
    markups = []
    references = set()
    for segment, entries in matches.items():
        segment_id = segment.parent.get("id")
        if entries and not segment_id:
            segment_id = next(unused_ids)
            editor.set_attribute(segment.parent, "id", segment_id)
        references.add(f"#{segment_id}")
        for entry in entries:
            reference = _quote(f"#{segment_id}")
            attributes = f'{namespace} ref={reference} type="tm" similarity="{entry.match_rate}"'
            markups.append(_format_match(editor, unit, "mtc:match", attributes, entry))
    if container is None:
        if markups:
            editor.prepend_child(
                unit, f"<mtc:matches {_NAMESPACE}>{''.join(markups)}</mtc:matches>"
            )
        return
    stale = [
        match for match in container if _is_tulkur_match(match) and match.get("ref") in references
    ]
    if stale and not markups and len(stale) == len(container):
        editor.remove(container)
        return
    for match in stale:
        editor.remove(match)
    if markups:
        editor.prepend_child(container, "".join(markups))


def _format_match(
    editor: XmlEditor, unit: Element, name: str, attributes: str, entry: MemoryEntry
) -> str:
    prefix = editor.tree.get_prefix(unit)
    origin = _quote(_ORIGIN_PREFIX + PurePath(entry.path).name)
    return (
        f"<{name}{attributes} origin={origin}>"
        f"<{prefix}source>{escape_text(entry.source)}</{prefix}source>"
        f"<{prefix}target>{escape_text(entry.target)}</{prefix}target></{name}>"
    )


def _is_tulkur_match(match: Element) -> bool:
    return match.get("origin", "").startswith(_ORIGIN_PREFIX)


def _quote(value: str) -> str:
    return '"' + escape_text(value).replace('"', "&quot;") + '"'
