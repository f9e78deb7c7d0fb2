"""The conventions that JSON and YAML files share: metadata, language keys and plural keys."""

import re
from abc import abstractmethod
from collections.abc import Iterator

from tulkur.errors import TulkurError
from tulkur.formats.message_syntax.variants import PLURAL_CATEGORIES
from tulkur.formats.resources.tree import Node, PluralGroup, ResourceFile
from tulkur.text.languages import Language
from tulkur.utils.replacements import Replacement

_LOCALE_CODE = re.compile(r"[a-z]{2}(?:[-_][A-Z][a-z]{3})?(?:[-_](?:[A-Z]{2}|\d{3}))?")
_LANGUAGE_FIELDS = ("@@locale", "locale", "language", "lang")
_METADATA_KEY = re.compile(r"@\S|\$schema$|//|(?:_++|\$)(?:comment|note|meta|description)s?_*+$")
_MESSAGE_FIELDS = {"message", "defaultMessage", "string", "translation", "other"}
_ANNOTATION_FIELDS = {
    *"id description placeholders meaning context developer_comment character_limit".split(),
    *"file start end line col hash".split(),
}
_IDENTIFYING_FIELDS = ("id", "key", "term")
_PLURAL_SUFFIX = re.compile(
    rf"(?P<stem>.+?)(?P<ordinal>_ordinal)?_(?P<category>{'|'.join(PLURAL_CATEGORIES)})", re.DOTALL
)
_COUNT_VARIABLE = re.compile(r"[{%]\s*+\.?count\s*+[}%]", re.IGNORECASE)


class NestedFile(ResourceFile):
    """A file of nested mappings and lists."""

    @abstractmethod
    def format_key(self, node: Node, key: str) -> str:
        """Return the replacement for `node.key_span` that spells `key`."""

    def list_documents(self) -> list[Node]:
        """Return the top-level values."""
        return [self.root]

    def apply_conventions(self) -> None:
        """Lock the metadata, and give keys to list items that have identifiers."""
        for node in self.root.iter_descendants():
            if node.is_list:
                _assign_item_keys(node)
            for child in node.children or ():
                if _METADATA_KEY.match(child.key) and not node.is_list:
                    child.is_locked = True
        for document in self.list_documents():
            _lock_annotations(document)
            if language_field := _find_language_field(document):
                language_field.is_locked = True

    def iter_plural_groups(self) -> Iterator[PluralGroup]:
        """Yield Rails' mappings of categories, and i18next's keys with a category as suffix."""
        for node in self.root.iter_descendants():
            if node.children and not node.is_list:
                yield from _find_plural_groups(node)

    def get_declared_language(self) -> str | None:
        """Return the only root key if it is a language code, or else a field such as `@@locale`."""
        for document in self.list_documents():
            keys = _find_language_keys(document, None)
            if len(keys) == 1:
                return keys[0].key
            if language_field := _find_language_field(document):
                return language_field.text
        return None

    def build_language_replacements(
        self, source_language: Language | None, target_language: Language | None, code: str | None
    ) -> list[Replacement]:
        """Return the edits to the root key and to a field such as `@@locale`."""
        replacements = []
        for document in self.list_documents():
            keys = _find_language_keys(document, source_language)
            if len(keys) > 1:
                raise TulkurError(
                    f"its root keys name {len(keys)} languages; put each into a separate file"
                )
            for node in keys:
                language = _check_languages(node.key, source_language, target_language)
                new_key = code or (language.replace("-", "_") if "_" in node.key else language)
                replacements.append((*node.key_span, self.format_key(node, new_key)))
            if language_field := _find_language_field(document):
                language = _check_languages(language_field.text, source_language, target_language)
                is_posix = language_field.key == "@@locale" or "_" in language_field.text
                new_code = language.replace("-", "_") if is_posix else language
                value = self.format_value(language_field, [new_code])
                replacements.append((*language_field.value_span, str(value)))
        return replacements


