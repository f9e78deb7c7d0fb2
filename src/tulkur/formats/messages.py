"""Translates the messages of PO and XLIFF files, and preserves the syntax inside them.

A message passes through these layers of `message_syntax`, from the outside in: plural and select
variants (ICU or Fluent), format directives, markup (reStructuredText or Markdown), and `inline`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Literal

from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part, join_parts
from tulkur.formats.message_syntax import access_keys, directives, icu, markdown, rst
from tulkur.formats.message_syntax.codes import CodeTable, MessageSyntaxError, TranslateFn
from tulkur.formats.message_syntax.fluent import FluentSyntax
from tulkur.formats.message_syntax.inline import InlineTranslator, mask_file_code
from tulkur.formats.message_syntax.variants import VariantRewriter, VariantSyntax

MarkupLanguage = Literal["rst", "markdown"]
MIN_RST_FRACTION = 0.05
"""The fraction of messages with unambiguous reStructuredText that marks a Sphinx catalog."""

_ICU_FLAGS = {"icu-format", "icu-message-format"}
_FLUENT_SELECTOR = re.compile(r"\{\s*+[$A-Z-][^{}\n]{0,200}?->\s++\*?\[")
_FLUENT_PLACEABLE = re.compile(r'\{\s*+(?:[$-][a-zA-Z]|[A-Z]++\()|\{ ++[a-zA-Z][\w.-]*+ ++\}|\{ ?"')
_RST_MARKUP = re.compile(r"(?<![\w:]):[\w:+.-]{1,80}:`[^`]++`|>`_|\[(?:\d++|[#*]\w*+)\]_|\S ?::\Z")
_RST_LITERAL = re.compile(r"(?<![`\w])``[^`\s][^`]*+``(?!`)")
_MARKDOWN_LINK = re.compile(r"\[[^\[\]]++\]\([^\s()]++[ ()]")
_MARKDOWN_MARKUP = re.compile(r"(?<![\w*])\*\*[^\s*][^*]*+\*\*|^```")
_CODE_BLOCK = re.compile(r"\A>>> |\n[ \t]|[=(){}\[\]$>]")


class MessageTranslator:
    """Translates the messages of one catalog and preserves the syntax inside them.

    Args:
        context: The context of the document.
        sources: The source text of all messages, from which the conventions are inferred.
        locations: The source locations that the catalog lists, such as `index.rst:12`.
        uses_sample_numbers: Whether plural variants are also translated with a number as the count.
    """

    def __init__(
        self,
        context: DocumentContext,
        sources: Iterable[str],
        locations: Iterable[str] = (),
        uses_sample_numbers: bool = False,
    ) -> None:
        messages = [source for source in sources if source]
        self._context = context
        self._uses_sample_numbers = uses_sample_numbers
        self._markup_language = _detect_markup_language(list(locations))
        rst_count = sum(1 for message in messages if _has_rst_markup(message))
        self._has_frequent_rst = rst_count > max(1, MIN_RST_FRACTION * len(messages))
        self._is_icu = any(_has_icu_syntax(message) for message in messages)
        self._access_key_marker = ""
        if not self._markup_language:
            self._access_key_marker = access_keys.detect_marker(messages)

    def translate(
        self, parts: Sequence[Part], format_flags: Collection[str] = ()
    ) -> list[Part] | None:
        """Return the translation of one message, or None if it is unchanged.

        `format_flags` are the entry's gettext flags. Every code in the result is one of `parts`;
        the message's own syntax is returned as text. Problems are added to the open unit's flags.
        """
        codes = CodeTable(join_parts(parts, str))
        with self._context.open_unit() as unit:
            try:
                return self._translate_message(parts, format_flags, codes)
            except MessageSyntaxError:
                codes.flags.append("syntax")
                return None
            finally:
                unit.flags += [
                    flag for flag in dict.fromkeys(codes.flags) if flag not in unit.flags
                ]

    def _translate_message(
        self, parts: Sequence[Part], format_flags: Collection[str], codes: CodeTable
    ) -> list[Part] | None:
        file_codes: dict[str, InlineCode] = {}
        pieces = []
        is_flowing = False
        for part in parts:
            if isinstance(part, str):
                pieces.append(part)
            elif part.role == "line_break" and part.raw.isspace() and not part.name:
                is_flowing = True  # The parsers must see this as whitespace.
                pieces.append(part.raw)
            else:
                sentinel = mask_file_code(part, codes)
                file_codes[sentinel] = part
                pieces.append(sentinel)
        source = "".join(pieces)
        if self._markup_language == "rst" and not is_flowing and _is_literal_block(source):
            self._context.statistics.skipped += 1
            return None

        inline = InlineTranslator(self._context, codes, self._access_key_marker, is_flowing)
        translate: TranslateFn = inline.translate
        markup_language = self._select_markup_language(source, format_flags)
        if markup_language:
            rewrite_markup = rst.rewrite if markup_language == "rst" else markdown.rewrite
            translate = partial(rewrite_markup, codes=codes, translate=translate)
        if format_names := directives.get_format_names(format_flags):
            translate = partial(
                directives.rewrite, codes=codes, translate=translate, format_names=format_names
            )
        if syntax := self._select_variant_syntax(source, format_flags, codes):
            language = self._context.target_language
            rewriter = VariantRewriter(syntax, codes, translate, language)
            if self._uses_sample_numbers:
                rewriter.use_sample_number = self._context.use_sample_number
            translate = rewriter.rewrite
        translation = translate(source)
        return None if translation == source else codes.split(translation, file_codes)

    def _select_markup_language(
        self, text: str, format_flags: Collection[str]
    ) -> MarkupLanguage | None:
        if "markdown-text" in format_flags or "md-text" in format_flags:
            return "markdown"
        if self._markup_language:
            return self._markup_language
        if "rst-text" in format_flags or _has_rst_markup(text):
            return "rst"
        if self._has_frequent_rst and not _MARKDOWN_LINK.search(text):
            return "rst"
        is_markdown = _MARKDOWN_LINK.search(text) or _MARKDOWN_MARKUP.search(text)
        return "markdown" if is_markdown else None

    def _select_variant_syntax(
        self, text: str, format_flags: Collection[str], codes: CodeTable
    ) -> VariantSyntax | None:
        if "java-format" in format_flags or "possible-java-format" in format_flags:
            return icu.IcuSyntax(codes, "java")
        # Documentation quotes these syntaxes in literals.
        if "{" not in text or self._markup_language or _RST_LITERAL.search(text):
            return None
        if icu.ANGULAR_SELECTOR.search(text):
            return icu.IcuSyntax(codes, "angular")
        if icu.SELECTOR_START.search(text) or not _ICU_FLAGS.isdisjoint(format_flags):
            return icu.IcuSyntax(codes, "icu")
        if _FLUENT_SELECTOR.search(text):
            return FluentSyntax(codes)
        # Without a selector, braces may belong to another syntax, or to none.
        format_names = directives.get_format_names(format_flags)
        if any("\\{" in directives.FORMATS[name].directive for name in format_names):
            return None
        if _FLUENT_PLACEABLE.search(text) and _can_parse(FluentSyntax(CodeTable(text)), text):
            return FluentSyntax(codes)
        if self._is_icu and _can_parse(icu.IcuSyntax(CodeTable(text), "icu"), text):
            return icu.IcuSyntax(codes, "icu")
        return None


def has_selectors(text: str) -> bool:
    """Return whether `text` is a well-formed ICU or Fluent message with a selector."""
    if icu.SELECTOR_START.search(text):
        return _can_parse(icu.IcuSyntax(CodeTable(text), "icu"), text)
    return bool(_FLUENT_SELECTOR.search(text)) and _can_parse(FluentSyntax(CodeTable(text)), text)


def rewrite(text: str, context: DocumentContext) -> str:
    """Translate `text` as a single message. This makes the module usable as a document format."""
    return join_parts(MessageTranslator(context, [text]).translate([text]) or [text], str)


def _can_parse(syntax: VariantSyntax, text: str) -> bool:
    try:
        syntax.parse(text.strip())
    except MessageSyntaxError:
        return False
    return True


def _has_icu_syntax(text: str) -> bool:
    has_syntax = icu.SELECTOR_START.search(text) or icu.TYPED_ARGUMENT.search(text)
    return bool(has_syntax) and not icu.ANGULAR_SELECTOR.search(text)


def _has_rst_markup(text: str) -> bool:
    return bool(_RST_MARKUP.search(text) or _RST_LITERAL.search(text))


def _detect_markup_language(locations: list[str]) -> MarkupLanguage | None:
    """Return the markup language of a catalog that was extracted from documentation."""
    rst_count = sum(1 for location in locations if re.search(r"\.rst\b", location))
    markdown_count = sum(1 for location in locations if re.search(r"\.(?:md|markdown)\b", location))
    if 2 * max(rst_count, markdown_count) > len(locations):
        return "rst" if rst_count >= markdown_count else "markdown"
    return None


def _is_literal_block(text: str) -> bool:
    """Return whether a Sphinx message is source code. Sphinx removes the newlines from prose."""
    is_multiline = "\n" in text.strip() or text.startswith(">>> ")
    return is_multiline and bool(_CODE_BLOCK.search(text)) and not _RST_LITERAL.search(text)
