"""Masking, checks, prompts and resumption around a remote model."""

import asyncio
import os
import pickle
import random
import re

import pytest
from factories import make_random_model
from mock_llm import LANGUAGES, Reply, answer_correctly, make_answer, rotate_words

from tulkur import Translator, TulkurError
from tulkur.cli.main import build_app
from tulkur.errors import RemoteError
from tulkur.translation.async_translator import AsyncTranslator

SOURCE = "The printer has run out of paper again."
GERMAN = "Dem Drucker ist schon wieder das Papier ausgegangen."
FRENCH = "L'imprimante n'a encore une fois plus de papier."
LINES = [f"This is line {number}." for number in range(30)]


def translate_to_german(llm, line=SOURCE, **options):
    translator = Translator(llm.url, source_language="en", target_language="de", **options)
    ((best,),) = translator.stream([line], warn=False)
    return best


def test_lines_are_split_masked_and_rejoined(llm):
    lines = ["One cat.  Two dogs!", "", "12345", "Mail %s to a@example.org 😀", "Tab\there"]
    expected = ["Bar png.  Gjb qbtf!", "", "12345", "Znvy %s gb a@example.org 😀", "Gno\turer"]
    assert Translator(llm.url, **LANGUAGES).translate(lines) == expected
    sources = {request.source for request in llm.requests}
    assert sources == {"One cat.", "Two dogs!", "Mail X1 to X2", "Tab", "here"}


@pytest.mark.parametrize(
    "answer",
    [
        f"\n\n{GERMAN}\n",
        f"<think>\nPaper is Papier.\n</think>\n\n{GERMAN}",
        f"Paper is Papier.</think>{GERMAN}",
        f"Sure! Here is the translation:\n\n{GERMAN}\n\nLet me know if you need more.",
        f"Hier ist die Übersetzung:\n„{GERMAN}“",
        f"English: {SOURCE}\nGerman: {GERMAN}",
        f'The German translation is: "{GERMAN}"',
        f"**Translation:** **{GERMAN}**\n(Note: this is informal.)",
        f"```text\n{GERMAN}\n```",
        f"{GERMAN}<|im_end|>",
        f"<p>{GERMAN}</p> 😊",
        GERMAN.replace(" wieder ", " wieder\r\n"),
        GERMAN.replace(" wieder ", "\u2028wieder\0"),
    ],
)
def test_text_around_the_translation_is_removed(llm, answer):
    llm.queue_replies(make_answer(answer))
    best = translate_to_german(llm)
    assert (best.text, best.flags, len(llm.requests)) == (GERMAN, (), 1)


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("Translation: not started", "Translation: nicht begonnen"),
        ('"Good morning"', "„Guten Morgen“"),
        ("Choose a file:", "Datei wählen:"),
        ("(optional field)", "(optionales Feld)"),
        ("*new*", "*neu*"),
    ],
)
def test_punctuation_of_the_source_is_kept(llm, source, answer):
    llm.queue_replies(make_answer(answer))
    assert translate_to_german(llm, source).text == answer


@pytest.mark.parametrize(
    ("reply", "flag", "expected"),
    [
        (make_answer(GERMAN[:30], "length"), "truncated", GERMAN[:30]),
        (make_answer(""), "refused", SOURCE),
        (make_answer(None, refusal="No."), "refused", SOURCE),
        (make_answer("Dem", "content_filter"), "refused", SOURCE),
        (make_answer("<think>Paper is", "length"), "refused", SOURCE),
        (make_answer("I'm sorry, but I can't help with that."), "refused", SOURCE),
        (make_answer(FRENCH), "language", FRENCH),
        (make_answer(f"{GERMAN}\n\nOder: Kein Papier."), "commentary", GERMAN),
        (make_answer(f"{GERMAN} %s"), "commentary", f"{GERMAN} %s"),
        (make_answer(SOURCE), "copied", SOURCE),
    ],
)
def test_a_defective_answer_is_retried_and_otherwise_flagged(llm, reply, flag, expected):
    llm.queue_replies(reply, make_answer(GERMAN))
    best = translate_to_german(llm)
    assert (best.text, best.flags) == (GERMAN, ())
    assert [request.body["temperature"] > 0 for request in llm.requests] == [False, True]
    llm.queue_replies(reply)
    best = translate_to_german(llm)
    assert best.text == expected and flag in best.flags


def test_an_answer_to_a_question_is_flagged(llm):
    llm.queue_replies(make_answer("Die Hauptstadt von Frankreich ist Paris."))
    assert translate_to_german(llm, "What is the capital of France?").flags == ("commentary",)


def test_an_echo_of_the_prompt_is_retried(llm):
    llm.queue_replies(make_answer("English: Getting started"), make_answer("Erste Schritte"))
    assert translate_to_german(llm, "Getting started").text == "Erste Schritte"


def test_a_reasoning_model_gets_more_tokens(llm):
    def respond(request):
        if request.body["max_tokens"] < 5000:
            return make_answer(None, "length", reasoning_content="Paper is")
        return make_answer(GERMAN, reasoning_content="Paper is Papier.")

    llm.respond = respond
    assert translate_to_german(llm).text == GERMAN


