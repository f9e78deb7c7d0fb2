"""Shortlists, target prefixes, MBR decoding, word scores, word alignment and plots."""

from xml.etree import ElementTree

import numpy as np
import pytest
import sacrebleu
from factories import create_test_scorer, make_random_ids, make_random_model, make_toy_pairs

from tulkur import Translator, TulkurError
from tulkur.checkpoints.shortlist import MAGIC, read_shortlist, write_shortlist
from tulkur.ops.interface import ShortlistBatch
from tulkur.translation.plots import plot_attention, plot_search
from tulkur.translation.rescoring import read_n_best

PAIRS = make_toy_pairs(20, seed=5)
LINES = [source for source, _ in PAIRS]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_shortlist_scores_are_the_full_scores_renormalized(precision):
    scorer = create_test_scorer(make_random_model(), precision)
    scorer.start(make_random_ids(5))
    hidden = scorer.step(np.zeros(5, np.int32))
    generator = np.random.default_rng(0)
    ids = np.stack([generator.permutation(300)[:37] for _ in range(3)]).astype(np.int32)
    list_indices = np.int32([2, 0, 0, 1, 2])
    counts = np.int32([37, 1, 17])
    for full_scores, shortlist_scores, list_index in zip(
        scorer.log_probabilities(hidden),
        scorer.score_shortlist(hidden, ShortlistBatch(list_indices, ids, counts)),
        list_indices,
        strict=True,
    ):
        count = counts[list_index]
        allowed_scores = full_scores[ids[list_index, :count]]
        expected = allowed_scores - np.logaddexp.reduce(allowed_scores)
        np.testing.assert_allclose(shortlist_scores[:count], expected, atol=1e-4)
        assert np.isneginf(shortlist_scores[count:]).all()


def test_a_generated_shortlist_preserves_translations_in_any_batch(
    toy_run, tulkur_command, tmp_path
):
    corpus_paths = [toy_run / f"../train.{side}" for side in ("xx", "yy")]
    path = tmp_path / "list.gz"
    assert tulkur_command("shortlist", *corpus_paths, "-m", toy_run, "-o", path).returncode == 0
    translator = Translator(toy_run, shortlist=path, shortlist_first=0, n_best=3)
    n_best_lists = list(translator.stream(LINES))
    assert [best.text for best, *_ in n_best_lists] == Translator(toy_run).translate(LINES)
    assert [next(translator.stream([line])) for line in LINES] == n_best_lists


def test_search_uses_only_shortlisted_tokens(tmp_path):
    model = make_random_model()
    path = tmp_path / "lex.s2t"
    tokens = model.target.tokens
    source = model.source.encode(LINES[0].split()[0])
    likely_id = 310
    rows = [
        f"\ufeff{tokens[320]} {tokens[source[0]]} 0.1",
        "",
        f"{tokens[likely_id]} {tokens[source[0]]} 0.9",
        f"{tokens[330]} NULL 0.5",
    ]
    path.write_text("\r\n".join(rows))
    shortlist = read_shortlist(path, model, 0, 1)
    translator = Translator(
        model, shortlist=path, shortlist_first=0, shortlist_best=1, max_length=9
    )
    for options in ({"n_best": 5}, {"n_best": 20, "sample": True}):
        settings = translator.decoding.replace(**options)
        (hypotheses,) = translator.engine.search([[*source, 0]], settings, [(0,)])
        generated_ids = {token for hypothesis in hypotheses for token in hypothesis.ids}
        assert {likely_id} <= generated_ids <= {likely_id, *source}

    offsets = (np.arange(model.source.size + 1) > source[0]).astype("<u8")
    header = np.array([0, 0, 1, len(offsets), 1], "<u8")
    binary = MAGIC + header.tobytes() + offsets.tobytes() + np.uint32(likely_id).tobytes()
    path.write_bytes(binary)
    assert all(map(np.array_equal, read_shortlist(path, model, 100, 100), shortlist, strict=True))
    for content, message in (
        (binary[:-9], "cut short|truncated"),
        (b"a b", "line 1"),
        (b"qq zz 1", "vocabulary"),
    ):
        path.write_bytes(content)
        with pytest.raises(TulkurError, match=message):
            read_shortlist(path, model, 0, 1)


def test_a_target_prefix_preserves_the_beam_size_and_the_score():
    translator = Translator(make_random_model(), n_best=4, normalize=0, max_length=6)
    prefixes = [" ".join(target.split()[: index % 3]) for index, (_, target) in enumerate(PAIRS)]
    unconstrained_lists = list(translator.stream(LINES))
    for prefix, translations, unconstrained in zip(
        prefixes, translator.stream(LINES, prefixes=prefixes), unconstrained_lists, strict=True
    ):
        assert len(translations) == 4
        assert all(translation.text.startswith(prefix) for translation in translations)
        assert prefix or translations == unconstrained
    for best, *_ in translator.stream(LINES, prefixes=prefixes, word_scores=True):
        assert sum(best.word_scores) == pytest.approx(best.score, abs=1e-3)
    with pytest.raises(TulkurError, match="line 4"):
        translator.translate(LINES, prefixes=prefixes[:3])
    with pytest.raises(TulkurError, match="more target prefixes"):
        translator.translate(LINES, prefixes=[*prefixes, "extra"])


