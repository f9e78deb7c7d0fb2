"""Word alignment with a pretrained encoder."""

import random

import numpy as np
import pytest
from encoder_models import write_encoder
from factories import LEXICON, SOURCE_WORDS, make_toy_pairs, write_sides
from toy_encoder import ToyEncoder, install_encoder

from tulkur import Aligner, TulkurError
from tulkur.alignment import aligner as aligner_module
from tulkur.alignment import similarity
from tulkur.cli.main import run_command
from tulkur.utils.lines import read_lines


def make_shuffled_pairs(pair_count):
    """Return toy pairs whose target words are in random order, and their links."""
    generator = random.Random(0)
    pairs = []
    expected_links = []
    for source, target in make_toy_pairs(pair_count, longest=10):
        words = target.split()
        shuffled_words = generator.sample(words, len(words))
        pairs.append((source, " ".join(shuffled_words)))
        expected_links.append([(i, shuffled_words.index(word)) for i, word in enumerate(words)])
    return pairs, expected_links


PAIRS, EXPECTED_LINKS = make_shuffled_pairs(40)


def list_links(aligner, pairs, **options):
    return [alignment.links for alignment in aligner.align(pairs, **options)]


def run_align(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(["align", *map(str, arguments)])


@pytest.mark.parametrize("pair_count", [1, 40])
def test_a_tiny_corpus_is_aligned(monkeypatch, pair_count):
    install_encoder(monkeypatch)
    pairs = PAIRS[:pair_count]
    aligner = Aligner.fit(pairs, encoder="toy")
    assert list_links(aligner, pairs) == EXPECTED_LINKS[:pair_count]
    assert list_links(aligner, pairs, encoder=None) != EXPECTED_LINKS[:pair_count]


def test_a_compound_gets_a_link_for_each_part(monkeypatch):
    install_encoder(monkeypatch)
    source_words = SOURCE_WORDS[:5]
    target = "{} {}+{} {} {}".format(*map(LEXICON.get, source_words))
    aligner = Aligner.fit([], encoder="toy", tokenized=True)
    (links,) = list_links(aligner, [(" ".join(source_words), target)])
    assert links == [(0, 0), (1, 1), (2, 1), (3, 2), (4, 3)]


def test_the_counts_decide_in_a_language_that_the_encoder_does_not_know(monkeypatch):
    install_encoder(monkeypatch, lexicon={})
    pairs = make_toy_pairs(200)
    aligner = Aligner.fit(pairs)
    assert list(aligner.align(pairs, encoder="toy")) == list(aligner.align(pairs))


def test_posteriors_do_not_depend_on_the_batches(monkeypatch):
    word_pairs = [(source.split(), target.split()) for source, target in PAIRS]
    word_pairs[3:3] = [([], ["a"]), (["+"], ["+", "b"]), (["a"] * 1001, ["b"])]
    aligner = Aligner.fit(PAIRS)
    expected = aligner.encode_and_compute_posteriors(word_pairs, ToyEncoder())
    monkeypatch.setattr(similarity, "ENCODER_BATCH_SIZE", 4)
    encoder = ToyEncoder()
    np.testing.assert_equal(aligner.encode_and_compute_posteriors(word_pairs, encoder), expected)
    assert np.isfinite(expected.values).all()
    assert max(map(len, encoder.batches)) == 8
    assert max(len(words) for texts in encoder.batches for words in texts) <= 10


def test_a_saved_aligner_works_with_any_encoder_or_none(tmp_path, monkeypatch):
    install_encoder(monkeypatch)
    corpus = write_sides(tmp_path, PAIRS)
    directory = tmp_path / "aligner"
    run_align(*corpus, "--save", directory, "--encoder", "toy", "-o", tmp_path / "first")
    run_align(*corpus, "-m", directory, "--encoder", "toy", "-o", tmp_path / "loaded")
    run_align(*corpus, "--save", directory, "-o", tmp_path / "plain")
    for name, options in (
        ("first", {"encoder": "toy"}),
        ("loaded", {"encoder": "toy"}),
        ("plain", {}),
    ):
        expected = list(map(str, Aligner.fit(PAIRS, **options).align(PAIRS)))
        assert list(read_lines(tmp_path / name)) == expected


@pytest.mark.parametrize("changes_encoder", [False, True])
def test_a_run_resumes_only_with_the_same_encoder(tmp_path, monkeypatch, changes_encoder):
    monkeypatch.setattr(aligner_module, "ENCODER_BATCH_SIZE", 10)
    arguments = [*write_sides(tmp_path, PAIRS), "--encoder", "toy", "-o", tmp_path / "links"]
    failing_encoder = install_encoder(monkeypatch, {} if changes_encoder else LEXICON)

    def encode_two_batches(texts):
        if len(failing_encoder.batches) == 2:
            raise TulkurError("out of memory")
        return ToyEncoder.encode_words(failing_encoder, texts)

    failing_encoder.encode_words = encode_two_batches
    with pytest.raises(TulkurError, match="out of memory"):
        run_align(*arguments)
    encoder = install_encoder(monkeypatch)
    run_align(*arguments)
    assert len(encoder.batches) == (4 if changes_encoder else 2)
    expected = [" ".join(f"{i}-{j}" for i, j in links) for links in EXPECTED_LINKS]
    assert list(read_lines(tmp_path / "links")) == expected


def test_a_real_encoder_is_loaded_and_its_files_are_protected(tmp_path):
    directory = tmp_path / "encoder"
    write_encoder(directory)
    text = " ".join(SOURCE_WORDS[:6])
    aligner = Aligner.fit([], encoder=directory, precision="float32", threads=1)
    assert list_links(aligner, [(text, text), ("", "a")]) == [[(i, i) for i in range(6)], []]
    corpus = write_sides(tmp_path, PAIRS)
    with pytest.raises(TulkurError, match="is also the input"):
        run_align(*corpus, "--encoder", directory, "-o", directory / "config.json")
    with pytest.raises(TulkurError, match="missing"):
        run_align(*corpus, "--encoder", tmp_path / "missing", "--save", tmp_path / "aligner")
    assert not (tmp_path / "aligner/aligner.json").exists()
