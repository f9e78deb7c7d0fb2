"""Maps the paths in a tree, such as values/ or en.json, to those for the target language."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import langcodes
from babel import localedata

from tulkur.text.languages import Language

MIN_VARIANT_COUNT = 3
"""The number of names that differ only in a language code which shows that the codes are meant."""
_CODE = r"[a-z]{2,3}(?:[-_][A-Z][a-z]{3})?(?:[-_](?:[A-Za-z]{2}|\d{3}))?"
_CODE_IN_NAME = re.compile(rf"(?:\A|(?<=[-_.]))(?=(?P<code>{_CODE})(?:\.\w++(?:\.gz)?)?\Z)")
_ANDROID_DIRECTORY = re.compile(
    r"values(?P<network>(?:-m[cn]c\d++)*+)"
    r"(?:-(?P<code>b\+[\w+]++|(?!car\b|hdr\b)[a-z]{2,3}(?:-r[A-Z]{2})?)(?=-|\Z))?(?P<rest>-.*)?"
)
_ANDROID_LEGACY_CODES = {"he": "iw", "id": "in", "yi": "ji"}
_POSIX_SUFFIXES = (".properties", ".arb", ".po", ".pot")
_UNMARKED_RANK = 1


class TargetPath(NamedTuple):
    """Where the translation of a file goes."""

    path: PurePosixPath
    rank: int
    """Of two files with the same `path`, the one with the lower rank is the better source."""


class _LocaleName(NamedTuple):
    """A reading of a file or directory name as having a language code."""

    prefix: str
    code: str
    suffix: str


def map_locale_paths(
    paths: Sequence[PurePosixPath], source_language: str | None, target_language: str | None
) -> dict[PurePosixPath, TargetPath | None]:
    """Return the target path for each of `paths`, or None if it names another language.

    Many words are language codes too, as in how_to.md. So a code other than those of the two
    languages counts only if the names beside it show that codes are used in that position.
    """
    if not source_language or not target_language:
        return {path: TargetPath(path, _UNMARKED_RANK) for path in paths}
    mapper = _PathMapper(paths, Language(source_language), Language(target_language))
    return {path: mapper.map_path(path) for path in paths}


class _PathMapper:
    def __init__(self, paths: Sequence[PurePosixPath], source: Language, target: Language) -> None:
        self._source = source
        self._target = target
        self._names: dict[PurePosixPath, set[str]] = defaultdict(set)
        for path in paths:
            for entry in (path, *path.parents[:-1]):
                self._names[entry.parent].add(entry.name)
        self._codes: dict[tuple[PurePosixPath, str, str], set[str]] = defaultdict(set)
        """The codes of the names that have one directory, prefix and suffix."""
        self._template_counts: Counter[PurePosixPath] = Counter()
        for directory, names in self._names.items():
            for name in names:
                for prefix, code, suffix in _iter_readings(name):
                    self._codes[directory, prefix, suffix].add(code)
                if name.endswith(".pot"):
                    self._template_counts[directory] += 1

    def map_path(self, path: PurePosixPath) -> TargetPath | None:
        names = []
        ranks = []
        for entry in (*reversed(path.parents[:-1]), path):
            is_android = entry == path.parent and path.suffix == ".xml"
            name, code = self._map_name(entry, path.suffix, is_android)
            if code and not self._source.matches(code):
                return None
            names.append(name)
            if code:
                ranks.append(self._rank_code(code))
        if path.suffix == ".pot":
            is_only_template = self._template_counts[path.parent] == 1 and not ranks
            stem = self._target.posix if is_only_template else names[-1].removesuffix(".pot")
            names[-1] = f"{stem}.po"
        elif PurePosixPath(*names) == path:
            names[-1] = self._add_code(path)
        return TargetPath(PurePosixPath(*names), max(ranks, default=_UNMARKED_RANK))

    def _rank_code(self, code: str) -> int:
        """Prefer the source language's own code, then no code, then its most likely region."""
        if Language(code) == self._source:
            return 0
        likely_tag = langcodes.get(self._source).maximize() if self._source.is_valid else None
        is_likely = likely_tag is not None and Language(code).region == likely_tag.territory
        return _UNMARKED_RANK + 1 if is_likely else _UNMARKED_RANK + 2

    def _map_name(
        self, entry: PurePosixPath, file_suffix: str, is_android: bool
    ) -> tuple[str, str | None]:
        """Return the name for the target language, and the code that the name has."""
        if is_android and (match := _ANDROID_DIRECTORY.fullmatch(entry.name)):
            name = (
                f"values{match['network']}-{_format_qualifier(self._target)}{match['rest'] or ''}"
            )
            code = match["code"] and match["code"].removeprefix("b+").replace("-r", "-")
            return name, code and code.replace("+", "-")
        if entry.suffix == ".lproj":
            return f"{self._target}.lproj", None if entry.stem == "Base" else entry.stem
        for reading in _iter_readings(entry.name):
            if self._is_language_code(entry.parent, reading):
                is_posix = file_suffix in _POSIX_SUFFIXES or entry.parent.name == "_locales"
                codes = self._codes[entry.parent, reading.prefix, reading.suffix]
                code = self._format_code(codes, is_posix)
                return reading.prefix + code + reading.suffix, reading.code
        return entry.name, None

    def _is_language_code(self, directory: PurePosixPath, reading: _LocaleName) -> bool:
        prefix, _, suffix = reading
        codes = self._codes[directory, prefix, suffix]
        if len(codes) >= MIN_VARIANT_COUNT or any(map(self._source.has_same_base, codes)):
            return True
        if not prefix:
            return any(map(self._target.has_same_base, codes))
        has_unmarked_name = prefix[:-1] + suffix in self._names[directory]
        is_conventional = prefix.endswith(".") or suffix in _POSIX_SUFFIXES
        return has_unmarked_name and (is_conventional or any(map(self._target.matches, codes)))

    def _add_code(self, path: PurePosixPath) -> str:
        """Return the name of a file that has no code, such as messages.properties or README.md."""
        is_bundle = path.suffix == ".properties"
        for separator in "_" if is_bundle else "._-":
            prefix = path.stem + separator
            codes = self._codes.get((path.parent, prefix, path.suffix), set())
            reading = _LocaleName(prefix, "", path.suffix)
            if is_bundle or (codes and self._is_language_code(path.parent, reading)):
                return prefix + self._format_code(codes, is_bundle) + path.suffix
        return path.name

    def _format_code(self, sibling_codes: Collection[str], is_posix: bool) -> str:
        """Return the target language in the spelling of the names beside it."""
        exact_codes = [code for code in sibling_codes if Language(code) == self._target]
        has_underscores = is_posix or any("_" in code for code in sibling_codes)
        default = self._target.replace("-", "_") if has_underscores else str(self._target)
        return min(exact_codes, default=default)


def _iter_readings(name: str) -> Iterator[_LocaleName]:
    """Yield each way in which `name` ends in a language code before its suffix, longest first."""
    for match in _CODE_IN_NAME.finditer(name):
        start, end = match.span("code")
        base = re.split("[-_]", match["code"])[0]
        # Nearly any three letters are a code in ISO 639-3, so these must have a CLDR locale.
        is_known = len(base) == 2 or localedata.exists(base)
        is_suffix = name[:start].endswith(".") and end == len(name)
        if is_known and not is_suffix and Language(match["code"]).is_valid:
            yield _LocaleName(name[:start], match["code"], name[end:])


def _format_qualifier(language: Language) -> str:
    """Return Android's qualifier: `de`, `pt-rBR` or `b+zh+Hans`."""
    if match := re.fullmatch("([a-z]{2})(?:-([A-Z]{2}))?", language):
        base, region = match.groups()
        return _ANDROID_LEGACY_CODES.get(base, base) + (f"-r{region}" if region else "")
    return f"b+{language.replace('-', '+')}"
