"""The units, segments, states and notes of XLIFF 1.2 and 2, with CAT tools' extensions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tulkur.errors import TulkurError
from tulkur.formats.xml_tree import XmlEditor, XmlTree, escape_text

UNIT_TAGS = ("trans-unit", "unit")  # of version 1.2 and of version 2
OBSOLETE_GROUP_ID = "tulkur-obsolete"
PREVIOUS_NOTE = "Tulkur: previous translation:"
UNTRANSLATED_STATES = {"new", "needs-translation", "initial", "Unspecified"}
_FUZZY_STATES = {"needs-adaptation", "needs-l10n", "needs-review-translation", "fuzzy-match"}
_FUZZY_STATES |= {"mt-suggestion", "leveraged-mt", "MachineTranslated"}
_FUZZY_STATES |= {"Draft", "RejectedTranslation", "RejectedSignOff"}
_CONFIRMED_STATES = {"translated", "reviewed", "signed-off", "final", "yes"}
_CONFIRMED_STATES |= {"Translated", "ApprovedTranslation", "ApprovedSignOff", "ManuallyConfirmed"}
# Tools define their own values of `subState`, such as "okp:needs-review".
_FUZZY_SUBSTATE = re.compile(r"(?i)needs?[-_]?(?:review|adaptation|l10n)|fuzzy|draft|rejected")


class Segment(NamedTuple):
    """A `source` and `target`, or a pair of `mrk` elements inside them."""

    source: Element
    target: Element | None
    parent: Element
    """The `trans-unit` or `segment` that holds both sides."""
    states: frozenset[str]
    is_locked: bool
    definition: Element | None = None
    """Trados's `sdl:seg`."""

    @property
    def is_confirmed(self) -> bool:
        return not self.states.isdisjoint(_CONFIRMED_STATES)

    @property
    def is_fuzzy(self) -> bool:
        if self.parent.get("state") not in ("reviewed", "final") and _FUZZY_SUBSTATE.search(
            self.parent.get("subState", "")
        ):
            return True
        return not self.is_confirmed and not self.states.isdisjoint(_FUZZY_STATES)


def parse_xliff(text: str) -> XmlTree:
    """Parse an XML document, and raise `TulkurError` unless its root is `<xliff>`."""
    tree = XmlTree(text)
    if tree.root.tag != "xliff":
        raise TulkurError(f"the root element is <{tree.root.tag}>, expected <xliff>")
    return tree


def iterate_units(element: Element, include_obsolete: bool = False) -> Iterator[Element]:
    """Yield the translation units under `element`, in document order."""
    for child in element:
        if child.tag in UNIT_TAGS:
            yield child
        elif include_obsolete or child.get("id") != OBSOLETE_GROUP_ID:
            yield from iterate_units(child, include_obsolete)


def iterate_segments(unit: Element) -> Iterator[Segment]:
    """Yield the segments of an XLIFF 1.2 or 2 unit, with their states."""
    if unit.tag == "unit":
        for parent in unit.iterfind("segment"):
            if (source := parent.find("source")) is not None:
                states = frozenset({parent.get("state", "")})
                is_locked = parent.get("subState", "").lower().endswith(":locked")
                yield Segment(source, parent.find("target"), parent, states, is_locked)
        return

    target = unit.find("target")
    states = frozenset({unit.get("approved", ""), _get_extension(unit, "status")})
    if target is not None:
        states |= {target.get("state", ""), target.get("state-qualifier", "")}
    is_locked = _get_extension(unit, "locked") in ("locked", "true", "1")
    source_marks = find_segment_marks(unit.find("seg-source"))
    target_marks = find_segment_marks(target)
    if source_marks and (target_marks or is_blank(target)):
        definitions = {element.get("id"): element for element in unit.iterfind("seg-defs/seg")}
        for mark_id, mark in source_marks.items():
            # Trados names the halves of a split segment "1 a", but "1_x0020_a" in `mid`.
            definition = definitions.get(mark_id.replace("_x0020_", " "), definitions.get(mark_id))
            attributes = {} if definition is None else definition.attrib
            yield Segment(
                mark,
                target_marks.get(mark_id),
                unit,
                states | {attributes.get("conf", "")},
                is_locked or attributes.get("locked") == "true",
                definition,
            )
    elif (source := unit.find("source")) is not None:
        yield Segment(source, target, unit, states, is_locked)


def find_segment_marks(element: Element | None) -> dict[str, Element]:
    """Return the outermost segment marks inside `element`, by `mid`."""
    marks = {}
    for child in () if element is None else element:
        if child.tag == "mrk" and child.get("mtype") == "seg":
            marks[child.get("mid", "")] = child
        else:
            marks |= find_segment_marks(child)
    return marks


def is_blank(element: Element | None) -> bool:
    """Return whether `element` is None, or has neither children nor non-space text."""
    return element is None or (len(element) == 0 and not (element.text or "").strip())


def find_extension_name(element: Element, local_name: str) -> str | None:
    """Return the full name of a namespaced attribute, such as `mq:status` for `status`."""
    suffixes = (f":{local_name}", f"}}{local_name}")
    return next((name for name in element.attrib if name.endswith(suffixes)), None)


def get_target_language(tree: XmlTree, unit: Element) -> str | None:
    """Return the target language that is declared for `unit`."""
    if unit.tag == "unit":
        return tree.root.get("trgLang")
    target = unit.find("target")
    target_language = None if target is None else target.get("xml:lang")
    return tree.get_inherited(unit, "target-language") or target_language


def find_notes(element: Element) -> list[Element]:
    """Return the notes of a unit, or of a file."""
    paths = ("note", "notes/note", "header/note")
    return [note for path in paths for note in element.iterfind(path)]


def format_note(tree: XmlTree, unit: Element, text: str) -> str:
    """Return the markup of a `<note>` with `text`, in the namespace prefix of `unit`."""
    prefix = tree.get_prefix(unit)
    return f"<{prefix}note>{escape_text(text)}</{prefix}note>"


def update_notes(
    editor: XmlEditor, element: Element, added: Sequence[str], removed: Sequence[Element] = ()
) -> None:
    """Add and remove notes of a unit or file. `added` holds the markup of `note` elements."""
    if element.tag == "trans-unit":
        for note in removed:
            editor.remove(note)
        # Extension elements, such as `sdl:seg-defs`, must come last.
        anchors = [child for child in element if child.tag in ("source", "seg-source", "target")]
        anchors += [note for note in element.iterfind("note") if note not in removed]
        for markup in added if anchors else ():
            editor.insert_after(anchors[-1], markup)
        return

    tag = "header" if element.find("body") is not None else "notes"
    container = element.find(tag)
    if container is not None:
        if removed and not added and len(removed) == len(container):
            editor.remove(container)
            return
        for note in removed:
            editor.remove(note)
        predecessors = [e for e in container if e.tag in ("skl", "phase-group", "note")]
        for markup in added:
            if predecessors:
                editor.insert_after(predecessors[-1], markup)
            else:
                editor.prepend_child(container, markup)
    elif added:
        name = editor.tree.get_prefix(element) + tag
        markup = f"<{name}>{''.join(added)}</{name}>"
        successor_tags = ("originalData", "segment", "ignorable", "body", "group", "unit")
        successor = next((child for child in element if child.tag in successor_tags), None)
        if successor is None:
            editor.append_child(element, markup)
        else:
            editor.insert_before(successor, markup)


def _get_extension(element: Element, local_name: str) -> str:
    return element.get(find_extension_name(element, local_name) or "", "")
