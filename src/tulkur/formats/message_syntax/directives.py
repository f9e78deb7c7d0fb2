"""The format directives that each of gettext's `LANGUAGE-format` flags declares."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from tulkur.formats.message_syntax.codes import SENTINEL_RANGE, CodeTable, TranslateFn

_NEVER = "(?!)"
_INDEX = r"(?:\d++\$)?"
_WIDTH = rf"(?:\*{_INDEX}|\d++)?"
_PRECISION = rf"(?:\.{_WIDTH})?"
_C_SIZE = r"(?:hh?|ll?|wf?\d++|[LqjzZt])?"
_GO_INDEX = r"(?:\[\d++\])?"
_GO_WIDTH = rf"(?:{_GO_INDEX}\*|\d++)?"
_BOOST_OPTIONS = rf"{_INDEX}[-+ #0'_=hl]*+{_WIDTH}{_PRECISION}[hlL]*+"
_RUBY_OPTIONS = r"[-+ #.*$\d]*+"
_BRACE_FIELD = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"
_LISP_PARAMETERS = r"(?:[-+]?\d++|'.|[vV#,:@])*+"
_BACKSLASH_ESCAPE = r"|\\(?:[0-7]{1,3}|x[\da-fA-F]{1,2}|[^%])"
_UNNUMBERED = r"%(?!\d+\$)"
_PLAIN_DIRECTIVE = r"%(?!\d+\$)[^*<\[]*$|\{(?:[:!][^{*]*)?\}"


def _number_printf(directive: str, index: int) -> str:
    return f"%{index + 1}${directive[1:]}"


def _number_go(directive: str, index: int) -> str:
    return f"{directive[:-1]}[{index + 1}]{directive[-1]}"


def _number_braces(directive: str, index: int) -> str:
    return f"{{{index}{directive[1:]}"


@dataclass(frozen=True)
class FormatSyntax:
    """The grammar of one format. The patterns other than `directive` match a directive's start."""

    directive: str
    escaped_characters: str = "%"
    """Characters that are doubled in literal text."""
    sequential: str = _UNNUMBERED
    """Directives that take the next argument, so that their order matters."""
    without_argument: str = _NEVER
    boundary: str = _NEVER
    """Directives for line breaks and control flow, which text must not cross."""
    add_number: Callable[[str, int], str] | None = None
    """Makes a sequential directive take the argument with a zero-based index."""
    numberable: str = _PLAIN_DIRECTIVE
    """Directives that `add_number` accepts."""


def _build_printf(flags: str, conversion: str = "[a-zA-Z]", prefix: str = _INDEX) -> str:
    return rf"%{prefix}[{flags}]*+{_WIDTH}{_PRECISION}{conversion}"


