"""Spellcheckers: Hunspell, and Aspell through Enchant."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any, NamedTuple

import hunspell
from loky import ProcessPoolExecutor

from tulkur.errors import TulkurError
from tulkur.text.languages import Language

IDLE_TIMEOUT_SECONDS = 5
DICTIONARY_DIRECTORIES = (
    "/usr/share/hunspell",
    "/usr/share/myspell",
    "/Library/Spelling",
    "~/Library/Spelling",
)
_LOCALE = re.compile(r"[a-z]{2,3}(?:[_-][A-Z][a-z]{3})?(?:[_-][A-Z]{2})?(?![^\W_])")


class Spellchecker(NamedTuple):
    """The common interface of Hunspell and Aspell."""

    is_word: Callable[[str], bool]
    suggest: Callable[[str], Sequence[str]]  # also for a correctly spelled word


SpellcheckerFactory = Callable[[], Spellchecker | None]


def _select_dictionary_name(code: str, names: list[str]) -> str | None:
    """Return the best match for the language `code`: de_DE rather than de_AT for de."""
    language = Language(code)
    default_variants = (Language(f"{language.base}-{language.base}"), Language("en-US"))
    # A name may have an edition after its locale, as in de_DE_frami and en_US-large.
    locales = {name: match[0] for name in names if (match := _LOCALE.match(name))}
    matching_locales = language.select_matches(locales.values())
    matches = language.select_matches(names) or [
        name for name, locale in locales.items() if locale in matching_locales
    ]
    default_names = [
        name for name in matches if Language(locales.get(name, "")) in default_variants
    ]
    return next(iter(default_names or matches), None)


def find_dictionary(language: str) -> Path | None:
    """Return the path of a Hunspell .dic file for `language`, or None.

    It is searched for in $DICPATH, in the system's directories, and among the English dictionaries
    that the `hunspell` package includes.
    """
    directories = [
        *filter(None, os.environ.get("DICPATH", "").split(os.pathsep)),
        *DICTIONARY_DIRECTORIES,
    ]
    for directory in (*map(Path, directories), Path(hunspell.__file__).with_name("dictionaries")):
        paths = {path.stem: path for path in sorted(directory.expanduser().glob("*.dic"))}
        if name := _select_dictionary_name(language, list(paths)):
            return paths[name]
    return None


def open_hunspell(path: Path) -> Spellchecker:
    """Open the dictionary whose .dic or .aff file is `path`."""
    for file_path in (path.with_suffix(".dic"), path.with_suffix(".aff")):
        if not file_path.is_file():
            raise TulkurError(
                f"{file_path} does not exist; a Hunspell dictionary needs a .dic and an .aff file"
            )
    checker = hunspell.Hunspell(path.stem, hunspell_data_dir=str(path.parent.absolute()))

    def suggest(word: str) -> Sequence[str]:
        try:
            return list(checker.suggest(word))
        except UnicodeError:  # the dictionary's encoding lacks a letter
            return []

    def is_word(word: str) -> bool:
        try:
            return bool(checker.spell(word))
        except UnicodeError:
            return False

    return Spellchecker(is_word, suggest)


def open_aspell(language: str) -> Spellchecker | None:
    """Open Aspell for `language`. Return None if it, Enchant or the dictionary is missing."""
    try:
        import enchant
    except ImportError:
        return None
    broker = enchant.Broker()
    broker.set_ordering("*", "aspell")
    names = [name for name, provider in broker.list_dicts() if provider.name == "aspell"]
    name = _select_dictionary_name(language, names)
    if not name:
        return None
    checker = broker.request_dict(name)
    return Spellchecker(checker.check, checker.suggest)


_worker_spellcheckers: list[Any] = []  # at most one, in the worker of a `SpellcheckerProcess`


def _suggest_in_worker(factory: SpellcheckerFactory, words: list[str]) -> list[list[str]]:
    if not _worker_spellcheckers:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # an abort is expected, and needs no message
        _worker_spellcheckers.append(factory())
    (spellchecker,) = _worker_spellcheckers
    return [list(spellchecker.suggest(word)) for word in words]


class SpellcheckerProcess:
    """Runs a spellchecker in a subprocess, since Aspell aborts on some ordinary words."""

    def __init__(self, factory: SpellcheckerFactory) -> None:
        self.factory = factory
        self.executor = ProcessPoolExecutor(1, timeout=IDLE_TIMEOUT_SECONDS)

    def suggest_words(self, words: list[str]) -> list[list[str]]:
        """Return the suggestions for each word. A word that aborts the subprocess gets none."""
        try:
            return list(self.executor.submit(_suggest_in_worker, self.factory, words).result())
        except BrokenExecutor:
            self.executor = ProcessPoolExecutor(1, timeout=IDLE_TIMEOUT_SECONDS)
            if len(words) <= 1:
                return [[]]
            return [self.suggest_words([word])[0] for word in words]
