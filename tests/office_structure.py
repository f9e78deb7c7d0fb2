"""Compares two Office files with lxml, independently of the code that translates them."""

import io
import re
from collections import Counter
from zipfile import ZipFile

from lxml import etree

TEXT_ATTRIBUTES = set("alt descr displayText string title tooltip".split())
TEXT_VALUE_ELEMENTS = {"lvlText", "tblCaption", "tblDescription"}
TEXT_ELEMENTS = set("Abstract category contentStatus description pt subject text title v".split())
# A paragraph may have any number of these, depending on its text.
RUN_TEXT_ELEMENTS = set("lastRenderedPageBreak noBreakHyphen ruby softHyphen t".split())
VISIBLE_PROPERTIES = set(
    "b caps color highlight hlinkClick i rStyle shd solidFill strike sz u vertAlign".split()
)
OUTER_PARAGRAPHS = "//*[local-name()='p' and not(ancestor::*[local-name()='p'])]"
DIRECTIONAL_PROPERTIES = {"b", "i", "sz"}
"""Word reads these from other elements in right-to-left runs."""


def get_name(element):
    return element.tag.rpartition("}")[2]


def get_children(element):
    return list(element.iterchildren("{*}*"))


def is_run(element):
    return get_name(element) == "r" and "math" not in element.tag


def describe_element(element):
    """Return the name, attributes, text and children of `element`, without translatable text."""
    name = get_name(element)
    attributes = sorted(
        (key, value)
        for key, value in element.items()
        if key.rpartition("}")[2] not in TEXT_ATTRIBUTES and name not in TEXT_VALUE_ELEMENTS
    )
    if name in ("p", "Choice", "Fallback") and any(map(is_run, element.iter("{*}r"))):
        children = sorted(describe_inline_content(element))
    else:
        children = [describe_element(child) for child in get_children(element)]
    text = "" if name in TEXT_ELEMENTS else (element.text or "").strip()
    return f"<{element.tag} {attributes}>{text}{''.join(children)}</>"


def describe_inline_content(container):
    """Yield a description of everything in `container` but its text, however runs are split."""
    for child in get_children(container):
        name = get_name(child)
        if is_run(child):
            for content in get_children(child):
                if get_name(content) not in ("rPr", *RUN_TEXT_ELEMENTS):
                    properties = child.find("{*}rPr")
                    format = "" if properties is None else describe_element(properties)
                    yield format + describe_element(content)
        elif child.find("{*}r") is not None or name in ("sdt", "sdtContent", "smartTag", "ins"):
            content = sorted(describe_inline_content(child))
            yield f"<{name} {sorted(child.keys())} {describe_attributes(child)}>{content}</>"
        elif name != "proofErr":
            yield describe_element(child)


def describe_attributes(element):
    return sorted(item for item in element.items() if not item[0].endswith("tooltip"))


def has_same_formats(source, translation, names):
    """Return whether the format of each word of either paragraph occurs in the other one.

    A word that a model inserts between two links gets the format of the space between them.
    """
    return all(
        list_formats(paragraph, names, str.isalnum) <= list_formats(other, names, bool)
        for paragraph, other in [(source, translation), (translation, source)]
    )


def list_formats(paragraph, names, is_included):
    """Return the formats, by the properties `names`, of the characters that are included."""
    formats = set()
    for run in filter(is_run, paragraph.iter("{*}r")):
        if not any(map(is_included, "".join(text.text or "" for text in run.iterchildren("{*}t")))):
            continue
        format = []
        for properties in run.iterchildren("{*}rPr"):
            format += [item for item in properties.items() if item[0] in names]
            format += [
                (get_name(child), describe_element(child))
                for child in get_children(properties)
                if get_name(child) in names
            ]
        formats.add(str(sorted(format)))
    return formats


def list_fields(root):
    """Return the instruction of each field, with those of the fields around it."""
    fields = Counter()
    stack = []
    for element in root.iter("{*}fldChar", "{*}instrText"):
        if get_name(element) == "instrText":
            if stack:
                stack[-1] += element.text or ""
        elif "begin" in element.values():
            stack.append("")
        elif "end" in element.values() and stack:
            fields[tuple(stack)] += 1
            stack.pop()
    return fields


def list_reversed_ranges(root):
    """Return the bookmarks and other ranges that end before they start."""
    ended_ranges = set()
    reversed_ranges = set()
    for element in root.iter("{*}*"):
        if match := re.fullmatch(r".*\}(\w+)(Start|End)", element.tag):
            key = (match[1], next((v for k, v in element.items() if k.endswith("}id")), None))
            if match[2] == "End":
                ended_ranges.add(key)
            elif key in ended_ranges:
                reversed_ranges.add(key)
    return reversed_ranges


def parse_part(content):
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False))


def iter_changed_parts(source, translation):
    """Yield the name and both root elements of each part whose bytes differ."""
    with ZipFile(io.BytesIO(source)) as before, ZipFile(io.BytesIO(translation)) as after:
        assert after.namelist() == before.namelist()
        for name in before.namelist():
            contents = (before.read(name), after.read(name))
            if contents[0] != contents[1]:
                yield name, *map(parse_part, contents)


def find_differences(source, translation):
    """Return a message for each change to anything but text, for a left-to-right target."""
    differences = []
    for name, expected, actual in iter_changed_parts(source, translation):
        if describe_element(actual) != describe_element(expected):
            differences.append(f"{name}: elements or attributes differ")
        if list_fields(actual) != list_fields(expected):
            differences.append(f"{name}: fields differ")
        if not list_reversed_ranges(actual) <= list_reversed_ranges(expected):
            differences.append(f"{name}: a range ends before it starts")
        names = VISIBLE_PROPERTIES
        if any(root.find(".//{*}rPr/{*}rtl") is not None for root in (expected, actual)):
            names = names - DIRECTIONAL_PROPERTIES
        paragraphs = (root.xpath(OUTER_PARAGRAPHS) for root in (expected, actual))
        if not all(has_same_formats(*pair, names) for pair in zip(*paragraphs, strict=False)):
            differences.append(f"{name}: the formats of a paragraph differ")
    return differences
