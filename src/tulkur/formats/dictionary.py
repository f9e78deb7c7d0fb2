"""Word lists: glossaries, bilingual dictionaries and lemma tables, in any corpus format."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from xml.etree.ElementTree import Element

from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus, get_format_suffix
from tulkur.formats.reader import InputRole
from tulkur.formats.xml import stream_elements
from tulkur.text.settings import CorpusSettings
from tulkur.text.words import fold_word
from tulkur.utils.lines import PathLike, is_valid_utf8, spool_if_stream

log = logging.getLogger(__name__)
Entries = list[tuple[str, str]]

MAX_WORD_COMBINATIONS = 9  # of a dictionary entry with several words on a side
DICTIONARY = InputRole(is_word_list=True, has_layout_flags=False)
LEMMA_TABLE = replace(DICTIONARY, is_monolingual=True)
GLOSSARY = replace(
    DICTIONARY, language_flags="--from and --to", encoding_flag="--glossary-encoding"
)


def read_glossary_entries(
    path: PathLike, languages: tuple[str | None, str | None] | None, encoding: str | None = None
) -> Entries:
    """Return the (source, target) terms of a glossary. A term's preferred translation is first.

    Args:
        languages: The source and target language, which select and order the columns. Either may
            be unknown.
        encoding: Applies if the file is not UTF-8 and has no byte-order mark.
    """
    source_language, target_language = languages or (None, None)
    langs = None
    if source_language or target_language:
        langs = (source_language or "", target_language or "")
    corpus = _open_word_list(path, langs, encoding, GLOSSARY)
    entries = [(pair.source, pair.target) for pair in corpus if pair.source or pair.target]
    if not entries:
        raise TulkurError(f"{path} has no terms; give a term and its translation on each row")
    return entries


def read_lemma_table(path: PathLike, encoding: str) -> dict[str, str]:
    """Return the lemma of each case-folded word form."""
    corpus = _open_word_list(path, None, encoding, LEMMA_TABLE)
    table = {fold_word(form): lemma for form, lemma, _ in corpus if form and lemma}
    if not table:
        raise TulkurError(f"{path} has no lemmas; give a word and its lemma on each line")
    return table


def read_dictionary(
    path: PathLike,
    encoding: str,
    sample: Iterable[Sequence[str]],
    languages: tuple[str, str] | None = None,
) -> Entries:
    """Return pairs of single words, from a table or an Apertium `.dix` file.

    An entry of several words permits each word of one side with each of the other. Unless the file
    names the `languages`, the direction is the one that better fits the `sample` pairs.
    """
    corpus = None
    if get_format_suffix(path) != ".dix":
        corpus = _open_word_list(path, languages, encoding, DICTIONARY)
    word_pairs: set[tuple[str, str]] = set()
    for source, target, *_ in corpus or _read_dix(path):
        source_words = fold_word(source).split()
        target_words = fold_word(target).split()
        if len(source_words) * len(target_words) <= MAX_WORD_COMBINATIONS:
            word_pairs.update(product(source_words, target_words))
    entries = sorted(word_pairs)
    if not entries:
        raise TulkurError(f"{path} has no entries; give a source and a target word on each line")
    is_direction_known = languages and corpus and corpus.reader.declares_languages
    if not is_direction_known and _fits_better_reversed(entries, sample):
        log.info("%s fits the corpus better from right to left, so it is read that way.", path)
        return sorted((target, source) for source, target in entries)
    return entries


def _open_word_list(
    path: PathLike, langs: tuple[str, str] | None, encoding: str | None, role: InputRole
) -> Corpus:
    path = spool_if_stream(path)
    # One flag may name the encoding of several files, and must not garble those in UTF-8.
    if not encoding or encoding == "utf-8" or is_valid_utf8(path):
        encoding = "utf-8"
    corpus = Corpus(path, CorpusSettings(langs=langs, encoding=encoding), role=role)
    if langs and not all(langs) and corpus.format in ("po", "xliff"):
        return Corpus(path, CorpusSettings(encoding=encoding), role=role)
    return corpus


def _fits_better_reversed(entries: Entries, sample: Iterable[Sequence[str]]) -> bool:
    left_words = {left for left, _ in entries}
    right_words = {right for _, right in entries}
    forward_count = 0
    reverse_count = 0
    for source, target, *_ in sample:
        source_words = set(fold_word(source).split())
        target_words = set(fold_word(target).split())
        forward_count += len(source_words & left_words) + len(target_words & right_words)
        reverse_count += len(source_words & right_words) + len(target_words & left_words)
    return reverse_count > 1.5 * forward_count


def _read_dix(path: PathLike) -> Iterator[tuple[str, str]]:
    for entry, ancestors in stream_elements(path, {"e"}):
        is_ignored = entry.get("i") == "yes" or entry.find("re") is not None
        if ancestors[-1].tag == "section" and not is_ignored:
            left, right = (
                "".join(_render_lemma(part) for part in entry.iter() if part.tag in (side, "i"))
                for side in "lr"
            )
            yield left, right


def _render_lemma(element: Element) -> str:
    """Return the text, in which `<b/>` is a space and tags such as `<s n="pl"/>` are dropped."""
    parts = (
        (" " if child.tag in ("b", "j") else _render_lemma(child)) + (child.tail or "")
        for child in element
    )
    return (element.text or "") + "".join(parts)
