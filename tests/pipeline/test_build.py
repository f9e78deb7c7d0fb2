"""`build`, and which steps it reruns after a change."""

import pytest
from factories import make_toy_pairs, write_sides

from tulkur import Translator, TulkurError, build, evaluate
from tulkur.formats.corpus import Corpus

PROJECT_TEMPLATE = """corpus = ["train.xx", "train.yy"]
out = "built"
updates = 3
threads = 1
{top_level_lines}
[train]
network = {{ layers = 1, width = 32, heads = 2 }}
vocabulary-size = 400

[filter]
skip = ["language"]
{filter_lines}
"""


def read_sources(path):
    return {pair.source for pair in Corpus(path)}


def read_targets(path):
    return {pair.target for pair in Corpus(path)}


def test_only_changed_steps_are_rerun(toy_run, tmp_path, tulkur_command):
    pairs = make_toy_pairs(200)
    markup = "<script>alert(1)</script> one"
    write_sides(tmp_path, [*pairs, (markup, markup)])
    text_path = tmp_path / "more.yy"
    text_path.write_text("".join(f"{target}\n" for _, target in make_toy_pairs(20, 9) + pairs))
    project_path = tmp_path / "project.toml"
    directory = tmp_path / "built"

    def run_build(top_level_lines="", filter_lines="", **options):
        project_path.write_text(
            PROJECT_TEMPLATE.format(top_level_lines=top_level_lines, filter_lines=filter_lines)
        )
        return build(project_path, **options).redone

    assert run_build() == ["filtered", "data", "model", "evaluation"]
    train, valid, test = (
        read_sources(directory / f"data/{split}.jsonl") for split in ("train", "valid", "test")
    )
    assert len(train | valid | test) == len(train) + len(valid) + len(test) == 200
    report = (directory / "report.html").read_text()
    assert "&lt;script&gt;" in report and "<script" not in report
    assert "kept 200 of 201 pairs" in report and "<svg" in report

    assert run_build(threads=2) == []
    assert run_build(filter_lines="keep = 1.0") == ["filtered"]
    weights = (directory / "model/model.safetensors").read_bytes()
    assert run_build(updates=4) == ["filtered", "model", "evaluation"]
    assert (directory / "previous/model/model.safetensors").read_bytes() == weights

    rows = [f"{source}\t{target}\n" for source, target in [*pairs, ("x", "y")]]
    (tmp_path / "clean.tsv").write_text("".join(rows))
    assert run_build('corpora = ["clean.tsv"]') == ["data", "model", "evaluation"]
    assert read_sources(directory / "data/train.jsonl") == {*train, "x"}

    lines = 'monolingual = "more.yy"\ndistill = { updates = 2, lessons = 0, network.width = 32 }'
    expected_steps = ["data", "back-translated", "model", "student", "evaluation"]
    assert run_build(lines, backward=toy_run) == expected_steps
    synthetic_targets = read_targets(directory / "back-translated/pairs.jsonl")
    assert synthetic_targets
    assert not synthetic_targets & read_targets(directory / "data/test.jsonl")

    text_path.touch()
    result = tulkur_command("build", project_path, "--backward", toy_run)
    assert result.stderr.count("up to date") == 6 and "student" in result.stdout


def test_an_interrupted_build_resumes_and_compares_with_the_initial_model(
    toy_run, tmp_path, monkeypatch
):
    corpus = write_sides(tmp_path, make_toy_pairs(100))
    test_corpus = write_sides(tmp_path, make_toy_pairs(9), "test")
    options = {"init": toy_run, "test": test_corpus, "updates": 2, "filter": False, "threads": 1}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("tulkur.training.train.train", None)
        build(corpus, tmp_path / "out", **options)
    result = build(corpus, tmp_path / "out", **options)
    sources, references = map(list, zip(*make_toy_pairs(9), strict=True))
    for evaluation, model in zip(result.comparison, (toy_run, result.model), strict=True):
        translations = Translator(model).translate(sources)
        assert evaluation.chrf == evaluate("chrf", translations, [references]).score
    assert result.redone == ["model", "evaluation"]
    assert not set(sources) & read_sources(tmp_path / "out/data/train.jsonl")

    # The output directory is the model with its corpus, but not the test set, as its memory.
    translator = Translator(tmp_path / "out")
    assert (
        result.with_memory.chrf
        == evaluate("chrf", translator.translate(sources), [references]).score
    )
    assert not any(map(translator.find_exact_match, sources))
    corpus_sources = {source for source, _ in make_toy_pairs(100)} - set(sources)
    assert all(map(translator.find_exact_match, corpus_sources))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("[train]\nbeem = 1", r"in \[train\], no such option 'beem'"),
        ("tim = '1m'", "no such option 'tim'; did you mean `time`"),
        ("monolingual = 'nothing'", "nothing does not exist"),
        ("init = 'nothing'", "nothing does not exist"),
        ("[train", "not valid TOML"),
    ],
)
def test_an_invalid_project_fails_before_any_step(tmp_path, lines, message):
    write_sides(tmp_path, make_toy_pairs(20))
    project_path = tmp_path / "project.toml"
    project_path.write_text(f'corpus = ["train.xx", "train.yy"]\n{lines}')
    with pytest.raises(TulkurError, match=message):
        build(project_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["valid", "test", "corpora"])
def test_errors_in_secondary_corpora_do_not_advise_the_format_option(tmp_path, option):
    corpus = write_sides(tmp_path, make_toy_pairs(20))
    with pytest.raises(TulkurError, match="suffix") as error:
        build(corpus, tmp_path / "out", **{option: [corpus[0]]})
    assert "--format" not in error.value.message


def test_a_directory_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes").touch()
    with pytest.raises(TulkurError, match="not from a Tulkur run"):
        build(write_sides(tmp_path, make_toy_pairs(20)), tmp_path, overwrite=True)