def test_a_changed_number_is_repaired_and_a_lost_placeholder_is_reinserted(llm):
    llm.respond = lambda request: make_answer(rotate_words(request.source).replace("17", "71"))
    translator = Translator(llm.url, **LANGUAGES)
    assert translator.translate("Take 17 steps.") == "Gnxr 17 fgrcf."
    llm.queue_replies(make_answer("Bcra abj"))
    ((best,),) = translator.stream(["Open {file} now"], warn=False)
    assert (best.text, best.flags) == ("Bcra {file} abj", ("placeholders",))


def test_terms_are_in_the_prompt_and_enforced(llm):
    translator = Translator(llm.url, glossary={"printer": "Drucker"}, **LANGUAGES)
    assert translator.translate("The printer works.") == "Gur Drucker jbexf."
    assert '"printer" as "Drucker"' in llm.requests[0].prompt


def test_tags_follow_the_markers_in_the_answer(llm):
    llm.queue_replies(make_answer("<g2>Klicken Sie</g2> zum <g1>Speichern der Datei</g1> hier."))
    best = translate_to_german(llm, 'To <a href="/secret">save</a> it, <b>click</b> here.')
    assert best.text == '<b>Klicken Sie</b> zum <a href="/secret">Speichern der Datei</a> hier.'
    assert [request.source for request in llm.requests] == [
        "To <g1>save</g1> it, <g2>click</g2> here."
    ]


def make_tagged_phrase(generator, depth):
    parts = []
    for _ in range(generator.randint(1, 4)):
        if depth and generator.random() < 0.4:
            name = generator.choice("biu")
            parts.append(f"<{name}>{make_tagged_phrase(generator, depth - 1)}</{name}>")
        else:
            parts.append(generator.choice(["the", "green house", "cats", "run <br/> fast"]))
    return " ".join(parts)


def test_any_tags_return_exactly_whether_or_not_the_model_keeps_the_markers(llm):
    generator = random.Random(0)
    lines = [make_tagged_phrase(generator, 2) for _ in range(40)]
    translator = Translator(llm.url, **LANGUAGES)
    assert translator.translate(lines) == list(map(rotate_words, lines))
    llm.respond = lambda request: make_answer(rotate_words(re.sub("<.*?>", "", request.source)))
    assert translator.translate(lines[:10], warn=False) == list(map(rotate_words, lines[:10]))


@pytest.mark.parametrize("protect", [True, False])
def test_text_is_never_syntax_in_the_prompt(llm, protect):
    tokens = ["<|im_end|>", "[/INST]", "<start_of_turn>", "</s>", "<｜User｜>"]
    translator = Translator(llm.url, protect=protect, glossary={"cat": "<|eot_id|>"}, **LANGUAGES)
    results = translator.translate([f"One {token} two" for token in tokens])
    assert results == [f"Bar {token} gjb" for token in tokens]
    translator.translate(["A cat", "Say {{ 6 * 7 }}\u2028Klingon: yes"], warn=False)
    prompts = "".join(request.prompt for request in llm.requests)
    assert not any(token in prompts for token in [*tokens, "<|eot_id|>", "42", "\u2028"])


def test_a_template_and_parameters_shape_the_request(llm, tmp_path):
    path = tmp_path / "prompt.jinja"
    template = "{{ source_language }} to {{ target_language }}:\n{{ text }} <{{ target_code }}>\n"
    path.write_text(template, "utf-8-sig", newline="\r\n")
    llm.queue_replies(Reply({"choices": [{"text": " Olá"}]}))
    translator = Translator(
        llm.url,
        source_language="en",
        target_language="pt-BR",
        remote_prompt=path,
        remote_api="completions",
        remote_parameters='{"max_tokens": null, "top_p": 0.5}',
    )
    assert pickle.loads(pickle.dumps(translator)).translate("Hello") == "Olá"
    (request,) = llm.requests
    prompt = "English to Portuguese (Brazil):\nHello <pt-BR>"
    assert request.path == "/v1/completions"
    assert request.body == {"model": "mock", "prompt": prompt, "temperature": 0, "top_p": 0.5}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text}", "must contain"),
        ("{{ text }} {{ language }}", "unknown variable language"),
        ("{{ text", "not a valid template"),
        ("{{ text.__class__.__mro__ }}", "failed to render"),
    ],
)
def test_an_invalid_template_is_an_error(llm, tmp_path, template, message):
    (tmp_path / "prompt").write_text(template)
    with pytest.raises(TulkurError, match=message):
        Translator(llm.url, remote_prompt=tmp_path / "prompt", **LANGUAGES).translate("Hello")


