"""What `filter` keeps and writes."""

import json
import random
import subprocess
import sys
import time
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from factories import TARGET_WORDS, make_toy_pairs, read_scores, write_sides

from tulkur import Translator, TulkurError, filter_corpus, train
from tulkur.filtering.noise import cascade, score_store
from tulkur.filtering.noise.models import compute_fold
from tulkur.utils import parallel
from tulkur.utils.lines import read_lines

TOY_OPTIONS = {"skip": ["language"]}  # the toy words are in no language


def make_noisy_corpus(pair_count, seed):
    """Return pairs of which every third is misaligned, truncated or shuffled, and a good mask."""
    pairs = make_toy_pairs(pair_count, seed, longest=12)
    generator = random.Random(seed)
    for index in range(0, pair_count, 3):
        source, target = pairs[index]
        ((source_prefix, target_prefix),) = make_toy_pairs(1, seed + index + 1, longest=12)
        words = f"{target_prefix} {target}".split()
        corruptions = (
            generator.sample(TARGET_WORDS, len(words)),
            words[: len(words) // 2],
            generator.sample(words, len(words)),
        )
        pairs[index] = (f"{source_prefix} {source}", " ".join(corruptions[index // 3 % 3]))
    return pairs, np.arange(pair_count) % 3 > 0


PAIRS, IS_GOOD = make_noisy_corpus(900, 1)


def get_column(rows, name):
    return np.array([float(row[name]) for row in rows])


def run_filter(directory, pairs=PAIRS, output_name="out", **options):
    """Filter `pairs`, and return the rows of scores.tsv."""
    corpus = write_sides(directory, pairs)
    result = filter_corpus(corpus, directory / output_name, **TOY_OPTIONS | options)
    return read_scores(result.output_directory)


def test_noise_is_rejected_and_every_pair_is_written(tmp_path):
    source, target = PAIRS[1]
    invalid_pairs = [
        ("", "x"),
        ("same", "same"),
        PAIRS[1],
        (f"{source.title()} 7!", f"{target} 7!"),
    ]
    (tmp_path / "test.txt").write_text(f"{PAIRS[2][1]}\n")
    rows = run_filter(tmp_path, PAIRS + invalid_pairs, fast=True, test_sets=[tmp_path / "test.txt"])
    reasons = ["empty", "untranslated copy", "duplicate", "near duplicate"]
    assert [row["reason"] for row in [rows[2], *rows[-4:]]] == ["in a test set", *reasons]
    assert get_column(rows, "line").tolist() == list(range(1, 905))
    is_kept = get_column(rows, "kept") == 1
    assert (is_kept[:900] == IS_GOOD).mean() > 0.97
    assert [not row["reason"] for row in rows] == is_kept.tolist()
    output_directory = tmp_path / "out"
    kept_targets = [target for _, target in compress(PAIRS, is_kept)]
    assert list(read_lines(output_directory / "kept.yy")) == kept_targets
    assert len(list(read_lines(output_directory / "rejected.xx"))) == np.count_nonzero(~is_kept)
    kept_scores = [row["score"] for row in compress(rows, is_kept)]
    assert list(read_lines(output_directory / "weights.txt")) == kept_scores


def test_a_clean_corpus_is_kept(tmp_path):
    rows = run_filter(tmp_path, make_toy_pairs(600, longest=12), fast=True)
    assert get_column(rows, "kept").mean() > 0.96


def test_only_the_rules_reject_in_a_tiny_corpus(tmp_path):
    rows = run_filter(tmp_path, [*PAIRS[1:3], ("a", "")])
    assert [row["reason"] for row in rows] == ["", "", "empty"]
    assert [row["reason"] for row in run_filter(tmp_path, [("", "")], "blank")] == ["empty"]


def test_reselection_does_not_rescore(tmp_path, monkeypatch):
    pair_scores = get_column(run_filter(tmp_path, fast=True), "score")
    monkeypatch.setattr(parallel.Pool, "map", None)
    order = np.argsort(-pair_scores, kind="stable")
    rows = run_filter(tmp_path, fast=True, keep=0.2)
    assert np.flatnonzero(get_column(rows, "kept")).tolist() == sorted(order[:180])
    rows = run_filter(tmp_path, fast=True, words=1000)
    is_within_budget = get_column(rows, "target_words")[order].cumsum() <= 1000
    assert np.flatnonzero(get_column(rows, "kept")).tolist() == sorted(order[is_within_budget])
    for options, expected in (
        ({"min_score": 0.9}, pair_scores >= 0.9),
        ({"keep": 1}, pair_scores > 0),
    ):
        assert (get_column(run_filter(tmp_path, fast=True, **options), "kept") == expected).all()
    with pytest.raises(TulkurError, match="`max_words` was 250"):
        run_filter(tmp_path, fast=True, max_words=9)


def test_the_output_does_not_depend_on_the_block_size(tmp_path, monkeypatch):
    def read_results():
        run_filter(tmp_path, fast=True, keep=0.5)
        return {path.name: path.read_bytes() for path in tmp_path.glob("out/*.*")}

    expected = read_results()
    assert {"scores.tsv", "report.html"} < expected.keys()
    monkeypatch.setattr(score_store, "READ_BLOCK_SIZE", 128)
    assert read_results() == expected


def test_invalid_stored_metadata_is_reported_by_key(tmp_path):
    run_filter(tmp_path, PAIRS[:10], fast=True)
    manifest_path = tmp_path / "out/measures/run.json"
    manifest = json.loads(manifest_path.read_bytes())
    assert list(manifest["facts"]) == [
        *("named", "ratio", "languages", "scheme_version", "judges", "training_pair_count")
    ]
    manifest["facts"]["ratio"] = "high"
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(TulkurError, match=r"run\.json has an invalid value for 'facts\.ratio'"):
        run_filter(tmp_path, PAIRS[:10], fast=True)


def test_extra_columns_are_kept_and_invalid_bytes_reject_one_pair(tmp_path):
    lines = [
        f"{index}\t{source}\t{target}\t<script>" for index, (source, target) in enumerate(PAIRS)
    ]
    lines[4] = "4\t<script>alert(1)</script>\tx\t"
    table_path = tmp_path / "crawl.tsv"
    table_path.write_bytes(
        "\r\n".join(["id\tsource\ttarget\tnote", *lines, ""]).encode() + b"9\ta\xff\tb\t\n"
    )
    result = filter_corpus(table_path, tmp_path / "out", fast=True, **TOY_OPTIONS)
    is_kept = get_column(read_scores(result.output_directory), "kept")
    _, *kept_lines = read_lines(result.output_directory / "kept.tsv")
    assert kept_lines == list(compress(lines, is_kept))
    assert result.reasons["does not decode"] == 1
    report = (result.output_directory / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in report
    assert "<script" not in report


def test_tmx_metadata_is_kept(tmp_path):
    variants = "".join(f'<tuv xml:lang="{code}"><seg>{{}}</seg></tuv>' for code in ("xx", "yy"))
    unit_template = f'<tu tuid="{{}}"><note>n</note>{variants}</tu>'
    units = "".join(unit_template.format(index, *pair) for index, pair in enumerate(PAIRS[1:3]))
    (tmp_path / "a.tmx").write_text(f'<tmx><header srclang="xx"/><body>{units}</body></tmx>')
    filter_corpus(tmp_path / "a.tmx", tmp_path / "out", fast=True, **TOY_OPTIONS)
    assert '<tu tuid="1"><note>n</note>' in (tmp_path / "out/kept.tmx").read_text()


def test_an_undecodable_first_line_is_rejected_but_a_wrong_encoding_is_an_error(tmp_path):
    corpus = write_sides(tmp_path, PAIRS[:30])
    _, target_path = corpus
    content = target_path.read_bytes()
    target_path.write_bytes(b"\xe9" + content)
    result = filter_corpus(corpus, tmp_path / "a", fast=True, **TOY_OPTIONS)
    assert result.reasons["does not decode"] == 1
    target_path.write_bytes(content.replace(b"l", b"\xe9"))
    with pytest.raises(TulkurError, match=r"train\.yy, line \d") as error_info:
        filter_corpus(corpus, tmp_path / "b", fast=True, **TOY_OPTIONS)
    assert "--encoding" in error_info.value.message


def test_a_users_models_directory_is_never_overwritten(tmp_path):
    (tmp_path / "out/models/mine").mkdir(parents=True)
    with pytest.raises(TulkurError, match="models is not from a Tulkur run"):
        run_filter(tmp_path, fast=True, overwrite=True)


def test_a_custom_scorer_multiplies_the_score(tmp_path):
    base_scores = get_column(run_filter(tmp_path, fast=True), "score")
    scorer_path = tmp_path / "scorer.py"
    for word_limit in (6, 8):  # an edited scorer is run again
        scorer_path.write_text(
            f"def short(pairs):\n    return [len(s.split()) < {word_limit} for s, _ in pairs]"
        )
        rows = run_filter(tmp_path, fast=True, scorer=[f"{scorer_path}:short"])
        is_short = get_column(rows, "source_words") < word_limit
        assert (get_column(rows, "score") == np.where(is_short, base_scores, 0)).all()
    assert {row["reason"] for row in compress(rows, ~is_short & IS_GOOD)} == {"low short"}
    with pytest.raises(TulkurError, match="a number from 0 to 1"):
        run_filter(tmp_path, fast=True, scorers=[lambda pairs: [2] * len(pairs)])


def test_processes_and_a_resumed_run_give_the_same_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(cascade, "CHUNK_SIZE", 64)
    options = {"fast": True, "scorers": [lambda pairs: [0.9] * len(pairs)]}
    expected = run_filter(tmp_path, threads=1, **options)
    with (tmp_path / "out/measures/aligned.bin").open("r+b") as file:
        file.truncate(40_001)
    assert run_filter(tmp_path, **options) == expected
    monkeypatch.setattr(parallel, "MIN_CHUNKS_FOR_PROCESSES", 1)
    assert run_filter(tmp_path, output_name="other", threads=2, **options) == expected


def test_a_killed_command_resumes_and_never_imports_pytorch(tmp_path):
    pairs, _ = make_noisy_corpus(9000, 2)
    corpus = write_sides(tmp_path, pairs)
    result = filter_corpus(corpus, tmp_path / "uninterrupted", fast=True, **TOY_OPTIONS)
    output_directory = tmp_path / "killed"
    script = "import sys; sys.modules['torch'] = None; from tulkur.cli.main import main; main()"
    command = [sys.executable, "-c", script, "filter", *corpus, "--out", output_directory]
    command += ["--fast", "--skip", "language"]
    for name in ("screened.bin", "specimens.json", "aligned.bin"):
        with subprocess.Popen(command) as process:
            while not (output_directory / "measures" / name).exists() and process.poll() is None:
                time.sleep(0.005)
            process.kill()
        assert not (output_directory / "scores.tsv").exists()
    subprocess.run(command, check=True)
    assert read_scores(output_directory) == read_scores(result.output_directory)


class NeuralRun(NamedTuple):
    directory: Path
    options: dict
    rows: list


@pytest.fixture(scope="module")
def neural_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filter")
    clean_corpus = write_sides(directory, make_toy_pairs(1500, 7, longest=12), "clean")
    options = {"clean": clean_corpus, "updates": 25, "cascade": False}
    return NeuralRun(directory, options, run_filter(directory, **options))


def compute_entropies(model_directory, pairs):
    token_log_probs = Translator(model_directory).token_scores(pairs)
    return -np.array([np.mean(log_probs) for log_probs in token_log_probs])


def test_the_neural_scores_match_the_saved_models(neural_run):
    directory, options, rows = neural_run
    assert ((get_column(rows, "kept") == 1) == IS_GOOD).mean() > 0.97
    entropies = {}
    for role, pairs in (
        ("forward", PAIRS),
        ("backward", [pair[::-1] for pair in PAIRS]),
        ("domain", PAIRS),
    ):
        entropies[role] = compute_entropies(directory / "out/models" / role, pairs)
        assert get_column(rows, f"{role}_entropy") == pytest.approx(entropies[role], rel=1e-3)
    forward = entropies["forward"]
    backward = entropies["backward"]
    adequacy = np.exp(-abs(forward - backward) - (forward + backward) / 2)
    domain_scores = np.minimum(np.exp(get_column(rows, "corpus_entropy") - entropies["domain"]), 1)
    expected = np.where(domain_scores >= 0.25, adequacy * domain_scores, 0)
    actual = get_column(run_filter(directory, formula="paper", **options), "score")
    passes_checks = get_column(rows, "score") > 0
    assert actual[passes_checks] == pytest.approx(expected[passes_checks], rel=0.01, abs=1e-6)


def test_the_models_can_be_reused_and_the_weights_can_be_trained_on(neural_run):
    directory, options, rows = neural_run
    models = {f"{role}_model": directory / "out/models" / role for role in ("forward", "backward")}
    reuse_options = options | models | {"skip": ["language", "domain"]}
    reused_rows = run_filter(directory, output_name="reused", **reuse_options)
    assert get_column(reused_rows, "score").tolist() == get_column(rows, "score").tolist()
    assert not (directory / "reused/models/forward").exists()
    with pytest.raises(TulkurError, match="requires a language model"):
        run_filter(directory, output_name="invalid", domain_model=models["forward_model"])
    with pytest.raises(TulkurError, match="would be overwritten"):
        run_filter(directory, overwrite=True, **models)
    result = train(
        [directory / f"reused/kept.{side}" for side in ("xx", "yy")],
        directory / "model",
        updates=1,
        data_weights=[str(directory / "reused/weights.txt")],
        metric="cross-entropy",
    )
    assert result.updates == 1


def test_without_clean_text_no_pair_is_scored_by_a_model_trained_on_it(tmp_path):
    run_filter(tmp_path, fast=True)
    rows = run_filter(tmp_path, updates=5)
    models_directory = tmp_path / "out/models"
    good_sources = {source for source, _ in compress(PAIRS, IS_GOOD)}
    for fold in (0, 1):
        lines = read_lines(models_directory / f"text/forward-{fold}.train.jsonl")
        training_sources = {json.loads(line)["source"] for line in lines}
        assert len(training_sources & good_sources) > 0.95 * len(training_sources) > 100
        indices = [
            index
            for index, (source, _) in enumerate(PAIRS)
            if IS_GOOD[index] and compute_fold(source) == fold and rows[index]["kept"] == "1"
        ]
        fold_pairs = [PAIRS[index] for index in indices]
        assert not training_sources & {source for source, _ in fold_pairs}
        expected = compute_entropies(models_directory / f"forward-{fold}", fold_pairs)
        assert get_column(rows, "forward_entropy")[indices] == pytest.approx(expected, rel=1e-3)
