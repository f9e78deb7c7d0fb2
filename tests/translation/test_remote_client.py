"""Requests to a remote model: retries, timeouts, concurrency, addresses and API keys."""

import logging
import threading
import time
import traceback
from email.utils import formatdate

import pytest
from mock_llm import LANGUAGES, Reply, answer_correctly, make_answer, rotate_words, run_mock_server

from tulkur import Translator, TulkurError
from tulkur.errors import RemoteError
from tulkur.translation.remote.client import parse_retry_after
from tulkur.translation.remote.endpoint import Endpoint

KEY = "sk-test/0123456789"


@pytest.mark.parametrize("failure", [Reply("", 429), Reply("", 500), Reply("", 503), None])
def test_a_transient_failure_is_retried(llm, failure):
    llm.queue_replies(failure, failure, make_answer("Uryyb"))
    assert Translator(llm.url, **LANGUAGES).translate("Hello") == "Uryyb"
    assert len(llm.requests) == 3


def test_retries_are_bounded(llm):
    llm.queue_replies(Reply("overloaded", 503))
    with pytest.raises(RemoteError, match="HTTP 503: 'overloaded'"):
        Translator(llm.url, remote_retries=2, **LANGUAGES).translate("Hello")
    assert len(llm.requests) == 3


def test_retry_after_delays_the_next_request(llm):
    request_times = []

    def respond(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            return Reply("", 429, (("Retry-After", "0.3"),))
        return answer_correctly(request)

    llm.respond = respond
    Translator(llm.url, **LANGUAGES).translate("Hello")
    assert request_times[1] - request_times[0] >= 0.3  # a lower bound holds under any load


def test_an_excessive_retry_after_is_an_error(llm):
    llm.queue_replies(Reply("", 429, (("Retry-After", "86400"),)))
    with pytest.raises(RemoteError, match="asks to wait 86,400 seconds"):
        Translator(llm.url, **LANGUAGES).translate("Hello")


def test_parse_retry_after():
    assert 900 < parse_retry_after(formatdate(time.time() + 1000, usegmt=True)) <= 1000
    values = ["7", "", "soon", "-3", "nan", formatdate(0, usegmt=True)]
    assert list(map(parse_retry_after, values)) == [7, 0, 0, 0, 0, 0]


def test_a_timeout_is_retried_and_then_reported(llm):
    translator = Translator(llm.url, remote_timeout=0.5, remote_retries=1, **LANGUAGES)
    llm.respond = lambda _: llm.is_closing.wait() and None
    with pytest.raises(RemoteError, match=r"no answer within 0\.5 seconds"):
        translator.translate("Hello")
    assert len(llm.requests) == 2


def test_concurrency_is_bounded_and_order_is_kept(llm):
    barrier = threading.Barrier(4, timeout=30)
    semaphore = threading.Semaphore(4)

    def respond(request):
        if not semaphore.acquire(blocking=False):
            return Reply("too many requests in flight", 409)
        barrier.wait()  # fails unless four are in flight
        semaphore.release()
        return answer_correctly(request)

    llm.respond = respond
    lines = [f"This is line {number}." for number in range(200)]
    translator = Translator(llm.url, remote_concurrency=4, **LANGUAGES)
    assert translator.translate(lines) == list(map(rotate_words, lines))
    assert len(llm.requests) == len(lines)


@pytest.mark.parametrize("status", [400, 500])
def test_a_rejected_sentence_is_flagged_but_a_rejected_option_is_an_error(llm, status):
    translator = Translator(llm.url, remote_retries=0, **LANGUAGES)
    rejection = Reply("unsupported", status)
    llm.respond = lambda request: (
        rejection if "bad" in request.source else answer_correctly(request)
    )
    results = [(best.text, best.flags) for (best,) in translator.stream(["A bad one", "Fine"])]
    assert results == [("A bad one", ("refused",)), ("Svar", ())]
    llm.queue_replies(rejection)
    with pytest.raises(RemoteError, match="unsupported"):
        translator.translate("Fine")


@pytest.mark.parametrize("body", ["<html>", "[" * 100_000, {"choices": []}, {"choices": [3]}, []])
def test_a_malformed_response_is_an_error(llm, body):
    llm.queue_replies(Reply(body))
    with pytest.raises(RemoteError, match="did not answer"):
        Translator(llm.url, **LANGUAGES).translate("Hello")


def test_an_oversized_response_is_an_error(llm, monkeypatch):
    monkeypatch.setattr("tulkur.translation.remote.client.MAX_RESPONSE_BYTES", 1000)
    llm.queue_replies(make_answer("a" * 2000))
    with pytest.raises(RemoteError, match="over 1,000 bytes"):
        Translator(llm.url, **LANGUAGES).translate("Hello")


def test_the_model_is_named_or_is_the_only_one(llm):
    Translator(llm.url.removesuffix("/v1"), **LANGUAGES).translate("Hello")
    llm.models = [{"id": "first"}, {"id": "second"}]
    with pytest.raises(TulkurError, match="first, second"):
        Translator(llm.url, **LANGUAGES)
    Translator(f"{llm.url}/", remote_model="second", **LANGUAGES).translate("Hello")
    llm.models = Reply("", 404)
    Translator(f"{llm.url}/chat/completions", remote_model="third", **LANGUAGES).translate("Hello")
    assert [request.body["model"] for request in llm.requests] == ["mock", "second", "third"]
    assert {request.path for request in llm.requests} == {"/v1/chat/completions"}


def test_no_request_goes_to_a_proxy_or_follows_a_redirect(llm, monkeypatch):
    with run_mock_server() as other_server:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other_server.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        translator = Translator(llm.url, **LANGUAGES)
        assert translator.translate("Hello") == "Uryyb"
        llm.queue_replies(Reply("", 307, (("Location", f"{other_server.url}/chat/completions"),)))
        with pytest.raises(RemoteError, match="not followed"):
            translator.translate("Hello")
        assert other_server.authorizations == []


@pytest.mark.parametrize(
    ("key_url", "address", "is_sent"),
    [
        (None, "http://localhost:8000/v1", True),
        (None, "http://[::1]:8000/v1", True),
        (None, "https://llm.example/v1", False),
        ("https://llm.example", "https://LLM.example:443/v1", True),
        ("https://llm.example/v1", "http://llm.example/v1", False),
        ("https://llm.example/v1", "https://llm.example:8443/v1", False),
        ("https://llm.example/v1", "https://llm.example.test/v1", False),
        ("https://llm.example/v1", "http://localhost:8000/v1", False),
    ],
)
def test_a_key_belongs_to_one_origin(llm, monkeypatch, key_url, address, is_sent):
    monkeypatch.setenv("TULKUR_REMOTE_API_KEY", f"{KEY}\n")
    if key_url:
        monkeypatch.setenv("TULKUR_REMOTE_API_URL", key_url)
    assert Endpoint.from_address(address).api_key == (KEY if is_sent else None)


def test_other_keys_are_not_sent(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("TULKUR_API_KEY", KEY)
    Translator(llm.url, **LANGUAGES)
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    Translator(llm.url, **LANGUAGES)
    assert llm.authorizations == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize("status", [200, 401, 404, 503])
def test_the_key_is_in_no_error_or_log(llm, monkeypatch, caplog, status):
    monkeypatch.setenv("TULKUR_REMOTE_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    llm.respond = lambda request: Reply({"error": request.headers["Authorization"]}, status)
    translator = Translator(llm.url, remote_retries=1, **LANGUAGES)
    with pytest.raises(RemoteError) as error:
        translator.translate("Hello")
    assert set(llm.authorizations) == {f"Bearer {KEY}"}
    texts = [*traceback.format_exception(error.value), caplog.text, repr(translator)]
    assert KEY not in "".join([*texts, repr(translator.remote_model.endpoint)])


@pytest.mark.parametrize("template", ["http://user:secret@{}", "http://{}?key=secret"])
def test_credentials_in_the_address_are_rejected_without_being_quoted(llm, template):
    with pytest.raises(TulkurError, match="TULKUR_REMOTE_API_KEY") as error:
        Translator(template.format(llm.url.removeprefix("http://")), **LANGUAGES)
    assert "secret" not in str(error.value)
    assert llm.authorizations == []
