"""The word aligner, through its Python API and its command."""

import json
import random

import pytest
from factories import LEXICON, make_toy_pairs, write_sides

from tulkur import Aligner, TulkurError, evaluate
from tulkur.alignment.aligner import sample_pairs
from tulkur.alignment.corpus import align_files
from tulkur.alignment.settings import AlignmentSettings
from tulkur.utils.lines import read_lines

MAX_SENTENCE_LENGTH = 12


def make_aligned_pairs(pair_count, seed=0):
    """Return toy pairs with two adjacent words swapped and one inserted, and their gold links."""
    generator = random.Random(seed)
    pairs = []
    gold_links = []
    for source, target in make_toy_pairs(pair_count, seed, MAX_SENTENCE_LENGTH):
        target_words = target.split()
        index = generator.randrange(2)
        target_words[index], target_words[index + 1] = target_words[index + 1], target_words[index]
        target_words.insert(generator.randrange(len(target_words)), "tu")
        pairs.append((source, " ".join(target_words)))
        links = [
            f"{i}-{target_words.index(LEXICON[word])}" for i, word in enumerate(source.split())
        ]
        gold_links.append(" ".join(links))
    return pairs, gold_links


def align_to_lines(aligner, pairs):
    return [str(alignment) for alignment in aligner.align(pairs)]


PAIRS, GOLD_LINKS = make_aligned_pairs(600)


@pytest.fixture(scope="module")
def aligner():
    return Aligner.fit(PAIRS)


def test_error_rate_is_low_on_training_pairs_and_unseen_pairs(aligner):
    for pairs, gold_links in ((PAIRS, GOLD_LINKS), make_aligned_pairs(50, seed=1)):
        assert evaluate("aer", align_to_lines(aligner, pairs), [gold_links]).score < 2


def test_result_is_independent_of_thread_count_input_order_and_batch(aligner):
    expected = list(aligner.align(PAIRS))
    assert list(Aligner.fit(PAIRS[::-1] * 2, threads=3).align(PAIRS, threads=1)) == expected
    assert list(aligner.align(PAIRS[5:6])) == expected[5:6]


def test_save_and_load_preserve_links_and_lexicon(aligner, tmp_path):
    aligner.save(tmp_path)
    loaded = Aligner.load(tmp_path)
    unseen_pairs, _ = make_aligned_pairs(20, seed=2)
    pairs = PAIRS + unseen_pairs
    assert list(loaded.align(pairs)) == list(aligner.align(pairs))
    assert list(loaded.lexicon()) == list(aligner.lexicon())
    with pytest.raises(TulkurError, match="already"):
        aligner.save(tmp_path)
    (tmp_path / "aligner.safetensors").write_bytes(b"")
    with pytest.raises(TulkurError, match="cannot load"):
        Aligner.load(tmp_path)


@pytest.mark.parametrize("options", [{"sample": 10}, {"dictionary": "words.tsv"}])
def test_trained_aligner_rejects_training_options(aligner, tmp_path, options):
    aligner.save(tmp_path)
    with pytest.raises(TulkurError, match="applies only to training"):
        Aligner.load(tmp_path, **options)
    with pytest.raises(TulkurError, match="applies only to training"):
        next(aligner.align(PAIRS, **options))


def test_lexicon_recovers_the_toy_dictionary(aligner):
    assert {entry.source: entry.target for entry in aligner.lexicon(0.5)} == LEXICON


def test_repr_shows_vocabulary_sizes_and_explicit_options():
    aligner = Aligner.fit([("a b", "c d e")], sample=5)
    assert repr(aligner) == "Aligner(source_words=2, target_words=3, sample=5)"


def test_spelling_and_dictionary_link_the_words_of_a_single_pair(tmp_path):
    pair = ("kolibri Moskva zzz yyy", "Москва www colibrí xxx")
    assert {(0, 2), (1, 0)} <= set(next(Aligner.fit([pair]).align([pair])).links)
    (tmp_path / "words.tsv").write_text("zzz\txxx\nyyy\twww\n")
    seeded = Aligner.fit([pair], dictionary=tmp_path / "words.tsv")
    assert next(seeded.align([pair])).links == [(0, 2), (1, 0), (2, 3), (3, 1)]


def test_blank_and_overlong_pairs_get_empty_lines(aligner):
    pairs = [("", ""), ("a", " "), ("a " * 1001, "b"), PAIRS[0]]
    assert align_to_lines(aligner, pairs) == ["", "", "", str(next(aligner.align(PAIRS)))]
    assert align_to_lines(Aligner.fit(pairs[:2]), pairs[:2]) == ["", ""]


def test_sample_is_bounded_distinct_and_excludes_untranslated_copies():
    sample = sample_pairs([*PAIRS, *PAIRS, ("same", "same")], 100)
    assert len(set(sample)) == 100
    assert sample == sample_pairs(PAIRS[::-1], 100)
    assert ("same", "same") not in sample_pairs([("same", "same"), *PAIRS], 10_000)


def test_command_reads_fast_align_input_as_tokenized(tmp_path, tulkur_command):
    text = "".join(f"{source} x,y ||| {target} x,y\n" for source, target in PAIRS[:200]) + "\n"
    lexicon_path = tmp_path / "lexicon.tsv"
    result = tulkur_command("align", "-", "--save", tmp_path, "--lexicon", lexicon_path, stdin=text)
    lines = result.stdout.split("\n")
    assert len(lines) == 202
    assert lines[200] == ""
    source, target = PAIRS[0]
    assert lines[0].endswith(f"{len(source.split())}-{len(target.split())}")

    result = tulkur_command("align", "-", "-m", tmp_path, "--style", "json", stdin=text)
    record = json.loads(result.stdout.split("\n")[0])
    assert " ".join(f"{i}-{j}" for i, j in record["links"]) == lines[0]
    assert record["source"][-1] == "x,y"
    assert "x,y\tx,y\t1" in lexicon_path.read_text()


def test_interrupted_run_resumes(tmp_path, monkeypatch, aligner):
    files = write_sides(tmp_path, PAIRS)
    output_path = tmp_path / "out"
    original_align = Aligner.align
    input_sizes = []

    def align_until_interrupted(self, pairs):
        pairs = list(pairs)
        input_sizes.append(len(pairs))
        yield from original_align(self, pairs[:400])
        if len(pairs) > 400:
            raise KeyboardInterrupt

    def run_job():
        options = {"model": None, "save": None, "lexicon": None, "style": "links"}
        align_files(files, str(output_path), AlignmentSettings(), **options, overwrite=False)

    expected = align_to_lines(aligner, PAIRS)
    monkeypatch.setattr(Aligner, "align", align_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_job()
    assert not output_path.exists()
    run_job()
    assert list(read_lines(output_path)) == expected
    assert input_sizes == [600, 200]


def test_error_rate_on_real_text_is_below_eflomal(shared):
    def read_split(split, suffix):
        return list(read_lines(shared / f"data/xl-wa/en-es.{split}.{suffix}.gz"))

    pairs = []
    for split in ("dev", "silver"):
        pairs += zip(read_split(split, "en"), read_split(split, "es"), strict=True)
    gold_links = read_split("dev", "align")
    lines = align_to_lines(Aligner.fit(pairs, tokenized=True), pairs[: len(gold_links)])
    assert evaluate("aer", lines, [gold_links]).score < 17
