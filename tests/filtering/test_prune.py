"""The measures of literalness, and what `prune` writes."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
from factories import LEXICON, SOURCE_WORDS, TARGET_WORDS, make_toy_pairs, read_scores, write_sides

from tulkur import TulkurError, prune_corpus
from tulkur.filtering.literalness import scorer
from tulkur.filtering.literalness.apertium import ApertiumMode
from tulkur.filtering.literalness.reproducibility import compute_max_matching_size
from tulkur.filtering.literalness.scorer import LiteralnessScorer
from tulkur.filtering.literalness.structure import STRUCTURE_MEASURES, measure_structure
from tulkur.utils.lines import read_lines


def make_free_pairs(pair_count):
    """Return toy pairs in which half of the target's words are random and all are shuffled."""
    generator = random.Random(0)
    pairs = []
    for source, target in make_toy_pairs(pair_count, seed=1, longest=10):
        words = target.split()
        words[::2] = generator.choices(TARGET_WORDS, k=len(words[::2]))
        pairs.append((source, " ".join(generator.sample(words, len(words)))))
    return pairs


LITERAL_PAIRS = make_toy_pairs(300, longest=10)
PAIRS = LITERAL_PAIRS + make_free_pairs(100)


def run_prune(directory, pairs, **options):
    """Prune `pairs`, and return the rows of scores.tsv."""
    result = prune_corpus(write_sides(directory, pairs), directory / "out", **options)
    return read_scores(result.output_directory)


def measure_pair(links, source_length, target_length):
    (row,) = measure_structure(
        np.array([0, len(links)]),
        np.array(links, np.int16).reshape(-1, 2),
        np.array([[source_length, target_length]]),
    )
    return dict(zip(STRUCTURE_MEASURES, row, strict=True))


def test_the_structure_measures():
    reordered = measure_pair([(0, 2), (1, 1), (2, 0), (3, 3)], 4, 4)
    assert (reordered["kendall_tau"], reordered["chunks"], reordered["crossings"]) == (0, 0, 0.5)
    assert measure_pair([(0, 0), (0, 1), (1, 2), (3, 3)], 4, 6) == pytest.approx(
        {"unaligned_source": 1 / 4, "unaligned_target": 2 / 6, "unaligned": 3 / 10}
        | {"fertility_mean": 8 / 7, "fertility_max": 2, "one_to_one": 4 / 10}
        | {"crossings": 0, "kendall_tau": 1, "chunks": 1}
    )
    assert measure_pair([], 2, 2)["unaligned"] == 1


def test_the_matching_agrees_with_exhaustive_search():
    generator = random.Random(0)
    for _ in range(100):
        candidates = [generator.sample(range(5), generator.randint(0, 3)) for _ in range(5)]
        assignments = itertools.product(*([*targets, None] for targets in candidates))
        expected = max(len(set(assignment) - {None}) for assignment in assignments)
        assert compute_max_matching_size(candidates) == expected


def test_literal_pairs_are_kept_and_every_pair_is_written(tmp_path):
    pairs = [*PAIRS, ("", "x"), ("same text", "same text"), ("a " * 1500, "b")]
    rows = run_prune(tmp_path, pairs, keep=0.5)
    assert [int(row["line"]) for row in rows] == list(range(1, 404))
    assert [row["reason"] for row in rows[-3:]] == ["empty", "untranslated copy", "too long"]
    is_kept = [row["kept"] == "1" for row in rows]
    assert is_kept.count(True) == 202 == is_kept[:300].count(True)
    assert [not row["reason"] for row in rows] == is_kept
    kept_sources = list(read_lines(tmp_path / "out/kept.xx"))
    assert kept_sources == [source for source, _ in itertools.compress(pairs, is_kept)]
    assert len(list(read_lines(tmp_path / "out/rejected.yy"))) == 201
    alignments = read_lines(tmp_path / "out/alignments.txt")
    for source, links in zip(kept_sources, alignments, strict=True):
        assert links == " ".join(f"{index}-{index}" for index in range(len(source.split())))


