"""Reads a corpus as a translation memory, and keeps its index in the user's cache."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from xxhash import xxh3_128

from tulkur.errors import TulkurError
from tulkur.formats.corpus import READERS, Corpus, get_format_suffix
from tulkur.formats.message_syntax.access_keys import remove_access_keys
from tulkur.formats.reader import InputRole, join_lines
from tulkur.text.languages import Language
from tulkur.text.settings import CorpusSettings
from tulkur.translation.memory.index import Entry, MemoryIndex, build_index
from tulkur.translation.memory.parsing import align_sentences
from tulkur.utils.cache_paths import compute_digest, compute_files_digest, create_cache_directory
from tulkur.utils.disk_cache import DiskCache, read_cache_limit
from tulkur.utils.lines import PathLike, get_display_name, is_stream, is_valid_utf8, spool_if_stream
from tulkur.utils.manifest import read_manifest, write_manifest
from tulkur.utils.mapped_arrays import count_array_bytes, map_arrays, write_arrays
from tulkur.utils.progress import track_progress

log = logging.getLogger(__name__)
FORMAT = "tulkur-memory-index"
VERSION = 1
MANIFEST_FILENAME = "index.json"
ARRAYS_FILENAME = "arrays.bin"
HASH_BLOCK_BYTES = 1 << 20
# The code that determines an entry's content: the readers, the splitters and the index.
SOURCE_PATTERNS = (
    "formats/*.py",
    "formats/message_syntax/access_keys.py",
    "text/*.py",
    "translation/memory/index.py",
    "translation/memory/parsing.py",
    "translation/memory/storage.py",
    "utils/mapped_arrays.py",
)
MEMORY = InputRole(
    has_layout_flags=False, language_flags="--from and --to", encoding_flag="--memory-encoding"
)

type Languages = tuple[Language | None, Language | None]


def group_corpus_files(values: Sequence[PathLike | Sequence[PathLike]]) -> list[list[PathLike]]:
    """Return the files of each corpus in the option `memory`.

    The command line gives one flat list, in which the two sides of a corpus are adjacent.
    """
    corpora: list[list[PathLike]] = []
    for value in values:
        paths = [value] if isinstance(value, str | os.PathLike) else list(value)
        if corpora and _are_corpus_sides([*corpora[-1], *paths]):
            corpora[-1] += paths
        else:
            corpora.append(paths)
    return corpora


def _are_corpus_sides(paths: Sequence[PathLike]) -> bool:
    """Return whether `paths` are two files, of which neither holds pairs."""
    pair_suffixes = {suffix for entry in READERS.values() for suffix in entry.suffixes} - {".txt"}
    if len(paths) != 2 or not pair_suffixes.isdisjoint(map(get_format_suffix, paths)):
        return False
    if any(map(is_stream, paths)) or Corpus(paths).detect_languages():
        return True
    try:
        return not all(Corpus(path).format for path in paths)
    except TulkurError:  # its content has no format of pairs
        return True


def iter_entries(pairs: Iterable[Sequence[str]], languages: Languages) -> Iterator[Entry]:
    """Yield each pair as one line, after a paragraph's sentences or a label without its key."""
    base_languages = [language.base if language else None for language in languages]
    for source, target, *_ in pairs:
        source = join_lines(source)
        target = join_lines(target)
        for sentence_pair in align_sentences(source, target, base_languages):
            yield Entry(*sentence_pair, is_derived=True)
        if label_pair := remove_access_keys(source, target):
            yield Entry(*label_pair, is_derived=True)
        yield Entry(source, target)


def load_index(
    files: Sequence[PathLike], languages: Languages, encoding: str | None = None
) -> MemoryIndex:
    """Return the index of one corpus, mapped from the cache. This adds it there if it is missing.

    An entry's revision is a hash of the files' content, so a changed file is never stale.

    Raises:
        TulkurError: If the corpus cannot be read, or has no pair in the direction of `languages`.
    """
    paths = [spool_if_stream(path) for path in files]
    revision = _compute_revision(paths)
    absolute_paths = [Path(path).absolute() for path in paths]
    key = compute_digest(ascii((absolute_paths, languages, encoding)).encode())
    max_bytes = read_cache_limit()
    if not max_bytes:
        return _index_corpus(paths, languages, encoding)
    with ExitStack() as lock_stack:
        try:
            disk_cache = DiskCache(create_cache_directory("memories"), max_bytes)
            if (index := _read_entry(disk_cache, key, revision)) is not None:
                return index
            lock_stack.enter_context(disk_cache.lock_key(key))
        except OSError as error:
            log.debug("Not caching the index of %s: %s", paths[0], error)
            return _index_corpus(paths, languages, encoding)
        # Another process may have added the entry while this one waited for the lock.
        if (index := _read_entry(disk_cache, key, revision)) is not None:
            return index
        index = _index_corpus(paths, languages, encoding)
        if _compute_revision(paths) != revision:  # a file changed while it was read
            return index
        try:
            byte_count = count_array_bytes(index)
            with disk_cache.insert_entry(key, revision, absolute_paths[0], byte_count) as directory:
                fields = {"arrays": write_arrays(index, directory / ARRAYS_FILENAME)}
                write_manifest(directory / MANIFEST_FILENAME, FORMAT, VERSION, fields)
        except OSError as error:
            log.debug("Not caching the index of %s: %s", paths[0], error)
        return _read_entry(disk_cache, key, revision) or index


