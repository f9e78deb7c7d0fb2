"""The syntax of gettext catalogs. Lines that are not edited are written back unchanged."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from tulkur.errors import TulkurError

_STRING = r'"((?:[^"\\]|\\.)*+)"'
_STATEMENT = re.compile(
    r"(?P<keyword>msgctxt|msgid_plural|msgid|msgstr(?:\s*+\[\s*+(?P<form>\d\d?)\s*+\])?)?"
    rf"\s*+(?P<strings>(?:{_STRING}\s*+)*+)(?:#.*)?"
)
_ESCAPE_SEQUENCE = re.compile(r"(?:\\[0-7]{1,3}|\\x[\da-fA-F]{1,2})+|\\(.)")
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_ESCAPE_TABLE = str.maketrans({character: f"\\{code}" for code, character in _ESCAPES.items()})
_FLAG_PREFIXES = ("#,", "#=")
PREVIOUS_PREFIXES = ("#|", "#~|")
GENERATED_PREFIXES = ("#.", "#:", "#~", *_FLAG_PREFIXES, *PREVIOUS_PREFIXES)

MessageKey = tuple[str | None, str]  # msgctxt and msgid


class PoSyntaxError(TulkurError):
    """Invalid PO syntax at `line_number`."""

    def __init__(self, line_number: int, reason: str) -> None:
        super().__init__(f"line {line_number}: not valid PO syntax: {reason}")


@dataclass
class Entry:
    """One message. Its lines are stored without line ends."""

    blank_lines: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    source_lines: list[str] = field(default_factory=list)
    target_lines: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """The decoded `msgctxt`, `msgid` and `msgid_plural`, by keyword."""
    targets: dict[str, str] = field(default_factory=dict)
    """The decoded `msgstr`, or `msgstr[0]` and so on, by keyword."""
    is_obsolete: bool = False

    @property
    def key(self) -> MessageKey:
        return self.sources.get("msgctxt"), self.sources.get("msgid", "")

    @property
    def is_header(self) -> bool:
        return self.key == (None, "") and not self.is_obsolete

    @property
    def has_translation(self) -> bool:
        return any(self.targets.values())

    @property
    def flags(self) -> list[str]:
        lines = self.get_comments(*_FLAG_PREFIXES)
        return [flag.strip() for line in lines for flag in line[2:].split(",") if flag.strip()]

    @property
    def is_fuzzy(self) -> bool:
        return "fuzzy" in self.flags

    @property
    def translator_comments(self) -> list[str]:
        lines = self.get_comments("#")
        return [line for line in lines if not line.startswith(GENERATED_PREFIXES)]

    def get_comments(self, *prefixes: str) -> list[str]:
        """Return the stripped comment lines that start with one of `prefixes`."""
        return [line.strip() for line in self.comments if line.lstrip().startswith(prefixes)]

    def remove_comments(self, *prefixes: str) -> None:
        """Delete the comment lines that start with one of `prefixes`."""
        self.comments = [line for line in self.comments if not line.lstrip().startswith(prefixes)]

    def add_translator_comments(self, lines: Iterable[str]) -> None:
        """Insert `lines` after the translator's comments, and before the generated ones."""
        index = self._find_comment(GENERATED_PREFIXES)
        self.comments[index:index] = lines

    def set_fuzzy(self, is_fuzzy: bool) -> None:
        """Add or remove the `fuzzy` flag, and keep the other flags."""
        if is_fuzzy == self.is_fuzzy:
            return
        flags = [flag for flag in self.flags if flag != "fuzzy"]
        if is_fuzzy:
            flags.insert(0, "fuzzy")
        self.remove_comments(*_FLAG_PREFIXES)
        if flags:
            self.comments.insert(self._find_comment(PREVIOUS_PREFIXES), f"#, {', '.join(flags)}")

    def set_targets(self, targets: dict[str, str]) -> None:
        """Replace the translations. `targets` maps keywords such as `msgstr[0]` to text."""
        self.targets = targets
        self.target_lines = format_statements(targets, "#~ " if self.is_obsolete else "")

    def parse_previous_sources(self) -> dict[str, str]:
        """Return the sources that the translation was made for, from the `#|` comments."""
        lines = [line.partition("|")[2] for line in self.get_comments(*PREVIOUS_PREFIXES)]
        try:
            return parse_catalog("\n".join([*lines, 'msgstr ""'])).entries[0].sources
        except PoSyntaxError:
            return {}

    def make_obsolete(self) -> None:
        """Comment the message out with `#~`, and drop its references, as `msgmerge` does."""
        previous_lines = format_statements(self.parse_previous_sources(), "#~| ")
        self.remove_comments("#.", "#:", *PREVIOUS_PREFIXES)
        self.comments += previous_lines
        self.is_obsolete = True
        self.source_lines = format_statements(self.sources, "#~ ")
        self.set_targets(self.targets)

    def get_lines(self) -> list[str]:
        """Return the entry's lines, without the blank lines before it."""
        return [*self.comments, *self.source_lines, *self.target_lines]

    def copy(self) -> Entry:
        """Return a shallow copy that has its own list of comments."""
        return replace(self, comments=list(self.comments))

    def _find_comment(self, prefixes: tuple[str, ...]) -> int:
        """Return the index of the first comment with one of `prefixes`, or the comment count."""
        indices = (i for i, line in enumerate(self.comments) if line.lstrip().startswith(prefixes))
        return next(indices, len(self.comments))


