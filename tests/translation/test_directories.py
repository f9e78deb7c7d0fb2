"""Translating a directory tree, and translating it again."""

import json
import shutil
from pathlib import PurePosixPath

import pytest
from mock_llm import LANGUAGES, rotate_words, run_mock_server
from scripted import make_scripted_translator

from tulkur import Translator
from tulkur.cli.main import run_command
from tulkur.errors import TulkurError
from tulkur.formats.locale_paths import map_locale_paths
from tulkur.translation import directories

ANDROID = '<resources><string name="a">good day</string></resources>'


def make_translator(script=str.upper, target_language="de", **options):
    return make_scripted_translator(
        script, source_language="en", target_language=target_language, **options
    )


def write_tree(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8", newline="")


def read_tree(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes().decode() for path in paths}


@pytest.fixture
def source(tmp_path):
    write_tree(tmp_path / "in", {"a.md": "good day\n", "sub/b.txt": " good night\r\n\r\n"})
    return tmp_path / "in"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def test_files_share_a_batch_and_only_changes_are_translated_again(source, output, monkeypatch):
    write_tree(source, {"c.html": "<p>good day</p>"})
    translator = make_translator()
    batches = []
    stream = translator.stream
    monkeypatch.setattr(translator, "stream", lambda x, **k: batches.append(x) or stream(x, **k))
    translator.translate_directory(source, output)
    assert read_tree(output) == {
        "a.md": "GOOD DAY\n",
        "c.html": "<p>GOOD DAY</p>",
        "sub/b.txt": " GOOD NIGHT\r\n\r\n",
    }
    write_tree(source, {"a.md": "good morning\n"})
    (output / "c.html").unlink()
    result = translator.translate_directory(source, output)
    assert list(result.translated) == ["a.md", "c.html"]
    assert result.unchanged == ["sub/b.txt"]
    assert batches == [["good day", "good night"], ["good morning", "good day"]]


def test_options_and_terms_are_part_of_the_manifest(source, output, tmp_path):
    def count_translated(translator, **options):
        return len(translator.translate_directory(source, output, **options).translated)

    assert count_translated(make_translator()) == 2
    assert count_translated(make_translator(batch_size=3)) == 0
    assert count_translated(make_translator(), beam=2) == 2
    assert count_translated(make_translator(beam=2)) == 0
    assert count_translated(make_translator(beam=2, glossary={"cat": "Katze"})) == 2
    memory = tmp_path / "memory.tsv"
    for translation in ("Guten Tag", "Hallo"):
        memory.write_text(f"good day\t{translation}\n")
        assert count_translated(make_translator(memory=[memory])) == 2
        assert (output / "a.md").read_text() == f"{translation}\n"


def test_an_output_of_a_person_is_replaced_only_on_request(source, output):
    translator = make_translator()
    write_tree(output, {"sub/b.txt": "Gute Nacht"})
    assert translator.translate_directory(source, output).kept == ["sub/b.txt"]
    write_tree(output, {"a.md": "Guten Tag"})
    assert translator.translate_directory(source, output).unchanged == ["a.md"]
    write_tree(source, {"a.md": "good morning"})
    assert translator.translate_directory(source, output).kept == ["a.md", "sub/b.txt"]
    assert read_tree(output) == {"a.md": "Guten Tag", "sub/b.txt": "Gute Nacht"}
    translator.translate_directory(source, output, retranslate=True)
    assert (output / "a.md").read_text() == "GOOD MORNING"


def test_a_resource_file_is_updated_by_message(tmp_path):
    def update(messages, translator):
        write_tree(tmp_path, {"en.json": json.dumps(messages)})
        translator.inputs.clear()
        result = translator.translate_directory(tmp_path, tmp_path)
        return result, json.loads((tmp_path / "de.json").read_text())

    translator = make_translator()
    update({"a": "red", "b": "green", "gone": "black"}, translator)
    _, messages = update({"a": "red", "b": "blue", "c": "white"}, translator)
    assert messages == {"a": "RED", "b": "BLUE", "c": "WHITE"}
    assert sorted(translator.inputs) == ["blue", "white"]

    write_tree(tmp_path, {"de.json": json.dumps(messages | {"a": "rot"})})
    source = {"a": "dark red", "b": "pink", "c": "white"}
    result, messages = update(source, translator)
    assert messages == {"a": "rot", "b": "PINK", "c": "WHITE"}
    assert result.flagged_units == [("en.json", "a", ("source_changed",))]
    _, messages = update(source, make_translator(str.title, beam=2))
    assert messages == {"a": "rot", "b": "Pink", "c": "White"}


def test_a_bad_file_does_not_stop_the_others(source, output, tmp_path):
    write_tree(tmp_path, {"private.md": "private text"})
    write_tree(source, {"bad.json": "{", "logo.png": "", "pom.xml": "<project/>", ".git/x.md": "x"})
    write_tree(source, {"values/colors.xml": "<resources/>", "linked.md": "some text"})
    write_tree(source, {"bad.po": "msgid"})
    (source / "link.md").symlink_to(tmp_path / "private.md")
    (source / "loop").symlink_to(source)
    output.mkdir()
    (output / "linked.md").symlink_to(tmp_path / "private.md")
    result = make_translator().translate_directory(source, output, retranslate=True)
    assert list(result.translated) == ["a.md", "sub/b.txt"]
    assert "line 1: not valid JSON" in result.failed.pop("bad.json")
    assert "line 1" in result.failed.pop("bad.po")
    assert "symbolic link" in result.failed.pop("linked.md")
    assert not result.failed
    assert result.skipped == {
        "link.md": "symbolic link",
        "loop": "symbolic link",
        "logo.png": "unsupported format",
        "pom.xml": "unsupported format",
        "values/colors.xml": "nothing to translate",
    }
    assert (tmp_path / "private.md").read_text() == "private text"


def test_outputs_inside_the_input_are_not_translated(source):
    for language in ("de", "fr", "de"):
        make_translator(target_language=language).translate_directory(
            source, source / f"{language}1"
        )
    assert (
        read_tree(source / "de1").keys()
        == read_tree(source / "fr1").keys()
        == {"a.md", "sub/b.txt"}
    )


def test_an_input_is_never_replaced(source):
    write_tree(source, {"values/strings.xml": ANDROID})
    before = read_tree(source)
    result = make_translator().translate_directory(source, source, retranslate=True)
    assert result.skipped["a.md"] == "its output would replace an input"
    new_file = {"values-de/strings.xml": ANDROID.replace("good day", "GOOD DAY")}
    assert read_tree(source) == before | new_file


def test_two_languages_do_not_share_a_file(source, output):
    write_tree(source, {"c.json": '{"a": "red"}'})
    make_translator().translate_directory(source, output)
    result = make_translator(target_language="fr").translate_directory(source, output)
    assert "is the translation into de" in result.failed["c.json"]


@pytest.mark.parametrize("completed_write_count", [0, 1, 2])
def test_an_interrupted_run_resumes(source, output, monkeypatch, completed_write_count):
    translator = make_translator()
    translator.translate_directory(source, output)
    write_tree(source, {"a.md": "red", "sub/b.txt": "green"})
    write_output = directories._DirectoryRun._write_output
    writes = []

    def write_until_interrupted(*arguments):
        if len(writes) < completed_write_count:
            writes.append(write_output(*arguments))
        if len(writes) == completed_write_count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directories._DirectoryRun, "_write_output", write_until_interrupted)
        translator.translate_directory(source, output)
    result = translator.translate_directory(source, output)
    assert len(result.unchanged) == completed_write_count
    assert read_tree(output) == {"a.md": "RED", "sub/b.txt": "GREEN"}


