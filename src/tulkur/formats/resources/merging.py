"""Copies members of a translated resource file into an existing output."""

import re
from bisect import bisect_left
from typing import NamedTuple

from tulkur.formats.resources.tree import Node, ResourceFile, Span
from tulkur.utils.replacements import Replacement, apply_replacements


class _Copy(NamedTuple):
    """A span of the template that replaces a span of the existing output."""

    source: Span
    destination: Span
    source_indentation: str | None
    destination_indentation: str | None
    prefix: str = ""
    suffix: str = ""


class MergePlan:
    """Collects edits to `existing`, whose new text comes from `template` once it is translated."""

    def __init__(self, template: ResourceFile, existing: ResourceFile) -> None:
        self._template = template
        self._existing = existing
        self._copies: list[_Copy] = []

    def replace(self, existing_node: Node, node: Node) -> None:
        """Replace the key and value of `existing_node`, but not its comment, with `node`."""
        destination = Span(existing_node.key_span.start, existing_node.span.end)
        copy = _Copy(
            Span(node.key_span.start, node.span.end),
            destination,
            self._template.get_indentation(node),
            self._existing.get_indentation(existing_node),
        )
        if destination.start == len(self._existing.text):  # a file that has only comments
            newline = self._existing.newline
            prefix = "" if self._existing.text.endswith(newline) else newline
            copy = copy._replace(source=node.span, prefix=prefix, suffix=newline)
        self._copies.append(copy)

    def insert(self, container: Node, predecessor: Node | None, node: Node) -> None:
        """Add `node` to the existing `container`, after `predecessor` or else at its start."""
        assert container.children
        sibling = predecessor or container.children[0]
        delimiter = self._existing.get_delimiter(container, sibling)
        offset = sibling.span.start
        if predecessor:
            comment = self._existing.TRAILING_COMMENT.match(self._existing.text, sibling.span.end)
            has_separator = bool(self._existing.get_separator(container))
            offset = comment.end() if comment and not has_separator else sibling.span.end
        self._copies.append(
            _Copy(
                node.span,
                Span(offset, offset),
                self._template.get_indentation(node),
                self._existing.get_indentation(sibling),
                prefix=delimiter if predecessor else "",
                suffix="" if predecessor else delimiter,
            )
        )

    def apply(self, translations: list[Replacement]) -> str:
        """Return the edited output. `translations` are the replacements in the template."""
        translations = sorted(translations)
        replacements = [
            (*copy.destination, self._render(copy, translations)) for copy in self._copies
        ]
        return apply_replacements(self._existing.text, replacements)

    def _render(self, copy: _Copy, translations: list[Replacement]) -> str:
        start, end = copy.source
        first_index = bisect_left(translations, (start, 0, ""))
        end_index = bisect_left(translations, (end, end + 1, ""))
        shifted = [
            (value_start - start, value_end - start, value)
            for value_start, value_end, value in translations[first_index:end_index]
        ]
        text = apply_replacements(self._template.get_source(copy.source), shifted)
        text = text.replace(self._template.newline, self._existing.newline)
        if copy.source_indentation is not None and copy.destination_indentation is not None:
            pattern = f"(?<=\n){copy.source_indentation}(?={self._template.INDENTED_LINE})"
            text = re.sub(pattern, copy.destination_indentation, text)
        return copy.prefix + text + copy.suffix
