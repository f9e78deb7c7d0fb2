"""Fuzzy matches steer the search of any model, independently of the batch."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from factories import LEXICON, make_random_model, make_toy_pairs
from family_models import FAMILIES, write_family

from tulkur import Translator
from tulkur.checkpoints.registry import load_model
from tulkur.formats.corpus import write_pairs
from tulkur.search.guidance import GuidedStep
from tulkur.text.masked_spans import find_syntax_spans
from tulkur.text.masked_text import MaskedText
from tulkur.translation.async_translator import AsyncTranslator
from tulkur.translation.memory.encoding import EncodedMatch, encode_match
from tulkur.translation.memory.guide import Features, MemoryGuide
from tulkur.translation.memory.translation_memory import FuzzyMatch
from tulkur.translation.results import MemoryMatch

PAIRS = [pair for pair in make_toy_pairs(60, seed=5) if len(pair[0].split()) == 7]
SOURCE, TARGET = PAIRS[0]


@pytest.fixture
def memory_path(tmp_path):
    path = tmp_path / "memory.jsonl"
    write_pairs(path, PAIRS)
    return path


def count_shared_words(text):
    return len(set(text.split()) & set(TARGET.split()))


@pytest.mark.parametrize(
    "variant",
    ["default", "rnn", "hard attention", "right to left", "ensemble", "nllb"],
)
def test_a_match_steers_a_model_that_knows_nothing(variant, memory_path, tmp_path):
    models = [make_random_model(variant if variant in ("rnn", "hard attention") else "default")]
    options = {"threads": 1, "protect": False, "max_length": 40}
    if variant == "right to left":
        models = [replace(models[0], metadata={"right_to_left": True})]
    elif variant == "ensemble":
        models.append(make_random_model(seed=1))
    elif variant == "nllb":
        models = [load_model(write_family(variant, tmp_path / "model"))]
        options |= FAMILIES[variant].languages
    for model in models:  # for a nearly uniform distribution
        for name in filter(None, (model.config.head.table, model.config.head.bias)):
            model.weights[name] = model.weights[name] / 100
    translator = Translator(models, **options)
    line = f"{SOURCE} ."
    plain = translator.translate(line, warn=False)
    translator.use_memory(memory_path)
    ((result,),) = translator.stream([line], warn=False)
    assert count_shared_words(result.text) >= 5 > count_shared_words(plain)
    assert (result.origin, result.match_rate, result.matches[0].source) == ("fuzzy", 87, SOURCE)


def test_a_match_supplies_tokens_outside_the_shortlist(toy_run, memory_path, tmp_path):
    tokens = load_model(toy_run).target.tokens
    (tmp_path / "lex.s2t").write_text("".join(f"{token} {token} 1\n" for token in tokens[5:9]))
    translator = Translator(toy_run, shortlist=tmp_path / "lex.s2t", shortlist_first=1, threads=1)
    line = SOURCE.rsplit(maxsplit=1)[0]
    assert not count_shared_words(translator.translate(line, warn=False))
    translator.use_memory(memory_path)
    assert translator.translate(line) == TARGET.rsplit(maxsplit=1)[0]


def test_the_model_translates_what_differs_from_the_match(toy_run, memory_path):
    words = SOURCE.split()
    words[3] = next(word for word in LEXICON if word not in words)
    translator = Translator(toy_run, memory=memory_path, threads=1)
    assert translator.translate(" ".join(words)) == " ".join(map(LEXICON.get, words))


def test_results_are_independent_of_batching(memory_path):
    translator = Translator(make_random_model(), memory=memory_path, precision="int8", threads=2)
    lines = [source.split(maxsplit=index % 3)[-1] for index, (source, _) in enumerate(PAIRS)]
    lines += ["zzz"]
    expected = [next(translator.stream([line], warn=False)) for line in lines]
    assert {best.origin for best, *_ in expected} == {"memory", "fuzzy", "model"}
    assert list(translator.stream(lines, warn=False)) == expected

    async def translate_concurrently():
        engine = AsyncTranslator(translator)
        return await asyncio.gather(*(engine.translate([line]) for line in reversed(lines)))

    assert [result for (result,) in asyncio.run(translate_concurrently())] == expected[::-1]


def test_the_guide_finds_contexts_and_returns_a_distribution():
    model = make_random_model()
    eos_id = model.target.eos_id
    targets = [[10, 11, 12, 10, 11], [11, 12, 13]]
    matches = [EncodedMatch([20, 21], target, 1.0, 0.5) for target in targets]
    guide = MemoryGuide(model, [20, 22, eos_id], 0, matches)
    generator = np.random.default_rng(0)
    ids = np.tile(np.arange(30, dtype=np.int32), (2, 1))
    scores = np.log(generator.dirichlet(np.ones(30), 2)).astype(np.float32)
    tokens = np.int32([[10, 11], [7, 11]])
    step = GuidedStep(tokens, np.zeros(2), ids, scores, np.ones((2, 3), np.float32), None)
    features = Features(*guide.compute_features(step))
    assert np.expm1(features.log_context_length).round().tolist() == [
        [0, 0, 4, 0, 0, 2, 0, 1, 0, 0],
        [0, 0, 1, 0, 0, 1, 0, 1, 0, 0],
    ]
    assert np.flatnonzero(features.is_used[0]).tolist() == [0, 1, 4]
    _, new_scores = guide.rescore(step)
    assert np.exp(new_scores).sum(axis=1) == pytest.approx([1, 1], abs=1e-5)
    assert (np.exp(new_scores) - np.exp(scores))[0].argmax() == 12


def test_a_match_gets_the_placeholders_of_the_new_sentence():
    translator = Translator(make_random_model(), threads=1)
    segmenter = translator.pipeline.segmenter
    text = "ab {new} ab {kept}"
    query = MaskedText(text, find_syntax_spans(text, "native"), "ascii")
    match = MemoryMatch("ab {kept}", "<b>ba</b> {kept} {other}", 50, "")
    encoded = encode_match(segmenter, query, FuzzyMatch(match, 0.5, 0.5))
    assert encoded.target_ids == segmenter.model.target.encode("ba X2")
