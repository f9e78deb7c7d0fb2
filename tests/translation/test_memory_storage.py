"""A translation memory's cached index, its retrieval, and the file of post-edits."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from factories import SOURCE_WORDS, make_toy_pairs
from rapidfuzz.distance import Levenshtein

from tulkur import TulkurError
from tulkur.formats.corpus import Corpus, write_pairs
from tulkur.text.languages import Language
from tulkur.translation.memory import index, storage
from tulkur.translation.memory.translation_memory import TranslationMemory

LANGUAGES = (Language("en"), Language("de"))


def find_text(memory, query):
    match = memory.find_exact_match(query)
    return match and match.text


def open_post_edits(path, languages=LANGUAGES, corpora=()):
    return TranslationMemory(corpora, languages, post_edit_path=path)


def test_the_index_is_built_once_and_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("TULKUR_CACHE_GB", "1")
    monkeypatch.setenv("TULKUR_CACHE_DIR", str(tmp_path / "cache"))
    builds = []
    monkeypatch.setattr(
        storage, "build_index", lambda entries: builds.append(1) or index.build_index(entries)
    )
    path = tmp_path / "memory.tsv"

    def look_up():
        return find_text(TranslationMemory([[path]], LANGUAGES), "Open it"), len(builds)

    path.write_text("Open it\tMach auf\n")
    assert [look_up(), look_up()] == [("Mach auf", 1)] * 2
    status = path.stat()
    path.write_text("Open it\tSperr zu\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert look_up() == ("Sperr zu", 2)
    (arrays_path,) = tmp_path.glob("cache/memories/*/arrays.bin")
    assert os.name == "nt" or not arrays_path.parent.stat().st_mode & 0o077
    os.truncate(arrays_path, 100)
    assert [look_up(), look_up()] == [("Sperr zu", 3)] * 2


def test_an_empty_memory_has_no_match_and_a_missing_one_is_an_error(tmp_path):
    (tmp_path / "empty.tsv").touch()
    memory = TranslationMemory([[tmp_path / "empty.tsv"]], LANGUAGES)
    assert (memory.find_exact_match("a"), memory.find_fuzzy_matches("a")) == (None, [])
    with pytest.raises(TulkurError, match=r"cannot read .*missing\.tmx"):
        TranslationMemory([[tmp_path / "missing.tmx"]], LANGUAGES)


def test_the_encoding_applies_only_to_files_that_need_it(tmp_path):
    corpora = [[tmp_path / "old.tsv"], [tmp_path / "new.tsv"]]
    corpora[0][0].write_text("Open it\tÖffne es\r\n", "cp1252")
    corpora[1][0].write_text("Close it\tSchließe es\n", "utf-8")
    with pytest.raises(TulkurError, match="memory_encoding"):
        TranslationMemory(corpora, LANGUAGES)
    memory = TranslationMemory(corpora, LANGUAGES, "cp1252")
    assert [find_text(memory, text) for text in ("Open it", "Close it")] == [
        "Öffne es",
        "Schließe es",
    ]


def test_retrieval_finds_what_an_exhaustive_search_finds(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "CHUNK_ENTRY_COUNT", 97)
    pairs = make_toy_pairs(500, longest=12)
    write_pairs(tmp_path / "memory.jsonl", pairs)
    memory = TranslationMemory([[tmp_path / "memory.jsonl"]], LANGUAGES)
    generator = random.Random(0)
    for source, _ in generator.sample(pairs, 30):
        words = source.split()
        words[generator.randrange(len(words))] = generator.choice(SOURCE_WORDS)
        expected = max(Levenshtein.normalized_similarity(words, text.split()) for text, _ in pairs)
        assert memory.find_fuzzy_matches(" ".join(words))[0].similarity == expected
    assert memory.find_fuzzy_matches("nothing in common") == []


def test_an_entry_that_shares_only_punctuation_is_no_match(tmp_path):
    pairs = [("Click New.", "Klicke auf Neu."), ("It skips all records too distant in time", "x")]
    write_pairs(tmp_path / "memory.jsonl", pairs)
    memory = TranslationMemory([[tmp_path / "memory.jsonl"]], LANGUAGES)
    assert [match.match.target for match in memory.find_fuzzy_matches("Distant worlds.")] == ["x"]


def test_a_post_edit_counts_at_once_in_every_reader_and_outranks_the_corpus(tmp_path):
    path = tmp_path / "edits.jsonl"
    write_pairs(tmp_path / "memory.jsonl", [("Open the file.", "Alt.")])
    writer = open_post_edits(path)
    reader = open_post_edits(path, corpora=[[tmp_path / "memory.jsonl"]])
    french = open_post_edits(path, (Language("en"), Language("fr")))
    assert find_text(reader, "Open the file.") == "Alt."
    writer.post_edits.append("Open the file.\r\n\r\nQuit", "Neu.\nEnde")
    assert [find_text(reader, text) for text in ("Open the file.", "Quit")] == ["Neu.", "Ende"]
    assert [match.match.target for match in reader.find_fuzzy_matches("Open a file.")] == ["Neu."]
    writer.post_edits.append("Open the file. Then go.", "Ganz neu. Dann geh.")
    assert find_text(reader, "Open the file.") == "Ganz neu."
    assert find_text(french, "Quit") is None
    assert len(list(Corpus(path))) == 3

    path.write_text(path.read_text().replace("Ende", "Schluss machen"))
    assert find_text(reader, "Quit") == "Schluss machen"
    path.unlink()
    assert find_text(reader, "Quit") is None


@pytest.mark.parametrize("kept_byte_count", [1, 20, -9, -1])
def test_post_edits_survive_a_torn_last_line(tmp_path, kept_byte_count):
    path = tmp_path / "edits.jsonl"
    open_post_edits(path).post_edits.append("Torn", "Zerrißen")
    torn_line = path.read_bytes()[:kept_byte_count]
    path.write_bytes(torn_line)
    memory = open_post_edits(path)
    memory.post_edits.append("Next", "Weiter")
    for reader in (memory, open_post_edits(path)):
        assert find_text(reader, "Next") == "Weiter"
        assert find_text(reader, "Torn") == ("Zerrißen" if kept_byte_count == -1 else None)


def test_concurrent_writers_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tulkur.translation.memory.post_edits.MIN_UNMERGED_ENTRY_COUNT", 2)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    memories = [open_post_edits(tmp_path / "edits.jsonl") for _ in range(3)]
    pairs = dict(make_toy_pairs(45))

    def add_and_find(position, source):
        memories[position % 3].post_edits.append(source, pairs[source])
        return find_text(memories[position % 2], source)

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(add_and_find, range(len(pairs)), pairs)) == [*pairs.values()]
    assert {source: find_text(memories[0], source) for source in pairs} == pairs
    assert len(memories[0].post_edits.get_indexes()) <= 5


def test_invalid_post_edits_and_files_are_refused(tmp_path):
    post_edits = open_post_edits(tmp_path / "edits.jsonl").post_edits
    for target, message in ((" ", "blank"), ("\ud800", "surrogate"), ("a" * 100_001, "limit")):
        with pytest.raises(TulkurError, match=message):
            post_edits.append("Open", target)
    assert not post_edits.path.read_bytes()
    (tmp_path / "memory.tmx").write_text("<tmx/>")
    with pytest.raises(TulkurError, match="is not UTF-8 JSON Lines"):
        open_post_edits(tmp_path / "memory.tmx")
    with pytest.raises(TulkurError, match="cannot open"):
        open_post_edits(tmp_path / "missing/edits.jsonl")