@dataclass
class Catalog:
    """A parsed PO file that retains its original formatting."""

    entries: list[Entry]
    trailing_lines: list[str]
    """Comments and blank lines after the last entry. A final line end is a last, empty line."""
    newline: str

    def find_header(self) -> Entry | None:
        """Return the header entry, or None if there is none."""
        return next((entry for entry in self.entries if entry.is_header), None)

    def get_field(self, name: str) -> str:
        """Return the value of a header field, or an empty string."""
        header = self.find_header()
        match = _find_field(header.targets.get("msgstr", ""), name) if header else None
        return match[1].strip() if match else ""

    def set_field(self, name: str, value: str) -> None:
        """Set a header field, adding a header if the catalog has none."""
        if self.get_field(name) == value:
            return
        if (header := self.find_header()) is None:
            header = make_entry({"msgid": ""}, {"msgstr": ""})
            self.set_header(header)
        text = header.targets.get("msgstr", "")
        if match := _find_field(text, name):
            text = f"{text[: match.start()]}{name}: {value}{text[match.end() :]}"
        else:
            text = f"{text.rstrip('\n')}\n{name}: {value}\n".lstrip("\n")
        header.set_targets({"msgstr": text})

    def set_header(self, header: Entry) -> None:
        """Make `header` the first entry, replacing any other header."""
        if self.entries and self.entries[0] is header:
            return
        self.entries = [header, *(entry for entry in self.entries if not entry.is_header)]
        header.blank_lines = []
        for entry in self.entries[1:2]:
            entry.blank_lines = entry.blank_lines or [""]

    def format(self) -> str:
        """Return the text of the PO file."""
        lines = [line for e in self.entries for line in (*e.blank_lines, *e.get_lines())]
        return self.newline.join([*lines, *self.trailing_lines])


def parse_catalog(text: str) -> Catalog:
    """Parse a PO or POT file.

    Raises:
        PoSyntaxError: If a line is malformed, or a message lacks its `msgid` or `msgstr`.
    """
    if "\r" in text and "\n" not in text.rstrip():
        newline = "\r"
        lines = re.split(r"\r\n?|\n", text)
    else:
        newline = "\r\n" if "\r\n" in text else "\n"
        lines = re.split(r"\r?\n", text)
    entries = list(_parse_entries(lines))
    line_count = sum(len(entry.blank_lines) + len(entry.get_lines()) for entry in entries)
    return Catalog(entries, lines[line_count:], newline)


def find_charset(data: bytes) -> str | None:
    """Return the encoding that a catalog's header declares, wherever the header is."""
    header = re.search(rb'\bmsgid\s*+""\s*+msgstr((?:\s*+"(?:[^"\\\n]|\\.)*+")++)', data)
    text = _decode_strings(header[1].decode("latin-1")) if header else ""
    match = re.search(r"(?i)charset=(?!CHARSET)([\w-]+)", text)
    return match[1] if match else None