def test_reselection_does_not_rescore(tmp_path, monkeypatch):
    run_prune(tmp_path, PAIRS)
    monkeypatch.setattr(LiteralnessScorer, "score_corpus", None)
    assert [row["kept"] for row in run_prune(tmp_path, PAIRS, keep_count=7)].count("1") == 7
    limits = {"min_score": 0.4, "min": {"reproducibility": 0.9}, "max": {"crossings": 0}}
    for row in run_prune(tmp_path, PAIRS, **limits):
        meets_minimums = float(row["score"]) >= 0.4 and float(row["reproducibility"]) >= 0.9
        assert (row["kept"] == "1") == (meets_minimums and float(row["crossings"]) == 0)
    with pytest.raises(TulkurError, match="the corpus changed"):
        run_prune(tmp_path, PAIRS[1:])
    with pytest.raises(TulkurError, match="no measure"):
        run_prune(tmp_path, PAIRS, min={"beauty": 1})
    kept_corpus = [tmp_path / "out/kept.xx", tmp_path / "out/kept.yy"]
    with pytest.raises(TulkurError, match="would be overwritten"):
        prune_corpus(kept_corpus, tmp_path / "out", overwrite=True)


def test_overwriting_leaves_no_pairs_of_the_earlier_run(tmp_path):
    run_prune(tmp_path, PAIRS)
    (tmp_path / "out/kept.notes").write_text("the user's file")
    lines = (f"{source}\t{target}\n" for source, target in PAIRS)
    (tmp_path / "pairs.tsv").write_text("".join(lines), "utf-8")
    prune_corpus(tmp_path / "pairs.tsv", tmp_path / "out", overwrite=True)
    assert {path.name for path in tmp_path.glob("out/kept.*")} == {"kept.notes", "kept.tsv"}


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    expected = run_prune(tmp_path, PAIRS)
    score_chunk = LiteralnessScorer._score_chunk
    first_sources = []

    def interrupt_third_chunk(self, aligner, rows):
        first_sources.append(rows[0][0])
        if len(first_sources) == 3:
            raise KeyboardInterrupt
        return score_chunk(self, aligner, rows)

    monkeypatch.setattr(scorer, "CHUNK_SIZE", 100)
    monkeypatch.setattr(LiteralnessScorer, "_score_chunk", interrupt_third_chunk)
    with pytest.raises(KeyboardInterrupt):
        run_prune(tmp_path, PAIRS, overwrite=True, threads=1)
    assert run_prune(tmp_path, PAIRS) == expected
    assert first_sources.count(PAIRS[0][0]) == 1


def test_a_pair_is_scored_without_the_counts_of_itself_and_its_duplicates(tmp_path):
    source = "qqq wwx xxy yyz zzq"
    target = "ttu uuv vvk kkh hht"
    copies = [(source, target), (source, target), (source.upper(), target)]
    rows = run_prune(tmp_path, LITERAL_PAIRS + copies)
    min_literal_score = min(float(row["score"]) for row in rows[:-3])
    for row in rows[-3:]:
        assert (float(row["unknown"]), float(row["reproducibility"])) == (1, 0)
        assert float(row["score"]) < min_literal_score


def test_literal_phrases_are_extracted_from_free_pairs(tmp_path):
    source = SOURCE_WORDS[:10]
    target = [*TARGET_WORDS[20:26], *map(LEXICON.get, source[6:])]
    run_prune(tmp_path, [(" ".join(source), " ".join(target)), *LITERAL_PAIRS])
    expected = f"1\t{' '.join(source[6:])}\t{' '.join(target[6:])}"
    assert list(read_lines(tmp_path / "out/phrases.tsv"))[1] == expected


@pytest.mark.parametrize("system", ["dictionary", "mt_output"])
def test_an_unknown_word_is_counted_separately(tmp_path, system):
    oov_word = SOURCE_WORDS[0]
    lexicon = {source: target for source, target in LEXICON.items() if source != oov_word}
    lines = map("\t".join, lexicon.items())
    if system == "mt_output":
        lines = (
            " ".join(lexicon.get(word, f"*{word}") for word in source.split())
            for source, _ in PAIRS
        )
    (tmp_path / "system.tsv").write_text("".join(f"{line}\n" for line in lines))
    rows = run_prune(tmp_path, PAIRS, **{system: tmp_path / "system.tsv"})
    for row, (source, _) in zip(rows, LITERAL_PAIRS, strict=False):
        assert float(row["reproducibility"]) == 1
        assert (float(row["unknown"]) > 0) == (oov_word in source.split())
    assert np.mean([float(row["reproducibility"]) for row in rows[300:]]) < 0.65
    oov_count = sum(source.split().count(oov_word) for source, _ in PAIRS)
    assert list(read_lines(tmp_path / "out/gaps.tsv")) == [
        "word\tcount",
        f"{oov_word}\t{oov_count}",
    ]