_C = FormatSyntax(
    rf"%{_INDEX}#@\w++@|" + _build_printf("-+ #0'I", rf"(?:<PRI\w++>|{_C_SIZE}[a-zA-Z@])"),
    without_argument="%m",
    add_number=_number_printf,
    # strftime patterns are often mislabeled as c-format, and do not accept argument numbers.
    numberable=r"%[^*$]*(?:[sdiufx@]|<PRI\w+>)$",
)
_BRACES = FormatSyntax(_BRACE_FIELD, "{}", r"\{[:!}.\[]", add_number=_number_braces)
_LISP = FormatSyntax(
    rf"~{_LISP_PARAMETERS}(?:/[^/~]*+/|\n\s*+|.)",
    escaped_characters="~",
    sequential="~",
    boundary=rf"~{_LISP_PARAMETERS}[][(){{}}<>;%&|^*\n]",
)
_SMALLTALK = FormatSyntax("%[1-9]", sequential=_NEVER)
_KDE = FormatSyntax(r"%[1-9]\d*+", "", _NEVER)
# java-format is MessageFormat, which `icu` parses.
FORMATS = {
    "awk": FormatSyntax(_build_printf("-+ #0'")),
    "boost": FormatSyntax(
        rf"%[1-9]\d*+%|%\|{_BOOST_OPTIONS}(?:T.|[a-zA-Z])?\||%{_BOOST_OPTIONS}(?:T.|[a-zA-Z])",
        sequential=r"%(?!\|?\d+[$%])",
    ),
    "c": _C,
    "c++": _BRACES,
    "csharp": FormatSyntax(r"\{[^{}]*+\}", "{}", _NEVER),
    "d": FormatSyntax(
        _build_printf("-+ #0=", r"(?:,(?:\*|\d*+)\??)?[a-zA-Z()|]", r"(?:\d++(?::\d*+)?\$)?"),
        sequential=r"%(?![\d:]+\$)",
        boundary=r".*[()|]$",
    ),
    "elisp": FormatSyntax(_build_printf("-+ #0")),
    "elixir": FormatSyntax(r"%\{[^{}]*+\}", "", _NEVER),
    "gcc-internal": FormatSyntax(
        r"%[<>}']|" + _build_printf("qlwzt+#", "[a-zA-Z@{]"),
        without_argument="%[<>}'Rm]",
        boundary=r".*[{}rR]$",
        add_number=_number_printf,
        numberable=r"%[^*$]*(?<![CLZ])$",
    ),
    "gfc-internal": FormatSyntax(rf"%{_INDEX}l?[a-zA-Z]"),
    "go": FormatSyntax(
        rf"%[-+ #0]*+{_GO_WIDTH}(?:\.{_GO_WIDTH})?{_GO_INDEX}[a-zA-Z]",
        sequential=r"%[^\[]*$",
        add_number=_number_go,
    ),
    "java-printf": FormatSyntax(
        _build_printf("-+ #0,(<", "[tT]?[a-zA-Z]"),
        without_argument="%n",
        boundary="%n",
        add_number=_number_printf,
    ),
    "javascript": FormatSyntax(_build_printf("-+ 0I")),
    "kde": _KDE,
    "kde-kuit": _KDE,
    "librep": FormatSyntax(_build_printf("-+ 0^")),
    "lisp": _LISP,
    "lua": FormatSyntax(_build_printf("-+ #0")),
    "modula2": FormatSyntax(_build_printf("-0") + _BACKSLASH_ESCAPE, without_argument=r"\\"),
    "objc": _C,
    "object-pascal": FormatSyntax(
        _build_printf("-", prefix=r"(?:(?:\*|\d*+):)?"), sequential=r"%(?!\d*:)"
    ),
    "ocaml": FormatSyntax(
        _build_printf("-+ #0", "(?:[lnL][diuxXo]|[a-zA-Z(){}!@,])"),
        without_argument="%[!@,]",
        boundary=r".*[(){}]$",
    ),
    "perl": FormatSyntax(
        rf"%{_INDEX}[-+ #0]*+(?:(?:\*{_INDEX})?v)?{_WIDTH}{_PRECISION}"
        r"(?:ll?|I32|I64|[hLqVI])?[a-zA-Z_]",
        add_number=_number_printf,
    ),
    "perl-brace": FormatSyntax(r"\{[A-Za-z_]\w*+\}", "", _NEVER),
    "php": FormatSyntax(
        rf"%{_INDEX}(?:[-+ 0]|'.)*+{_WIDTH}{_PRECISION}l?[a-zA-Z]", add_number=_number_printf
    ),
    "python": FormatSyntax(
        _build_printf("-+ #0", "[hlL]?[a-zA-Z]", r"(?:\((?:[^()]|\([^()]*+\))*+\))?"),
        sequential=r"%(?!\()",
    ),
    "python-brace": _BRACES,
    "qt": FormatSyntax(r"%L?\d\d?", "", _NEVER),
    "qt-plural": FormatSyntax("%L?n", "", _NEVER),
    "ruby": FormatSyntax(
        rf"%{_RUBY_OPTIONS}(?:\{{[^{{}}]*+\}}|(?:<[^<>]*+>{_RUBY_OPTIONS})?[a-zA-Z])",
        sequential=r"%[^$<{]*$",
        add_number=_number_printf,
    ),
    "rust": _BRACES,
    "scheme": _LISP,
    "sh": FormatSyntax(r"\$(?:\{[^{}]*+\}|[A-Za-z_][A-Za-z0-9_]*+)?", "", _NEVER),
    "sh-printf": FormatSyntax(_build_printf("-+ #0") + _BACKSLASH_ESCAPE, without_argument=r"\\"),
    "smalltalk": _SMALLTALK,
    "tcl": FormatSyntax(_build_printf("-+ #0", "(?:ll?|h)?[a-zA-Z]"), add_number=_number_printf),
    "ycp": _SMALLTALK,
}