def test_an_edit_during_the_run_is_kept(source, output):
    def edit_and_translate(text):
        write_tree(output, {"a.md": "Guten Tag"})
        return text.upper()

    result = make_translator(edit_and_translate).translate_directory(source, output)
    assert "changed during the run" in result.failed["a.md"]
    assert (output / "a.md").read_text() == "Guten Tag"


def test_the_manifest_moves_with_its_directory_and_is_validated(source, output, tmp_path):
    make_translator().translate_directory(source, output)
    moved = shutil.move(output, tmp_path / "moved")
    assert len(make_translator().translate_directory(source, moved).unchanged) == 2
    write_tree(moved, {".tulkur-de.json": '{"format": "tulkur-directory", "version": 1}'})
    with pytest.raises(TulkurError, match="has invalid records"):
        make_translator().translate_directory(source, moved)


def test_a_remote_model_is_not_asked_again(source, output):
    with run_mock_server() as server:
        Translator(server.url, **LANGUAGES).translate_directory(source, output)
        request_count = len(server.requests)
        result = Translator(server.url, **LANGUAGES).translate_directory(source, output)
    assert (output / "a.md").read_text() == f"{rotate_words('good day')}\n"
    assert len(result.unchanged) == 2
    assert len(server.requests) == request_count


def test_the_command_reports_failures_after_the_other_files(source, output, monkeypatch):
    translator = make_translator()
    monkeypatch.setattr("tulkur.translation.translator.Translator", lambda *_, **__: translator)
    with pytest.raises(TulkurError, match="must be one too; got standard output"):
        run_command(["translate", "-i", str(source)])
    write_tree(source, {"0.json": "{"})
    with pytest.raises(TulkurError, match="1 of the files"):
        run_command(["translate", "-i", str(source), "-o", str(output)])
    assert sorted(read_tree(output)) == ["a.md", "sub/b.txt"]


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("pt-BR", {"values/a.xml": "values-pt-rBR/a.xml", "values-fr/a.xml": None}),
        ("zh-Hans", {"values-night/a.xml": "values-b+zh+Hans-night/a.xml"}),
        ("he", {"values-v21/a.xml": "values-iw-v21/a.xml", "values/a.md": "values/a.md"}),
        ("de", {"Base.lproj/a.strings": "de.lproj/a.strings", "fr.lproj/a.strings": None}),
        ("pt-BR", {"_locales/en/m.json": "_locales/pt_BR/m.json", "_locales/fr/m.json": None}),
        ("de", {"en-US.json": "de.json", "fr.json": None, "devise.en.yml": "devise.de.yml"}),
        ("pt-BR", {"app_en.arb": "app_pt_BR.arb", "app_zh_Hant.arb": None}),
        ("de", {"app.properties": "app_de.properties", "app_fr.properties": None}),
        ("de", {"en/app.properties": "de/app.properties", "api/a.md": "api/a.md"}),
        ("de", {"README.md": "README.de.md", "README.fr.md": None}),
        ("de", {"main.json": "main-de.json", "main-de.json": None}),
        ("de", {"how.md": "how.md", "how_to.md": "how_to.md", "it/a.md": "it/a.md"}),
        ("de", {"po/app.pot": "po/de.po", "po/de.po": None, "po/fr.po": None}),
    ],
)
def test_paths_are_named_for_the_target_language(language, expected):
    targets = map_locale_paths(list(map(PurePosixPath, expected)), "en", language)
    assert {str(path): target and str(target.path) for path, target in targets.items()} == expected


def test_the_best_source_wins_a_shared_output(tmp_path):
    write_tree(tmp_path, {"en-GB.json": '["colour"]', "en-US.json": '["color"]'})
    write_tree(tmp_path, {"app.properties": "a=red\nb=green\n", "app_en.properties": "#\n"})
    result = make_translator().translate_directory(tmp_path, tmp_path)
    assert result.translated == {"app.properties": "app_de.properties", "en-US.json": "de.json"}
