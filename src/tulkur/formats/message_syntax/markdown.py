"""Markdown in messages, through the parser of the Markdown document format."""

from collections.abc import Sequence

from tulkur.formats import markdown
from tulkur.formats.inline_markup import DocumentContext, InlineCode, LineTranslation, Part
from tulkur.formats.message_syntax.codes import CodeTable, TranslateFn, split_padding


class _MessageContext(DocumentContext):
    """Passes each run of inline content to the next layer instead of the translator."""

    def __init__(self, codes: CodeTable, translate: TranslateFn) -> None:
        super().__init__(LineTranslation)
        self._codes = codes
        self._translate = translate

    def translate_parts(self, parts: Sequence[Part]) -> list[Part] | None:
        originals: dict[str, InlineCode] = {}
        pieces = []
        for part in parts:
            piece = part if isinstance(part, str) else self._codes.mask_code(part)
            pieces.append(piece)
            if isinstance(part, InlineCode):
                originals[piece] = part
        source = "".join(pieces)
        translation = self._translate(source)
        return None if translation == source else self._codes.split(translation, originals)


def rewrite(text: str, codes: CodeTable, translate: TranslateFn) -> str:
    """Translate `text` as a Markdown document."""
    leading, content, trailing = split_padding(text)
    context = _MessageContext(codes, translate)
    translation = markdown.rewrite(content, context)
    codes.flags += [flag for _, flags in context.flagged_lines for flag in flags]
    return leading + translation + trailing
