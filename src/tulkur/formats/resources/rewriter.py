"""Translates a resource file, and merges the result into an existing output.

The source is first edited into a template, which declares the target language and has its plural
categories. Then the template's strings are translated in place. If an output exists, only the
members that it lacks are copied into it, so that its translations, comments and order stay.
"""

import json
from collections.abc import Iterator
from importlib import import_module

from xxhash import xxh3_64_hexdigest

from tulkur.errors import TulkurError
from tulkur.formats.existing_output import (
    attribute_errors_to_output,
    check_output_language,
    get_existing_output,
)
from tulkur.formats.inline_markup import DocumentContext, Part, join_parts
from tulkur.formats.messages import MessageTranslator
from tulkur.formats.output_history import OutputHistory, UnitRecord
from tulkur.formats.resources.content import is_text, translate_value
from tulkur.formats.resources.merging import MergePlan
from tulkur.formats.resources.plurals import FormSource, build_plural_replacements
from tulkur.formats.resources.tree import Node, ResourceFile
from tulkur.utils.replacements import Replacement, apply_replacements

KeyPath = tuple[str, ...]


def rewrite(text: str, context: DocumentContext, format: str) -> str:
    """Return the translation of a file in `format`, which names a module of this package."""
    module = import_module(f"tulkur.formats.resources.{format}")
    file_class: type[ResourceFile] = getattr(module, f"{format.capitalize()}File")
    source = file_class(text)
    existing = None
    existing_code = None
    if existing_text := get_existing_output(context):
        with attribute_errors_to_output():
            existing = file_class(existing_text)
            if source.get_declared_language():
                existing_code = existing.get_declared_language()
                check_output_language(existing_code, context.target_language)
    template, plural_forms = _build_template(source, context, existing_code)
    if existing and existing.root.children:
        template.adopt_conventions(existing)
    return _Rewriter(template, plural_forms, existing, context).rewrite()


def _build_template(
    source: ResourceFile, context: DocumentContext, language_code: str | None
) -> tuple[ResourceFile, dict[Node, FormSource]]:
    """Return `source` for the target language, and the source of each of its plural forms."""
    language = context.target_language
    replacements, sources = build_plural_replacements(source, language)
    replacements += source.build_language_replacements(
        context.source_language, language, language_code
    )
    template = source
    if replacements:
        template = type(source)(apply_replacements(source.text, replacements))
    containers = zip(_iter_containers(source), _iter_containers(template), strict=True)
    plural_forms = {
        child: sources[source_container, child.key]
        for source_container, container in containers
        for child in container.children or ()
        if (source_container, child.key) in sources
    }
    return template, plural_forms


def _iter_containers(file: ResourceFile) -> Iterator[Node]:
    return (node for node in file.root.iter_descendants() if node.children)


