"""A translator that was used before a fork also works in the child process."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from factories import make_toy_pairs

import tulkur

SOURCES = [source for source, _ in make_toy_pairs(200, seed=3)]
pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning"),
]


def run_in_child(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        assert receiver.poll(timeout=120), "the child process deadlocked"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_child_process_translates_like_its_parent(toy_run, precision):
    translator = tulkur.Translator(toy_run, device="cpu", precision=precision, threads=2)
    expected = translator.translate(SOURCES)
    assert run_in_child(lambda: translator.translate(SOURCES)) == expected
    assert translator.translate(SOURCES) == expected


def test_a_child_process_loads_a_pytorch_model_after_its_parent_ran_one(toy_run):
    def load_and_translate():
        translator = tulkur.Translator(toy_run, device="cpu", precision="float32", threads=2)
        return translator.translate(SOURCES)

    expected = load_and_translate()
    assert run_in_child(load_and_translate) == expected


def test_a_fork_during_a_translation_disturbs_neither_process(toy_run):
    translator = tulkur.Translator(toy_run, device="cpu", threads=2)
    expected = translator.translate(SOURCES)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(translator.translate, SOURCES * 5)
        while not (translator.engine.workers.lock.locked() or future.done()):
            continue
        assert run_in_child(lambda: translator.translate(SOURCES)) == expected
        assert future.result() == expected * 5
