"""The innermost layer: tags, code spans, command-line options and hard line wraps."""

import re
from collections import defaultdict

from tulkur.formats.inline_markup import DocumentContext, InlineCode
from tulkur.formats.message_syntax import access_keys
from tulkur.formats.message_syntax.codes import CodeTable, split_padding

_BLOCK_TAGS = {
    *"blockquote body br dd div dl dt h1 h2 h3 h4 h5 h6 hr html li ol p table td th tr ul".split(),
    *"item list nl para qt subtitle title".split(),  # KUIT and Qt
}
_VERBATIM_TAGS = {
    *"code kbd pre samp script style tt var".split(),
    *"bcode command envar filename icode literal".split(),  # KUIT and DocBook
}
_ANGULAR_TAGS = {
    "line_break": "br",
    "horizontal_rule": "hr",
    "paragraph": "p",
    "list_item": "li",
    "ordered_list": "ol",
    "unordered_list": "ul",
    "table_row": "tr",
    "table_cell": "td",
    "table_header_cell": "th",
    **{f"heading_level{level}": f"h{level}" for level in range(1, 7)},
}
_ANGULAR_PLACEHOLDER = re.compile(
    r"""<(?:\w+:)?(?:x|ph)\s(?:[^<>]{0,200}?\s)??(?:id|equiv)=["']"""
    r"""(?:(?P<edge>START|CLOSE)_)?(?P<name>[A-Za-z]\w{0,200}?)(?:_\d+)?["']"""
)
_TOKEN = re.compile(
    r"""
      (?P<tag> <(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+|\d++(?=/?>))
               (?:\s(?:[^<>"']|"[^"<]*+"|'[^'<]*+')*+)?/?> )
    | (?<![`\w])(?P<ticks>`{1,3}+)(?:[^`\n']|(?<=\W)'[^`\n']*+')++(?P=ticks)(?!`)
    | &(?:[a-zA-Z][a-zA-Z\d]{1,30}|\#x?[\da-fA-F]{1,6});
    | (?<![\w\U000f0000-\U0010ffff-])--?[a-z][\w-]*(?:=[\w.]+)?(?<!-)
    | \$[A-Z_]{2,}\w*+ | \\[nt](?![a-z]*+\\) | %\#@\w++@
    """,
    re.VERBOSE,
)
_PATH = re.compile(r"://|[A-Za-z]:\\")
_HARD_WRAP = re.compile(r"(?<=[a-z,]) ?\n(?=[a-z])")
_SOFT_BREAK = re.compile(r"(?<![ \t\r\n])[ \t\r]*+\n[ \t\r\n]*+")


def mask_file_code(code: InlineCode, codes: CodeTable) -> str:
    """Mask a code of the file format, with the role that Angular's name for it implies."""
    match = _ANGULAR_PLACEHOLDER.match(code.raw)
    if not match or code.role in ("open", "close"):
        return codes.mask_code(code)
    name = match["name"].lower().removeprefix("tag_")
    name = _ANGULAR_TAGS.get(name, name)
    is_element = bool(match["edge"]) or match["name"] in ("LINE_BREAK", "HORIZONTAL_RULE")
    if is_element and name in _BLOCK_TAGS:
        return codes.mask_boundary(code.raw)
    if match["edge"]:
        return codes.mask(code.raw, "open" if match["edge"] == "START" else "close", name)
    if match["name"] in ("INTERPOLATION", "ICU", "PH"):
        return codes.mask(code.raw)
    return codes.mask_code(code)


