"""`filter --encoder` and `estimate`."""

import itertools
import logging
import random
import zlib

import numpy as np
import pytest
from encoder_models import write_encoder
from factories import LEXICON, TARGET_WORDS, make_toy_pairs, read_scores, write_sides

from tulkur import TulkurError, estimate_quality, filter_corpus
from tulkur.cli.main import build_app
from tulkur.encoding import encoder as encoder_module
from tulkur.encoding.settings import EncoderRuntimeSettings
from tulkur.filtering.noise import cascade, encoder_stage
from tulkur.filtering.quality import baseline, estimate
from tulkur.text.encoder import EncodedText
from tulkur.utils.lines import read_lines

WIDTH = 256


class DictionaryEncoder(encoder_module.Encoder):
    """Gives a toy word and its translation the same random vector."""

    def __init__(self, lexicon=LEXICON):
        self.lexicon = lexicon
        self.settings = EncoderRuntimeSettings()
        self.layer = 1
        self.text_count = 0

    @property
    def digest(self):
        return {"sha256": str(len(self.lexicon))}

    def embed_word(self, word):
        seed = zlib.crc32(self.lexicon.get(word.lower(), word.lower()).encode())
        return np.random.default_rng(seed).standard_normal(WIDTH, np.float32)

    def encode_words(self, texts, need_sentence_vectors=False):
        self.text_count += len(texts)
        results = []
        for words in texts:
            vectors = np.array(list(map(self.embed_word, words)))
            total = vectors.sum(axis=0)
            results.append(
                EncodedText(vectors, np.arange(len(words)), total / np.linalg.norm(total))
            )
        return results


@pytest.fixture
def encoder(monkeypatch):
    """A `DictionaryEncoder`, which `filter` loads for any name."""
    encoder = DictionaryEncoder()
    monkeypatch.setattr(baseline, "REFERENCE_PAIRS", make_toy_pairs(8, seed=99))
    monkeypatch.setattr(encoder_module, "load_encoder", lambda settings, **options: encoder)
    return encoder


def make_noisy_pairs(pair_count):
    """Return pairs of which every third is misaligned, and a mask of the good ones."""
    pairs = make_toy_pairs(pair_count, longest=12)
    generator = random.Random(0)
    for index in range(0, pair_count, 3):
        source, target = pairs[index]
        other_words = [word for word in TARGET_WORDS if word not in target.split()]
        pairs[index] = (source, " ".join(generator.sample(other_words, len(source.split()))))
    return pairs, np.arange(pair_count) % 3 > 0


def run_filter(directory, pairs, **options):
    """Filter `pairs`, and return the columns of scores.tsv."""
    filter_corpus(write_sides(directory, pairs), directory / "out", skip=["language"], **options)
    rows = read_scores(directory / "out")
    return {
        name: np.array([row[name] for row in rows], str if name == "reason" else float)
        for name in rows[0]
    }


def test_a_hundred_pairs_are_filtered_without_clean_text(tmp_path, encoder):
    pairs, is_good = make_noisy_pairs(100)
    columns = run_filter(tmp_path, pairs, encoder="toy")
    assert (columns["kept"] == is_good).all()
    assert set(columns["reason"]) == {"", "misaligned"}
    assert "Encoder: misaligned" in (tmp_path / "out/report.html").read_text("utf-8")