@cache
def _compute_code_digest() -> str:
    package_directory = Path(__file__).parents[2]
    paths = sorted(path for pattern in SOURCE_PATTERNS for path in package_directory.glob(pattern))
    return compute_files_digest(paths)


def _compute_revision(paths: Sequence[PathLike]) -> str:
    digests = [_compute_code_digest()]
    for path in paths:
        content_hash = xxh3_128()
        try:
            with Path(path).open("rb") as file:
                while block := file.read(HASH_BLOCK_BYTES):
                    content_hash.update(block)
        except OSError as error:
            raise TulkurError(f"cannot read --memory {path}: {error.strerror}") from None
        digests.append(content_hash.hexdigest())
    return compute_digest(" ".join(digests).encode())


def _read_entry(disk_cache: DiskCache, key: str, revision: str) -> MemoryIndex | None:
    """Return the cached index, or None if its entry is missing or truncated."""
    directory = disk_cache.find_entry(key, revision)
    if directory is None:
        return None
    try:
        manifest = read_manifest(directory / MANIFEST_FILENAME, FORMAT, VERSION)
        return map_arrays(manifest["arrays"], directory / ARRAYS_FILENAME, "tulkur.translation")
    except (OSError, ValueError, KeyError, TypeError, TulkurError) as error:
        log.debug("Ignoring the cache entry %s: %s", directory, error)
        return None


def _index_corpus(
    paths: Sequence[PathLike], languages: Languages, encoding: str | None
) -> MemoryIndex:
    corpus = _open_corpus(paths, languages, encoding)
    pairs = track_progress(corpus, f"Indexing {get_display_name(paths[0])}")
    index = build_index(iter_entries(pairs, languages))
    if not len(index) and (corpus.reader.skipped or corpus.format == "xliff"):
        source, target = (language or "any language" for language in languages)
        raise TulkurError(
            f"--memory {corpus.name} has no translation from {source} to {target}"
            f"{corpus.describe_skipped()}"
        )
    return index


def _open_corpus(paths: Sequence[PathLike], languages: Languages, encoding: str | None) -> Corpus:
    """Open a corpus in the direction of `languages`, as far as it declares its own."""
    # One flag may name the encoding of several files, and must not garble those in UTF-8.
    if not encoding or all(map(is_valid_utf8, paths)):
        encoding = "utf-8"
    source, target = languages
    langs = (source or "", target or "") if source != target else None
    corpus = Corpus(paths, CorpusSettings(langs=langs, encoding=encoding), role=MEMORY)
    if len(paths) == 2 and (declared_languages := corpus.detect_languages()):
        if _match_languages(languages, declared_languages):
            return corpus
        if _match_languages(languages, declared_languages[::-1]):
            return corpus.swap_sides()
        raise _build_language_error(corpus, " and ".join(declared_languages), languages)
    if corpus.format == "po" and source and target:
        from tulkur.formats.po_parser import parse_catalog

        next(iter(corpus), None)
        code = parse_catalog(corpus.reader.opening).get_field("Language")
        if code and not (source.matches(code) or target.matches(code)):
            raise _build_language_error(corpus, code, languages)
    return corpus


def _match_languages(languages: Languages, codes: Sequence[str]) -> bool:
    sides = zip(languages, codes, strict=True)
    return all(not language or language.matches(code) for language, code in sides)


def _build_language_error(corpus: Corpus, declared: str, languages: Languages) -> TulkurError:
    source, target = (language or "any language" for language in languages)
    return TulkurError(
        f"--memory {corpus.name} is in {declared}, but the translation is from {source} to {target}"
    )