def test_lemmas_come_from_simplemma_or_a_table(tmp_path):
    (tmp_path / "mt").write_text("the mouse goes\n")
    (tmp_path / "table.tsv").write_text("mice\tmouse\n")
    for options, expected in (
        ({}, 1 / 3),
        ({"lemmas": ["none", str(tmp_path / "table.tsv")]}, 2 / 3),
        ({"langs": ("fo", "en")}, 1),
    ):
        options |= {"mt_output": tmp_path / "mt", "overwrite": True}
        (row,) = run_prune(tmp_path, [("mýsnar fóru", "the mice went")], **options)
        assert float(row["reproducibility"]) == pytest.approx(expected, abs=1e-4)


def test_a_model_can_be_the_mt_system(tmp_path, toy_run):
    values = [float(row["reproducibility"]) for row in run_prune(tmp_path, PAIRS, model=toy_run)]
    assert np.mean(values[:300]) > 0.85 > 0.65 > np.mean(values[300:])


def test_markup_and_formulas_are_escaped_and_invalid_bytes_reject_one_pair(tmp_path):
    prefix = "=cmd <script>"
    pairs = [(prefix + source, prefix + target) for source, target in PAIRS[250:350]]
    corpus = write_sides(tmp_path, pairs)
    for path in corpus:
        path.write_bytes(path.read_bytes() + path.name.encode() + b"\xff\n")
    prune_corpus(corpus, tmp_path / "out", tokenized=True)
    assert read_scores(tmp_path / "out")[-1]["reason"] == "does not decode"
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;script&gt;" in report
    assert "<script" not in report
    assert "\t=" not in (tmp_path / "out/phrases.tsv").read_text()


@pytest.fixture
def apertium_mode():
    try:
        return ApertiumMode("spa-ita", None)
    except TulkurError:
        pytest.skip("needs apertium with the spa-ita pair")


def test_apertium_translates_lines_independently(apertium_mode):
    lines = ["la casa", "roja", "", "a ^b$ [c] \\ <d> @e /f {g}", "el\0niño\r", "nin\u0303o"]
    translations = apertium_mode.translate(lines)
    assert translations == [apertium_mode.translate([line])[0] for line in lines]
    assert translations[-1] == "bambino"
    assert "[" in translations[3]


def test_apertium_provides_lemmas_tags_and_unknown_words(tmp_path, apertium_mode):
    pairs = [
        ("Los niños comen pan.", "I bambini mangiano pane."),
        ("El zorglub come pan.", "Il marziano mangia pane."),
        ("Los niños comen pan.", "È ora di merenda!"),
    ]
    shutil.copytree(apertium_mode.directory / "modes", tmp_path / "pair/modes")
    options = {"apertium": "spa-ita", "apertium_dir": tmp_path / "pair", "keep_count": 2}
    rows = run_prune(tmp_path, pairs, **options)
    assert [float(row["reproducibility"]) for row in rows] == [1, 1, 0]
    assert list(read_lines(tmp_path / "out/gaps.tsv"))[1:] == ["zorglub\t1"]
    first_record = json.loads(next(read_lines(tmp_path / "out/alignments.jsonl")))
    assert first_record["source_analyses"][1] == "niño<n><m><pl>"
    assert first_record["target_lemmas"][1] == "bambino"


@pytest.mark.usefixtures("apertium_mode")
def test_apertium_losing_text_is_an_error(tmp_path):
    (tmp_path / "modes").mkdir()
    (tmp_path / "modes/spa-ita.mode").write_text("head -z -n 1")
    with pytest.raises(TulkurError, match="lines for 2"):
        ApertiumMode("spa-ita", tmp_path).translate(["uno", "dos"])
    with pytest.raises(TulkurError, match="Available modes: spa-ita"):
        ApertiumMode("spa-xyz", tmp_path)