def test_word_scores_and_links_index_the_words_of_the_whole_line(toy_run):
    translator = Translator(toy_run, word_scores=True, alignment=True)
    line = f'{LINES[0]}\n<a href="x y"> {LINES[1]}'
    (combined,), (blank,), (last_sentence,) = translator.stream([line, "", LINES[1]])
    assert len(combined.word_scores) == len(combined.text.split()) + 1
    assert sum(combined.word_scores) == pytest.approx(combined.log_probabilities[0], abs=1e-3)
    source_offset = len(line.split()) - len(LINES[1].split())
    target_offset = len(combined.text.split()) - len(last_sentence.text.split())
    shifted_links = {(i + source_offset, j + target_offset) for i, j in last_sentence.links}
    assert shifted_links < set(combined.links)
    assert blank.as_line() == ""
    n_best_lists = read_n_best([last_sentence.as_n_best(0), blank.as_n_best(1)], "")
    assert [n_best.texts for n_best in n_best_lists] == [[last_sentence.text], [""]]


@pytest.mark.parametrize("variants", [["hard attention"], ["deep rnn", "ssru"]])
def test_word_scores_with_step_tokens_and_with_mixed_architectures(variants):
    models = list(map(make_random_model, variants))
    translator = Translator(models, n_best=2, word_scores=True, alignment=True)
    for best, *_ in translator.stream(LINES[:4]):
        assert len(best.word_scores) == len(best.text.split()) + 1
        if len(models) > 1:
            assert sum(best.word_scores) == pytest.approx(sum(best.log_probabilities), abs=1e-2)


def test_a_hypothesis_that_fills_the_position_table_is_scored():
    model = make_random_model(positions="learned", max_positions=12)
    options = {"precision": "float32", "n_best": 2, "min_length": 12, "normalize": 0}
    ((best, _),) = Translator([model, model], word_scores=True, **options).stream(LINES[:1])
    assert best.truncated
    assert sum(best.log_probabilities) == pytest.approx(best.score, abs=1e-3)
    assert sum(best.word_scores) == pytest.approx(best.score, abs=1e-3)


@pytest.mark.parametrize("sample", [False, True])
def test_mbr_selects_the_candidate_with_the_highest_expected_utility(sample):
    model = make_random_model()
    model.weights["output.bias"][2:290] = -30  # placeholders and bytes do not decode to text
    translator = Translator(model, max_length=8, split=False, sample=sample)
    for selected_text, candidates in zip(
        translator.translate(LINES, mbr=6), translator.stream(LINES, n_best=6), strict=True
    ):
        texts = [candidate.text for candidate in candidates]
        weights = [
            1 if sample else np.exp(candidate.log_probabilities[0]) for candidate in candidates
        ]
        expected_utilities = {}
        for text in texts:
            utilities = [sacrebleu.sentence_chrf(text, [reference]).score for reference in texts]
            expected_utilities[text] = np.average(utilities, weights=weights)
        assert expected_utilities[selected_text] == pytest.approx(max(expected_utilities.values()))


def find_svg_elements(path, attribute):
    return [element for element in ElementTree.parse(path).iter() if element.get(attribute)]


def test_plots_contain_the_attention_weights_and_the_subwords(toy_run, tmp_path):
    translator = Translator(toy_run, protect=False)
    path = tmp_path / "plot.svg"
    plot_attention(translator, LINES[0], None, path)
    weights = [float(cell.get("fill-opacity")) for cell in find_svg_elements(path, "fill-opacity")]
    assert sum(weights) == pytest.approx(len(PAIRS[0][1].split()) + 1, abs=0.05)
    plot_search(translator, LINES[0], path)
    best_path = "".join(label.text for label in find_svg_elements(path, "font-weight"))
    assert best_path.replace("▁", " ").strip() == translator.translate(LINES[0]) + "</s>"


def test_a_small_shortlist_best_keeps_the_frequent_tokens_under_eos(tmp_path):
    model = make_random_model()
    eos_id = model.source.eos_id
    frequent_ids = list(range(400, 410))
    path = tmp_path / "list.s2t"
    eos = model.source.tokens[eos_id]
    write_shortlist([(model.target.tokens[index], eos, 0.1) for index in frequent_ids], path)
    shortlist = read_shortlist(path, model, first=100, best=2)
    entries = shortlist.entries[shortlist.starts[eos_id] : shortlist.starts[eos_id + 1]]
    assert set(frequent_ids) <= set(entries.tolist())
