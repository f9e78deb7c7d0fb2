"""Lists of names, the strict selection and the encoder in `prune`."""

import json
import random

import numpy as np
import pytest
from factories import LEXICON, SOURCE_WORDS, TARGET_WORDS, make_toy_pairs, read_scores, write_sides
from toy_encoder import install_encoder

from tulkur import TulkurError, prune_corpus
from tulkur.filtering.literalness import scorer
from tulkur.filtering.literalness.measures import VERSION_2_COLUMNS
from tulkur.filtering.literalness.structure import STRUCTURE_MEASURES

NAMES = "Abraham, Benjamin, Caleb, Daniel, Ephraim, Gideon, Hezekiah, Ishmael."
LITERAL_PAIRS = make_toy_pairs(200, longest=10)


def make_free_pair(seed):
    """Return a pair in which the last three of eight words are not translated."""
    generator = random.Random(seed)
    source_words = generator.sample(SOURCE_WORDS, 8)
    other_words = sorted(set(TARGET_WORDS) - set(map(LEXICON.get, source_words)))
    target_words = [*generator.sample(other_words, 3), *map(LEXICON.get, source_words[:5])]
    return " ".join(source_words[5:] + source_words[:5]), " ".join(target_words)


FREE_PAIRS = [make_free_pair(seed) for seed in range(20)]


def run_prune(directory, pairs, **options):
    """Prune `pairs`, and return the result and the rows of scores.tsv."""
    result = prune_corpus(write_sides(directory, pairs), directory / "out", **options)
    return result, read_scores(result.output_directory)


@pytest.mark.parametrize("system", [None, "dictionary", "encoder"])
@pytest.mark.parametrize("names", [NAMES, NAMES.lower(), "1914, 1918, 1939, 1945."])
def test_a_list_of_names_does_not_raise_a_score(tmp_path, monkeypatch, system, names):
    install_encoder(monkeypatch)
    dictionary = tmp_path / "words.tsv"
    dictionary.write_text("".join(f"{source}\t{target}\n" for source, target in LEXICON.items()))
    options = {None: {}, "dictionary": {"dictionary": dictionary}, "encoder": {"encoder": "toy"}}
    source, target = FREE_PAIRS[0]
    pairs = [(source, target), (f"{source} {names}", f"{target} {names}"), (names, names[:-1])]
    _, rows = run_prune(tmp_path, pairs + LITERAL_PAIRS, keep=1, **options[system])
    plain, listed, only_names = rows[:3]
    assert float(plain["names"]) == 0 < 0.4 < float(listed["names"])
    for name in ("score", "reproducibility", "one_to_one"):
        assert float(listed[name]) <= float(plain[name]) + 0.02, name
    assert (only_names["score"], only_names["reason"]) == ("0.0000", "only names")


def test_a_list_changes_no_structure_measure_and_keeps_its_links(tmp_path):
    words = SOURCE_WORDS[:4]
    source = " ".join(words)
    target = "{0} {2} {1} {3}".format(*map(LEXICON.get, words))
    pairs = [(source, target), (f"{NAMES} {source}", f"{NAMES} {target}")]
    _, (plain, listed, *_) = run_prune(tmp_path, pairs + LITERAL_PAIRS, keep=1)
    assert float(plain["crossings"]) > 0
    assert [listed[name] for name in STRUCTURE_MEASURES] == [
        plain[name] for name in STRUCTURE_MEASURES
    ]
    assert len((tmp_path / "out/alignments.txt").read_text().splitlines()[1].split()) == 20


def test_single_names_and_capitals_are_not_a_list(tmp_path):
    source, target = LITERAL_PAIRS[0]
    pairs = [(f"Abraham {source} Caleb Daniel", f"Abraham {target} Caleb Daniel")]
    pairs += [(source.upper(), target.upper()) for source, target in LITERAL_PAIRS]
    _, rows = run_prune(tmp_path, pairs)
    assert {row["names"] for row in rows} == {"0"}


def test_strict_keeps_the_pairs_that_the_report_counts(tmp_path):
    pairs = LITERAL_PAIRS + FREE_PAIRS
    result, _ = run_prune(tmp_path, pairs, keep=1)
    assert (result.kept, result.word_for_word) == (220, 200)
    assert "200 of the 220 kept pairs (91%)" in (tmp_path / "out/report.html").read_text("utf-8")
    _, rows = run_prune(tmp_path, pairs, strict=True)
    assert [row["kept"] for row in rows] == ["1"] * 200 + ["0"] * 20
    assert run_prune(tmp_path, pairs, strict=True, keep_count=5)[0].word_for_word == 5
    minimums = {"one-to-one": 0, "reproducibility": 0}
    assert run_prune(tmp_path, pairs, strict=True, min=minimums)[0].kept == 220
    assert run_prune(tmp_path, FREE_PAIRS, strict=True, overwrite=True)[0].kept == 0


def test_an_encoder_ranks_a_corpus_that_is_too_small_for_counts(tmp_path, monkeypatch):
    pairs = LITERAL_PAIRS[:4] + FREE_PAIRS[:4]
    with pytest.raises(TulkurError, match=r"requires .*encoder"):
        run_prune(tmp_path, pairs, min={"similarity": 0.5})
    install_encoder(monkeypatch)
    for options in ({"keep": 0.5}, {"strict": True}, {"min": {"similarity": 0.8}}):
        _, rows = run_prune(tmp_path, pairs, encoder="toy", **options)
        assert [row["kept"] for row in rows] == ["1"] * 4 + ["0"] * 4
    with pytest.raises(TulkurError, match="the encoder changed"):
        run_prune(tmp_path, pairs)
    install_encoder(monkeypatch, lexicon={})
    with pytest.raises(TulkurError, match="the encoder changed"):
        run_prune(tmp_path, pairs, encoder="toy")


def test_chunks_of_version_2_are_selected_from_or_scored_again(tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "CHUNK_SIZE", 100)
    pairs = LITERAL_PAIRS + FREE_PAIRS
    _, expected = run_prune(tmp_path, pairs)
    chunk_paths = sorted(tmp_path.glob("out/measures/chunk-*.npz"))
    for path in chunk_paths:
        with np.load(path) as file:
            arrays = {name: file[name] for name in file if name != "column_names"}
        np.savez(path, **arrays | {"table": arrays["table"][:, : len(VERSION_2_COLUMNS)]})
    assert run_prune(tmp_path, pairs, strict=True)[0].kept == 200
    with pytest.raises(TulkurError, match="without the measure 'names'"):
        run_prune(tmp_path, pairs, max={"names": 0})

    manifest_path = tmp_path / "out/measures/run.json"
    manifest = json.loads(manifest_path.read_text()) | {"version": 2}
    del manifest["method"]
    manifest_path.write_text(json.dumps(manifest))
    chunk_paths[-1].unlink()
    assert run_prune(tmp_path, pairs)[1] == expected
