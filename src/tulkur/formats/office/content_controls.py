"""Decides which of Word's content controls hold translatable text."""

import re
from xml.etree.ElementTree import Element

from tulkur.formats.office.xml_part import find_child, get_attribute, get_local_name, is_enabled

_VALUE_TYPES = frozenset("bibliography checkbox citation date equation picture".split())
_STANDALONE_TYPES = frozenset("comboBox dataBinding dropDownList showingPlcHdr".split())
_TEXT_PROPERTY_PATH = re.compile(
    r"/\w+:(?P<root>coreProperties|CoverPageProperties)(\[1\])?"
    r"/\w+:(?P<property>title|subject|description|category|contentStatus|Abstract)(\[1\])?"
)


def _index_control_properties(control: Element) -> dict[str, Element]:
    properties = find_child(control, "w:sdtPr")
    return {
        get_local_name(child.tag): child for child in (() if properties is None else properties)
    }


def get_bound_property(control: Element) -> tuple[str, str] | None:
    """Return the tags of the root and the element that store the text of `control`, if any.

    Word overwrites the content of a bound control with the stored value when it opens the file.
    """
    binding = _index_control_properties(control).get("dataBinding")
    match = _TEXT_PROPERTY_PATH.fullmatch(get_attribute(binding, "xpath"))
    return (match["root"], match["property"]) if match else None


def holds_value(control: Element) -> bool:
    """Return whether `control` displays data, such as a date or an author, and not text."""
    properties = _index_control_properties(control)
    if is_enabled(properties.get("showingPlcHdr")):
        return False
    if "dataBinding" in properties and "repeatingSection" not in properties:
        return get_bound_property(control) is None
    return not _VALUE_TYPES.isdisjoint(properties)


def is_separate_segment(control: Element) -> bool:
    """Return whether the text of `control` has a copy elsewhere, which must translate alike."""
    return not _STANDALONE_TYPES.isdisjoint(_index_control_properties(control))
