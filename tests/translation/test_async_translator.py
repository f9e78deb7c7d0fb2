"""Continuous batching gives each request the result that it would get offline."""

import asyncio
import random
from concurrent.futures import Future

import pytest
from factories import make_random_model, make_toy_pairs

from tulkur import Translator
from tulkur.translation.async_translator import AsyncTranslator
from tulkur.translation.thread_bridge import ThreadBridge

LINES = [source for source, _ in make_toy_pairs(120, longest=12)]


def write_random_shortlist(model, path):
    tokens = model.source.tokens[300:]
    generator = random.Random(0)
    rows = (
        f"{target} {source} 0.5\n" for source in tokens for target in generator.sample(tokens, 5)
    )
    path.write_text("".join(rows), "utf-8")
    return path


@pytest.mark.parametrize("variant", ["default", "rnn", "shortlist", "work stealing"])
def test_concurrent_requests_match_offline_translation(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("tulkur.translation.engine.CONTINUOUS_SEARCH_CAPACITY", 50)
    model = make_random_model("rnn" if variant == "rnn" else "default")
    model_options = {}
    if variant == "shortlist":
        path = write_random_shortlist(model, tmp_path / "list")
        model_options = {"shortlist": path, "shortlist_first": 5}
    translator = Translator(model, precision="int8", threads=2, max_length=12, **model_options)
    translator.engine.workers.is_large_model = variant == "work stealing"
    async_translator = AsyncTranslator(translator)
    option_sets = [{}] * 12
    option_sets += [{"beam": 2}, {"alternatives": 2}, {"alignment": True}, {"sample": True}]
    requests = [([line], option_sets[index % len(option_sets)]) for index, line in enumerate(LINES)]
    requests += [(LINES, {}), ([". A ".join(LINES), "", "<b>a</b> b"], {}), ([], {})]

    async def send_request(delay, lines, options):
        await asyncio.sleep(delay)
        return await async_translator.translate(lines, **options)

    async def send_all_requests():
        return await asyncio.gather(
            *(send_request(index / 3000, *request) for index, request in enumerate(requests))
        )

    expected = [
        list(translator.stream(lines, warn=False, **options)) for lines, options in requests
    ]
    assert asyncio.run(send_all_requests()) == expected


def test_cancellation_stops_the_search_and_an_error_reaches_every_caller(monkeypatch):
    translator = Translator(make_random_model(), threads=1, min_length=4000, max_length=4000)
    async_translator = AsyncTranslator(translator)
    ((scorer,),) = translator.engine.workers.members
    original_step = scorer.step
    step_count = 0

    def count_step(*arguments):
        nonlocal step_count
        step_count += 1
        return original_step(*arguments)

    monkeypatch.setattr(scorer, "step", count_step)

    async def run_scenario():
        task = asyncio.create_task(async_translator.translate(LINES[:1]))
        while not step_count:
            await asyncio.sleep(0)
        task.cancel()
        await async_translator.translate(LINES[:1], min_length=1, max_length=2)
        assert step_count < 3000
        with monkeypatch.context() as patch:
            patch.setattr(scorer, "top_k", None)
            errors = await asyncio.gather(
                *(async_translator.translate([line]) for line in LINES[:3]), return_exceptions=True
            )
        assert all(isinstance(error, TypeError) for error in errors)
        assert await async_translator.translate(LINES[:1], min_length=1, max_length=2)

    asyncio.run(asyncio.wait_for(run_scenario(), 60))


def test_a_small_job_with_other_settings_does_not_wait_for_the_running_search():
    translator = Translator(make_random_model(), precision="int8", threads=1, max_length=8)
    async_translator = AsyncTranslator(translator)
    option_sets = [{"beam": 2}, {"alignment": True}, {"sample": True}]
    expected = [list(translator.stream(LINES[:1], warn=False, **opts)) for opts in option_sets]

    async def run_scenario():
        with translator.engine.workers.lock:  # blocks the search of the main queue
            blocked_task = asyncio.create_task(async_translator.translate(LINES[:2]))
            while not async_translator.main_queue.sentence_count:
                await asyncio.sleep(0)
            actual = [
                await async_translator.translate(LINES[:1], **options) for options in option_sets
            ]
        assert len(await blocked_task) == 2
        return actual

    assert asyncio.run(asyncio.wait_for(run_scenario(), 60)) == expected


def test_a_result_does_not_wait_for_slow_futures_to_complete_its_group():
    async def run_scenario():
        bridge = ThreadBridge(executor=None)
        futures = [Future() for _ in range(30)]
        tasks = [asyncio.create_task(bridge.wait_for(future)) for future in futures]
        await asyncio.sleep(0)
        futures[0].set_result("first")
        assert await tasks[0] == "first"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(future.cancelled() for future in futures[1:])

    asyncio.run(asyncio.wait_for(run_scenario(), 60))
