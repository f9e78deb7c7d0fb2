"""`distill` and back-translation with a remote model."""

import pytest
from factories import make_toy_pairs, write_sides
from mock_llm import Reply, answer_correctly, make_answer, rotate_words

import tulkur
from tulkur.errors import RemoteError
from tulkur.formats.corpus import Corpus

KEY = "sk-test-0123456789"
SOURCES = list(dict.fromkeys(source for source, _ in make_toy_pairs(60)))
PAIRS = [(source, rotate_words(source)) for source in SOURCES]
OPTIONS = {"updates": 2, "threads": 1, "remote_concurrency": 1}


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_distill_resumes_and_drops_unusable_answers(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("TULKUR_REMOTE_API_KEY", KEY)
    student = tmp_path / "student"
    corpus = write_sides(tmp_path, PAIRS[5:])
    options = OPTIONS | {"valid": write_sides(tmp_path, PAIRS[:5], "valid")}
    with pytest.raises(tulkur.TulkurError, match="requires the corpus's languages"):
        tulkur.distill(corpus, llm.url, student, **options)
    options |= {"langs": ("en", "tlh"), "network": {"width": 32}}

    llm.respond = lambda request: (
        answer_correctly(request) if len(llm.requests) <= 20 else Reply("", 404)
    )
    with pytest.raises(RemoteError):
        tulkur.distill(corpus, llm.url, student, **options)
    assert KEY.encode() not in read_all_files(student)
    answered_sources = {request.source for request in llm.requests[:20]}
    llm.requests = []
    llm.respond = lambda request: (
        make_answer("") if request.source == SOURCES[-1] else answer_correctly(request)
    )
    result = tulkur.distill(corpus, llm.url, student, **options | {"remote_concurrency": 4})
    assert {request.source for request in llm.requests} == set(SOURCES) - answered_sources
    lessons = Corpus(student / "distilling/lessons.jsonl")
    assert [(pair.source, pair.target) for pair in lessons] == PAIRS[5:-1]
    assert result.comparison[0].bleu == pytest.approx(100)
    assert tulkur.Translator(student, precision="float32").languages == ("en", "tlh")
    assert KEY.encode() not in read_all_files(student)

    llm.requests = []
    tulkur.distill(corpus, llm.url, student, **options)
    assert llm.requests == []
    llm.models = [{"id": "mock", "root": "/other/weights"}]
    with pytest.raises(tulkur.TulkurError, match="the teacher changed"):
        tulkur.distill(corpus, llm.url, student, **options)


def test_build_back_translates_with_a_remote_model(llm, tmp_path):
    targets = [target for _, target in PAIRS[:5]]
    (tmp_path / "text").write_text("\n".join(targets))
    options = OPTIONS | {
        "langs": ("tlh", "en"),
        "valid": write_sides(tmp_path, PAIRS[5:10], "valid"),
        "test": write_sides(tmp_path, PAIRS[10:15], "test"),
        "monolingual": tmp_path / "text",
        "backward": llm.url,
        "filter": False,
        "train": {"network": {"width": 32}},
    }
    corpus = write_sides(tmp_path, PAIRS[15:])
    tulkur.build(corpus, tmp_path / "out", **options)
    pairs = Corpus(tmp_path / "out/back-translated/pairs.jsonl")
    assert [(pair.source, pair.target) for pair in pairs] == PAIRS[:5]
    assert "into Klingon" in llm.requests[0].prompt
    assert tulkur.build(corpus, tmp_path / "out", **options).redone == []
    llm.models = [{"id": "other"}]
    assert "back-translated" in tulkur.build(corpus, tmp_path / "out", **options).redone