def make_entry(sources: dict[str, str], targets: dict[str, str]) -> Entry:
    """Return an entry without comments. Both arguments map PO keywords to text."""
    return Entry([""], [], format_statements(sources), format_statements(targets), sources, targets)


def format_statements(values: dict[str, str], prefix: str = "") -> list[str]:
    """Return the lines that give each keyword its value, each starting with `prefix`."""
    lines = []
    for keyword, value in values.items():
        strings = [f'"{line.translate(_ESCAPE_TABLE)}"' for line in re.findall(r".*\n|.+", value)]
        if len(strings) != 1:
            strings.insert(0, '""')
        lines += [f"{keyword} {strings[0]}", *strings[1:]]
    return [prefix + line for line in lines]


def _find_field(header_text: str, name: str) -> re.Match[str] | None:
    return re.search(rf"(?mi)^{name}:(.*)$", header_text)


def _parse_entries(lines: list[str]) -> Iterator[Entry]:
    entry = Entry()
    strings: dict[str, list[str]] = {}  # of `entry`, by keyword
    pending_lines: list[str] = []  # comments and blank lines since the last statement
    keyword = ""
    for line_number, line in enumerate(lines, 1):
        content = line.strip()
        is_obsolete = content.startswith("#~")
        content = content.removeprefix("#~").lstrip()
        statement = _STATEMENT.fullmatch(content)
        if not content or content.startswith("#") or (is_obsolete and not statement):
            pending_lines.append(line)
            continue
        if not statement:
            raise PoSyntaxError(line_number, f"cannot parse {content[:40]!r}")
        new_keyword = f"msgstr[{int(statement['form'])}]" if statement["form"] else None
        new_keyword = new_keyword or statement["keyword"]
        is_complete = bool(entry.target_lines) or (entry.is_obsolete and "msgid" in strings)
        if new_keyword in ("msgctxt", "msgid") and is_complete:
            yield _store_strings(entry, strings)
            entry = Entry()
            strings = {}
        if not (is_valid := _is_expected(new_keyword, strings)) and not is_obsolete:
            raise PoSyntaxError(line_number, f"unexpected {new_keyword or 'string'}")
        if not is_valid or (strings and is_obsolete and not entry.is_obsolete):
            pending_lines.append(line)  # a line that someone commented out
            continue
        if not strings:
            blank_count = next((i for i, text in enumerate(pending_lines) if text.strip()), None)
            entry.blank_lines = pending_lines[:blank_count]
            entry.comments = pending_lines[len(entry.blank_lines) :]
            entry.is_obsolete = is_obsolete
            pending_lines = []
        keyword = new_keyword or keyword
        strings.setdefault(keyword, []).append(statement["strings"])
        section = entry.target_lines if keyword.startswith("msgstr") else entry.source_lines
        section += [*pending_lines, line]
        pending_lines = []
    if strings and not entry.target_lines and not entry.is_obsolete:
        raise PoSyntaxError(len(lines), "the last message has no msgstr; the file may be truncated")
    if strings:
        yield _store_strings(entry, strings)


def _is_expected(keyword: str | None, strings: dict[str, list[str]]) -> bool:
    """Return whether `keyword`, or a continuation line if it is None, may follow `strings`."""
    if keyword is None:
        return bool(strings)
    if keyword in strings:
        return False
    if keyword in ("msgctxt", "msgid"):
        return "msgid" not in strings
    if keyword == "msgid_plural":
        return list(strings)[-1:] == ["msgid"]
    return "msgid" in strings


def _store_strings(entry: Entry, strings: dict[str, list[str]]) -> Entry:
    for keyword, quoted_strings in strings.items():
        values = entry.targets if keyword.startswith("msgstr") else entry.sources
        values[keyword] = _decode_strings("".join(quoted_strings))
    return entry


def _decode_strings(quoted_strings: str) -> str:
    strings = re.findall(_STRING, quoted_strings)
    return "".join(_ESCAPE_SEQUENCE.sub(_decode_escape, string) for string in strings)


def _decode_escape(match: re.Match[str]) -> str:
    if match[1]:
        return _ESCAPES.get(match[1], match[1])
    codes = match[0].split("\\")[1:]
    values = (int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in codes)
    return bytes(value % 256 for value in values).decode(errors="replace")