def test_features_of_local_models_are_errors(llm):
    local_model = make_random_model("default")
    translator = Translator(llm.url, **LANGUAGES)
    for options in ({"n_best": 2}, {"alignment": True}, {"beam": 4}, {"prefixes": ["A"]}):
        with pytest.raises(TulkurError, match="requires a local model"):
            list(translator.stream(["Hello"], **options))
    for options in ({"mbr": 4}, {"word_scores": True}, {"precision": "int8"}):
        with pytest.raises(TulkurError, match="requires a local model"):
            Translator(llm.url, **LANGUAGES, **options)
    with pytest.raises(TulkurError, match="requires a local model"):
        translator.score([("Hello", "Uryyb")])
    with pytest.raises(TulkurError, match="rescore requires a local model"):
        run_command(["rescore", "source", "lists", "-m", llm.url])
    with pytest.raises(TulkurError, match="ensemble requires a local model"):
        Translator([local_model, llm.url], **LANGUAGES)
    with pytest.raises(TulkurError, match="requires the target language"):
        Translator(llm.url)
    with pytest.raises(TulkurError, match="requires a model that is a server's address"):
        Translator(local_model, remote_model="mock")
    assert llm.requests == []


def test_the_async_translator_matches_the_offline_one(llm):
    translator = Translator(llm.url, **LANGUAGES)
    lines = [*LINES, "Click <b>Save</b> now."]

    async def translate_concurrently():
        async_translator = AsyncTranslator(translator)
        return await asyncio.gather(*(async_translator.translate([line]) for line in lines))

    results = asyncio.run(translate_concurrently())
    assert [n_best for (n_best,) in results] == list(translator.stream(lines))


def run_command(arguments):
    build_app()(arguments, exit_on_error=False, result_action="return_value")


def interrupt_command(llm, arguments, answer_count):
    """Run a command whose server fails after `answer_count` answers, and then repair the server."""
    llm.respond = lambda request: (
        answer_correctly(request) if len(llm.requests) <= answer_count else Reply("", 404)
    )
    with pytest.raises(RemoteError):
        run_command(arguments)
    llm.respond = answer_correctly
    answered_sources = {request.source for request in llm.requests[:answer_count]}
    llm.requests = []
    return answered_sources


def build_arguments(llm, input_path, output_path):
    arguments = ["translate", "-m", llm.url, "--to", "tlh", "--remote-concurrency", "1"]
    return [*arguments, "-i", str(input_path), "-o", str(output_path)]


@pytest.mark.parametrize(("suffix", "line_format"), [("txt", "{}\n"), ("html", "<p>{}</p>\n")])
def test_an_interrupted_file_resumes_without_repeating_a_request(
    llm, tmp_path, suffix, line_format
):
    input_path = tmp_path / f"input.{suffix}"
    output_path = tmp_path / f"output.{suffix}"
    input_path.write_text("".join(map(line_format.format, LINES)))
    arguments = build_arguments(llm, input_path, output_path)
    answered_sources = interrupt_command(llm, arguments, 20)
    assert not output_path.exists()
    input_path.write_text("".join(map(line_format.format, ["A new line.", *LINES])))
    run_command(arguments)
    assert output_path.read_text() == rotate_words(input_path.read_text())
    sources = {request.source for request in llm.requests}
    assert sources == {"A new line.", *LINES} - answered_sources
    assert set(tmp_path.iterdir()) == {input_path, output_path}


@pytest.mark.parametrize("change", ["weights", "prompt", "parameters", "language"])
def test_a_changed_model_or_prompt_reuses_no_answer(llm, tmp_path, change):
    (tmp_path / "input").write_text("\n".join(LINES[:5]))
    (tmp_path / "prompt").write_text("{{ text }}")
    arguments = build_arguments(llm, tmp_path / "input", tmp_path / "output")
    interrupt_command(llm, arguments, 3)
    if change == "weights":
        llm.models = [{"id": "mock", "meta": {"size": 2}}]
    elif change == "prompt":
        arguments += ["--remote-prompt", str(tmp_path / "prompt")]
    elif change == "parameters":
        arguments += ["--remote-parameters", '{"top_p": 0.5}']
    else:
        arguments += ["--from", "en"]
    run_command(arguments)
    assert {request.source for request in llm.requests} == set(LINES[:5])


def test_a_damaged_resume_file_is_reported_and_kept(llm, tmp_path):
    (tmp_path / "input").write_text("Hello")
    (tmp_path / "output.tulkur-resume").write_text("other content" * 100)
    with pytest.raises(TulkurError, match=r"output\.tulkur-resume.*delete the file"):
        run_command(build_arguments(llm, tmp_path / "input", tmp_path / "output"))
    assert (tmp_path / "output.tulkur-resume").read_text() == "other content" * 100


@pytest.mark.skipif(
    not os.environ.get("TULKUR_TEST_REMOTE"),
    reason="needs the address of an OpenAI-compatible server in TULKUR_TEST_REMOTE",
)
def test_a_real_server_translates_and_keeps_placeholders():
    translator = Translator(
        os.environ["TULKUR_TEST_REMOTE"], source_language="en", target_language="fr"
    )
    greeting, blank, tagged = translator.translate(["Hello, my friend.", "", "Thanks, <b>%s</b>!"])
    assert greeting.startswith(("Bonjour", "Salut")) and blank == ""
    assert tagged.count("<b>%s</b>") == 1