def get_format_names(format_flags: Collection[str]) -> tuple[str, ...]:
    """Return the keys of `FORMATS` that an entry's flags name."""
    flags = {flag.removeprefix("possible-") for flag in format_flags}
    return tuple(name for name in FORMATS if f"{name}-format" in flags)


@cache
def _compile_scanner(format_names: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern with the groups `escape`, `stray`, and `format0` and so on."""
    syntaxes = [FORMATS[name] for name in format_names]
    characters = [re.escape(char) for syntax in syntaxes for char in syntax.escaped_characters]
    escape = "|".join(character * 2 for character in characters) or _NEVER
    stray = "|".join(characters) or _NEVER
    groups = [f"(?P<format{index}>{syntax.directive})" for index, syntax in enumerate(syntaxes)]
    return re.compile(f"(?P<escape>{escape})|{'|'.join(groups)}|(?P<stray>{stray})", re.ASCII)


def _find_directives(text: str, scanner: re.Pattern[str]) -> list[str]:
    return [match[0] for match in scanner.finditer(text) if match.lastgroup != "escape"]


def rewrite(
    text: str, codes: CodeTable, translate: TranslateFn, format_names: tuple[str, ...]
) -> str:
    """Translate `text` so that it takes the same arguments, or else flag and return it."""
    scanner = _compile_scanner(format_names)
    start = codes.next_code_point
    arguments: dict[str, FormatSyntax] = {}

    def mask_directive(match: re.Match[str]) -> str:
        if match.lastgroup == "escape":
            return match[0][0]
        if match.lastgroup in ("stray", None):
            return codes.mask(match[0])
        syntax = FORMATS[format_names[int(str(match.lastgroup).removeprefix("format"))]]
        if match[0] in ("%<", "%>"):  # GCC quotes source code with these.
            return codes.mask(match[0], "open" if match[0] == "%<" else "close", "code")
        is_boundary = re.match(syntax.boundary, match[0])
        sentinel = codes.mask_boundary(match[0]) if is_boundary else codes.mask(match[0])
        if not re.match(syntax.without_argument, match[0]):
            arguments[sentinel] = syntax
        return sentinel

    source = scanner.sub(mask_directive, text)
    translation = translate(source)
    if translation == source:
        return text
    for character in {char for name in format_names for char in FORMATS[name].escaped_characters}:
        translation = translation.replace(character, character * 2)
    translation = _bind_arguments(translation, codes, arguments)

    matches = codes.find_sentinels(translation, start)
    expected = [codes.get_code(match[0]).raw for match in matches]
    # A letter or digit directly after `$name` or `%1` would extend the directive.
    spaced = re.sub(f"(?<=[{SENTINEL_RANGE}])(?=[A-Za-z0-9_])", " ", translation)
    for candidate in (translation, spaced):
        result = codes.unmask(candidate, start)
        if _find_directives(result, scanner) == expected:
            return result
    codes.flags.append("syntax")
    return text


def _bind_arguments(translation: str, codes: CodeTable, arguments: dict[str, FormatSyntax]) -> str:
    """Number sequential directives that the model reordered, or else restore their order."""
    directives = {sentinel: codes.get_code(sentinel).raw for sentinel in arguments}
    sequential_syntaxes = {
        syntax
        for sentinel, syntax in arguments.items()
        if re.match(syntax.sequential, directives[sentinel])
    }
    source_order = [key for key, syntax in arguments.items() if syntax in sequential_syntaxes]
    target_order = [char for char in translation if arguments.get(char) in sequential_syntaxes]
    if target_order == source_order:
        return translation

    syntax = arguments[source_order[0]]
    add_number = syntax.add_number
    is_numberable = all(re.match(syntax.numberable, directives[key]) for key in source_order)
    if add_number and is_numberable and len(sequential_syntaxes) == 1:
        replacements = {
            sentinel: codes.mask(add_number(directives[sentinel], index))
            for index, sentinel in enumerate(source_order)
        }
    else:
        codes.flags.append("argument_order")
        replacements = dict(zip(target_order, source_order, strict=True))
    return translation.translate(str.maketrans(replacements))
