"""Several devices share a job, and a batch that runs out of memory is split."""

import asyncio

import pytest
import torch
from factories import make_toy_pairs

import tulkur
from tulkur.ops.reference import session as reference_session
from tulkur.translation.async_translator import AsyncTranslator

PAIRS = make_toy_pairs(40, seed=3)
SOURCES = [source for source, _ in PAIRS]


@pytest.fixture(scope="module")
def translator(toy_run):
    return tulkur.Translator(toy_run, precision="float32")


def limit_memory(monkeypatch, function_name, max_row_count):
    """Make a function of the reference session fail above `max_row_count` rows.

    Returns a list that receives the row count of each failed call.
    """
    original_function = getattr(reference_session, function_name)
    failed_row_counts = []

    def call_with_limit(*arguments):
        row_count = len(
            arguments[2] if function_name == "compute_logits" else arguments[1].tokens.ids
        )
        if row_count > max_row_count:
            failed_row_counts.append(row_count)
            raise torch.OutOfMemoryError
        return original_function(*arguments)

    monkeypatch.setattr(reference_session, function_name, call_with_limit)
    return failed_row_counts


async def translate_concurrently(translator, options):
    async_translator = AsyncTranslator(translator)
    requests = (async_translator.translate([line], **options) for line in SOURCES)
    return [best.text for ((best,),) in await asyncio.gather(*requests)]


@pytest.mark.parametrize("function_name", ["run_pass", "compute_logits"])
@pytest.mark.parametrize("options", [{"beam": 4}, {"sample": True}, {"beam": 1, "draft": True}])
def test_a_batch_that_runs_out_of_memory_is_split(translator, function_name, options, monkeypatch):
    expected = translator.translate(SOURCES, **options)
    expected_scores = translator.score(PAIRS)
    failed_row_counts = limit_memory(monkeypatch, function_name, 30)
    assert translator.translate(SOURCES, **options) == expected
    assert failed_row_counts
    concurrent_results = asyncio.run(translate_concurrently(translator, options))
    assert concurrent_results == expected or options.get("sample")  # line numbers seed the samples
    assert translator.score(PAIRS) == pytest.approx(expected_scores, abs=1e-3)


def test_a_single_sentence_that_runs_out_of_memory_is_an_error(translator, monkeypatch):
    limit_memory(monkeypatch, "run_pass", 2)
    with pytest.raises(tulkur.TulkurError, match=r"out of memory on one sentence of \d+ tokens"):
        translator.translate(SOURCES)
    with pytest.raises(tulkur.TulkurError, match=r"out of memory on one sentence of \d+ tokens"):
        translator.score(PAIRS)


def test_two_devices_match_one_device(translator, toy_run):
    parallel_translator = tulkur.Translator(toy_run, device="cpu,cpu", batch_size=4)
    assert parallel_translator.translate(SOURCES * 5) == translator.translate(SOURCES) * 5
    assert all(scorer.session.caches for (scorer,) in parallel_translator.engine.workers.members)