def _check_languages(
    declared_code: str, source_language: Language | None, target_language: Language | None
) -> Language:
    """Return `target_language`, or raise `TulkurError` if it cannot replace `declared_code`."""
    if source_language and not source_language.has_same_base(declared_code):
        raise TulkurError(
            f"it declares the language {declared_code}, but the source language is "
            f"{source_language}"
        )
    if not target_language:
        raise TulkurError(
            f"it declares the language {declared_code}, and the model names no target language "
            "to replace it with; give --to"
        )
    return target_language


def _is_locale_code(text: str) -> bool:
    return bool(_LOCALE_CODE.fullmatch(text)) and Language(text).is_valid


def _find_language_keys(document: Node, source_language: Language | None) -> list[Node]:
    """Return the root members if all are mappings under a language code, as in Rails."""
    members = [] if document.is_list else document.children or []
    members = [member for member in members if not member.is_locked]
    for member in members:
        is_source = source_language and source_language.base == re.split("[-_]", member.key)[0]
        is_source = is_source and Language(member.key).is_valid
        is_string = member.parts is not None
        if is_string or member.is_list or not (is_source or _is_locale_code(member.key)):
            return []
    return members


def _find_language_field(document: Node) -> Node | None:
    members = {} if document.is_list else document.index_children()
    for name in _LANGUAGE_FIELDS:
        node = members.get(name)
        if node and node.parts and (name == "@@locale" or _is_locale_code(node.text)):
            return node
    return None


def _assign_item_keys(node: Node) -> None:
    """Turn a list of mappings with distinct identifiers into a container with those as keys."""
    items = node.children or []
    for field_name in _IDENTIFYING_FIELDS:
        identifiers = [item.index_children().get(field_name) for item in items]
        keys = {identifier.text: identifier for identifier in identifiers if identifier}
        if items and len(keys) == len(items) and "" not in keys:
            node.is_list = False
            for item, (key, identifier) in zip(items, keys.items(), strict=True):
                item.key = key
                identifier.is_locked = True
            return


def _lock_annotations(document: Node) -> None:
    """Lock the notes for translators, if all entries are records as in Chrome's messages.json."""
    entries = [entry for entry in document.children or () if not entry.is_locked]
    message_fields = _MESSAGE_FIELDS.union(PLURAL_CATEGORIES)
    for entry in entries:
        keys = entry.index_children().keys()
        if keys.isdisjoint(_MESSAGE_FIELDS) or keys - message_fields - _ANNOTATION_FIELDS:
            return
    for entry in entries:
        for child in entry.children or ():
            if child.key in _ANNOTATION_FIELDS:
                child.is_locked = True


def _find_plural_groups(container: Node) -> Iterator[PluralGroup]:
    members = container.index_children()
    categories = PluralGroup(container)
    suffixed_groups: dict[tuple[str, bool], PluralGroup] = {}
    has_other_keys = False
    for key, node in members.items():
        if key in PLURAL_CATEGORIES and node.children is None:
            categories.forms[key] = node
            continue
        has_other_keys = has_other_keys or not (key.isdigit() or node.is_locked)
        if node.parts is None:
            continue
        if match := _PLURAL_SUFFIX.fullmatch(key):
            is_ordinal = bool(match["ordinal"])
            group = PluralGroup(container, is_ordinal=is_ordinal, has_explicit_zero=not is_ordinal)
            group = suffixed_groups.setdefault((match["stem"], is_ordinal), group)
            group.forms[match["category"]] = node
        elif key.endswith("_plural") and (singular := members.get(key.removesuffix("_plural"))):
            # Before version 21, i18next numbered further forms by its own table.
            yield PluralGroup(container, {"one": singular, "other": node}, is_fixed=True)
    for group in suffixed_groups.values():
        # Keys such as step_one and gender_other are common, and are not plurals.
        if _is_plural(group) and ("one" in group.forms or "{{count" in group.forms["other"].text):
            yield group
    if not has_other_keys and _is_plural(categories):
        yield categories


def _is_plural(group: PluralGroup) -> bool:
    if "other" not in group.forms:
        return False
    return len(group.forms) > 1 or bool(_COUNT_VARIABLE.search(group.forms["other"].text))