class InlineTranslator:
    """Passes masked text to the document's translator.

    Args:
        access_key_marker: The catalog's marker, or an empty string.
        is_flowing: Whether every newline is equivalent to a space.
    """

    def __init__(
        self, context: DocumentContext, codes: CodeTable, access_key_marker: str, is_flowing: bool
    ) -> None:
        self._context = context
        self._codes = codes
        self._access_key_marker = access_key_marker
        self._line_break = _SOFT_BREAK if is_flowing else _HARD_WRAP

    def translate(self, text: str) -> str:
        """Translate `text`, preserving its placeholders, markup and access key."""
        start = self._codes.next_code_point
        source = self._mask_verbatim_elements(self._mask_tokens(text))
        translation = access_keys.rewrite(source, self._translate_blocks, self._access_key_marker)
        if "<" in translation and "<" not in source and "</" in text:
            translation = translation.replace("<", "&lt;")
        return self._codes.unmask(translation, start)

    def _mask_tokens(self, text: str) -> str:
        tags = [match for match in _TOKEN.finditer(text) if match["tag"]]
        closed_names = {match["name"] for match in tags if match["slash"]}
        # The translator masks URLs and paths as a whole.
        paths = [word.span() for word in re.finditer(r"\S+", text) if _PATH.search(word[0])]
        path_indices = {index for start, end in paths for index in range(start + 1, end)}

        def mask_token(match: re.Match[str]) -> str:
            if not match["tag"]:
                is_in_path = match.start() in path_indices and not match["ticks"]
                return match[0] if is_in_path else self._codes.mask(match[0])
            name = match["name"].lower()
            is_closed = match["name"] in closed_names
            is_empty = match[0].endswith("/>")
            if name in _BLOCK_TAGS and (is_closed or is_empty or name in ("br", "hr", "li", "p")):
                return self._codes.mask_boundary(match[0])
            if is_closed and not is_empty:
                return self._codes.mask(match[0], "close" if match["slash"] else "open", name)
            # Without a closing tag, `<file>` is a metavariable and `<0/>` a component.
            return self._codes.mask(match[0], "standalone" if name in ("img", "wbr") else "word")

        return _TOKEN.sub(mask_token, text)

    def _mask_verbatim_elements(self, text: str) -> str:
        """Mask each element such as `<code>` together with its content."""
        pieces = []
        offset = 0
        opening: re.Match[str] | None = None
        depth = 0
        for match in self._codes.find_sentinels(text):
            code = self._codes.get_code(match[0])
            if not opening and code.role == "open" and code.name in _VERBATIM_TAGS:
                opening = match
            if not opening or code.name != self._codes.get_code(opening[0]).name:
                continue
            depth += 1 if code.role == "open" else -1
            if depth == 0:
                element = self._codes.mask(text[opening.start() : match.end()])
                pieces += [text[offset : opening.start()], element]
                offset = match.end()
                opening = None
        return "".join(pieces) + text[offset:]

    def _translate_blocks(self, text: str) -> str:
        pieces = []
        offset = 0
        for match in self._codes.find_sentinels(text):
            if match[0] in self._codes.boundaries:
                pieces += [self._translate_block(text[offset : match.start()]), match[0]]
                offset = match.end()
        return "".join(pieces) + self._translate_block(text[offset:])

    def _translate_block(self, text: str) -> str:
        leading, content, trailing = split_padding(text)
        content = self._line_break.sub(lambda m: self._codes.mask(m[0], "line_break"), content)
        codes = self._get_unique_codes(content)
        translation = self._context.translate_parts(self._codes.split(content, codes))
        if translation is None:
            return text
        sentinels = {code: sentinel for sentinel, code in codes.items()}
        pieces = [part if isinstance(part, str) else sentinels[part] for part in translation]
        return leading + "".join(pieces).strip() + trailing

    def _get_unique_codes(self, text: str) -> dict[str, InlineCode]:
        """Return the code for each sentinel, named so that two codes `%s` are distinguishable."""
        codes = {}
        openings: dict[str, list[str]] = defaultdict(list)
        for match in self._codes.find_sentinels(text):
            code = self._codes.get_code(match[0])
            name = match[0]
            if code.role == "open":
                openings[code.name].append(name)
            elif code.role == "close" and openings[code.name]:
                name = openings[code.name].pop()
            elif code.role == "line_break" and not code.name:
                name = ""
            codes[match[0]] = InlineCode(self._codes.unmask(code.raw), code.role, name)
        return codes