def test_only_doubtful_pairs_are_encoded_and_only_once(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(encoder_stage, "MIN_PAIRS_FOR_STRONG_ALIGNER", 100)
    monkeypatch.setattr(cascade, "CHUNK_SIZE", 64)
    pairs, is_good = make_noisy_pairs(400)
    fast_scores = run_filter(tmp_path, pairs)["score"]
    columns = run_filter(tmp_path, pairs, encoder="toy", fast=True)
    min_score, max_score = encoder_stage.DOUBTFUL_SCORES
    is_doubtful = (fast_scores > min_score) & (fast_scores <= max_score)
    assert 0 < is_doubtful.mean() < 0.7
    assert (np.isnan(columns["similarity"]) != is_doubtful).all()
    assert (columns["score"] == fast_scores)[~is_doubtful].all()
    assert (columns["kept"] == is_good).mean() > 0.98

    encoder.text_count = 0
    assert run_filter(tmp_path, pairs, encoder="toy", keep=0.1)["kept"].sum() == 40
    assert (run_filter(tmp_path, pairs)["score"] == fast_scores).all()
    assert encoder.text_count == 0
    (records_path,) = tmp_path.glob("out/measures/encoder-*.bin")
    records_path.write_bytes(records_path.read_bytes()[:2001])
    assert (run_filter(tmp_path, pairs, encoder="toy")["score"] == columns["score"]).all()


def test_an_encoder_without_the_languages_rejects_nothing(tmp_path, encoder, monkeypatch, caplog):
    reference_pairs = [(f"a{index} b{index}", f"a{index} b{index}") for index in range(8)]
    monkeypatch.setattr(baseline, "REFERENCE_PAIRS", reference_pairs)
    encoder.lexicon = {}
    pairs, is_good = make_noisy_pairs(400)
    with caplog.at_level(logging.WARNING):
        columns = run_filter(tmp_path, pairs, encoder="toy")
    assert (columns["kept"] == is_good).mean() > 0.95
    assert "may not support these languages" in caplog.text


def test_each_defect_lowers_the_estimate(encoder):
    source_words = list(LEXICON)[:10]
    source = " ".join([*source_words, "Anna", "12"])
    words = [*map(LEXICON.get, source_words), "Anna", "12"]
    defective_targets = {
        "name": [*words[:-2], "Boris", "12"],
        "number": [*words[:-1], "17"],
        "omission": words[4:],
        "addition": [*words, *list(LEXICON.values())[10:14]],
        "loop": [*words[:3] * 4, *words[3:]],
        "copy": source.split(),
    }
    targets = [words, *defective_targets.values()]
    best, *scores = estimate_quality([(source, " ".join(text)) for text in targets], encoder)
    assert best > 0.95
    for name, score in zip(defective_targets, scores, strict=True):
        assert 0 <= score < best - 0.02, name
    assert scores[-1] < 0.2


def test_estimates_are_streamed_and_independent(encoder, monkeypatch):
    monkeypatch.setattr(estimate, "CHUNK_SIZE", 7)
    pairs, _ = make_noisy_pairs(20)
    expected = [score for pair in pairs for score in estimate_quality([pair], encoder)]
    assert list(itertools.islice(estimate_quality(itertools.cycle(pairs), encoder), 20)) == expected


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([("a", "b"), ("a", None)], {}, "pair 2: expected two strings"),
        (iter(["ab"]), {}, "pair 1: expected two strings"),
        ([("a " * 2001, "b")], {}, "pair 1 has 2001 words"),
        ([("a", "b")], {"encoder_layer": 1}, "already loaded"),
    ],
)
def test_invalid_input_to_estimate_is_refused(encoder, pairs, options, message):
    with pytest.raises(TulkurError, match=message):
        list(estimate_quality(pairs, encoder, **options))


def test_the_commands_run_a_real_encoder(tmp_path, caplog):
    model = tmp_path / "encoder"
    write_encoder(model)
    pairs = [*make_toy_pairs(5), ("", " "), ("source", ""), ("\u200b", "!")]
    corpus = write_sides(tmp_path, pairs)
    output_path = tmp_path / "scores.txt"
    arguments = ["estimate", *map(str, corpus), f"--encoder={model}", f"-o={output_path}"]
    with caplog.at_level(logging.WARNING):
        build_app()(arguments, result_action="return_value")
    assert "Use a multilingual sentence encoder" in caplog.text
    lines = list(read_lines(output_path))
    assert lines[5:7] == ["", "0.0000"]
    actual = [float(line) if line else None for line in lines]
    assert actual == pytest.approx(list(estimate_quality(pairs, model)), abs=1e-4)

    similarities = run_filter(tmp_path, pairs, encoder=model)["similarity"]
    sources, targets = map(encoder_module.Encoder(model).encode, zip(*pairs[:5], strict=True))
    assert similarities[:5] == pytest.approx((sources * targets).sum(axis=1), abs=1e-3)
    assert np.isnan(similarities[5:]).all()