class _Rewriter:
    """Translates the units of a template. A unit is a single value, or a whole list."""

    def __init__(
        self,
        template: ResourceFile,
        plural_forms: dict[Node, FormSource],
        existing: ResourceFile | None,
        context: DocumentContext,
    ) -> None:
        self._template = template
        self._plural_forms = plural_forms
        self._existing = existing
        self._context = context
        self._history = context.output_history or OutputHistory()
        self._replacements: list[Replacement] = []
        self._merge_plan = MergePlan(template, existing or template)
        self._source_digests: dict[str, str] = {}
        self._manual_unit_ids: set[str] = set()
        text_nodes = list(_iter_text_nodes(template.root, ""))
        self._text_nodes = set(text_nodes)
        texts = [node.text for node in text_nodes]
        self._translator = MessageTranslator(context, texts, uses_sample_numbers=True)

    def rewrite(self) -> str:
        """Return the output, after parsing it again. Stores its units in the output history."""
        self._visit(self._template.root, self._existing.root if self._existing else None, ())
        is_merged = self._existing is not None and self._history.is_edited
        if is_merged:
            text = self._merge_plan.apply(self._replacements)
        else:
            text = apply_replacements(self._template.text, self._replacements)
        try:
            text = self._template.complete_output(text)
            output = self._template if text == self._template.text else type(self._template)(text)
        except TulkurError as error:
            action = "merging into the existing output" if is_merged else "translating it"
            raise TulkurError(f"{action} would give an invalid file ({error})") from None
        if self._context.output_history:
            self._history.units = dict(self._iter_unit_records(output))
        return text

    def _visit(self, node: Node, existing: Node | None, path: KeyPath) -> None:
        """Translate what `existing`, the same member of the existing output, lacks of `node`."""
        if node.is_locked:
            if node.parts is not None:
                self._context.statistics.skipped += 1
            return
        if existing and _is_blank(existing):
            if not _is_blank(node):
                self._merge_plan.replace(existing, node)
            existing = None
        if not _is_mapping(node) or (existing and not _is_mapping(existing)):
            self._visit_unit(node, existing, path)
            return
        existing_children = existing.index_children() if existing else {}
        predecessor = None
        for child in node.children or ():
            existing_child = existing_children.get(child.key)
            self._visit(child, existing_child, (*path, child.key))
            if existing and not existing_child and _list_leaves(child):
                self._merge_plan.insert(existing, predecessor, child)
            predecessor = existing_child or predecessor

    def _visit_unit(self, node: Node, existing: Node | None, path: KeyPath) -> None:
        unit_id = _hash_strings(path)
        source_digest = _hash_unit(self._template, node)
        self._source_digests[unit_id] = source_digest
        leaves = _list_leaves(node)
        text_count = sum(1 for leaf in leaves if leaf in self._text_nodes)
        if existing and self._existing:
            record = self._history.previous_units.get(unit_id)
            is_generated = not self._history.is_edited or (
                record is not None and record.output_digest == _hash_unit(self._existing, existing)
            )
            is_current = record is not None and record.source_digest == source_digest
            is_replaced = self._context.retranslate and text_count > 0
            if not is_replaced and (is_current or not is_generated):
                self._context.statistics.kept += text_count
                if is_generated:
                    self._reuse_translations(leaves, _list_leaves(existing))
                    return
                self._manual_unit_ids.add(unit_id)
                has_new_items = node.is_list and len(_list_leaves(existing)) < len(leaves)
                if text_count and ((record and not is_current) or has_new_items):
                    self._flag_outdated_unit(path)
                return
            self._merge_plan.replace(existing, node)
        for leaf in leaves:
            if leaf in self._text_nodes:
                self._translate_string(leaf)
            elif leaf.parts is not None:
                self._context.statistics.skipped += 1

    def _reuse_translations(self, leaves: list[Node], existing_leaves: list[Node]) -> None:
        for leaf, existing_leaf in zip(leaves, existing_leaves, strict=False):
            if leaf in self._text_nodes and existing_leaf.parts:
                self._set_value(leaf, existing_leaf.parts)

    def _flag_outdated_unit(self, path: KeyPath) -> None:
        self._context.statistics.flagged += 1
        self._context.flagged_lines.append((".".join(path), ("source_changed",)))

    def _translate_string(self, node: Node) -> None:
        format_flags = self._template.get_format_flags(node)
        form = self._plural_forms.get(node, FormSource("other"))
        with self._context.open_unit() as unit, self._context.use_sample_number(form.sample_number):
            parts = translate_value(node.parts or [], self._translator, format_flags, unit.flags)
            if not self._set_value(node, parts):
                unit.flags.append("syntax")
            if unit.is_translated and form.is_guess:
                unit.flags.append("plural_forms")
        if not unit.is_translated and not unit.flags:
            self._context.statistics.skipped += 1

    def _set_value(self, node: Node, parts: list[Part]) -> bool:
        """Replace the value of `node`, and return whether the format can hold `parts`."""
        if join_parts(parts, str) == node.text:
            return True
        value = self._template.format_value(node, parts)
        if value is not None:
            self._replacements.append((*node.value_span, value))
        return value is not None

    def _iter_unit_records(self, output: ResourceFile) -> Iterator[tuple[str, UnitRecord]]:
        pending: list[tuple[KeyPath, Node]] = [((), output.root)]
        while pending:
            path, node = pending.pop()
            unit_id = _hash_strings(path)
            if unit_id in self._source_digests:
                is_manual = unit_id in self._manual_unit_ids
                output_digest = "" if is_manual else _hash_unit(output, node)
                yield unit_id, UnitRecord(self._source_digests[unit_id], output_digest)
            else:
                pending += [((*path, key), child) for key, child in node.index_children().items()]


def _iter_text_nodes(node: Node, key: str, is_list_item: bool = False) -> Iterator[Node]:
    """Yield the strings to translate. The items of a list are judged by the `key` of the list."""
    if node.is_locked:
        return
    if node.parts is not None and is_text(key, node.text, is_list_item):
        yield node
    for child in node.children or ():
        yield from _iter_text_nodes(child, key if node.is_list else child.key, node.is_list)


def _is_mapping(node: Node) -> bool:
    return node.children is not None and not node.is_list


def _is_blank(node: Node) -> bool:
    """Return whether `node` holds no translation: it is null, or an empty string or container."""
    if node.is_list:
        return all(map(_is_blank, node.children or ()))
    is_empty_string = node.parts is not None and not node.text
    return is_empty_string or node.children == [] or node.style == "null"


def _list_leaves(node: Node) -> list[Node]:
    return [descendant for descendant in node.iter_descendants() if descendant.children is None]


def _hash_unit(file: ResourceFile, node: Node) -> str:
    values = (
        file.get_source(leaf.value_span) if leaf.parts is None else leaf.text
        for leaf in _list_leaves(node)
    )
    return _hash_strings(tuple(values))


def _hash_strings(strings: tuple[str, ...]) -> str:
    return xxh3_64_hexdigest(json.dumps(strings).encode())
