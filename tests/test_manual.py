"""The guides' commands run, and the manual names only flags and pages that exist."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from factories import LEXICON, make_correct_sentence, make_incorrect_sentence, make_toy_pairs
from office_documents import make_docx, make_paragraph

from tulkur.cli.commands import COMMANDS
from tulkur.cli.main import build_app
from tulkur.networks.base import get_config_class

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXPECTED_FILES = {  # by guide
    "correction": ["sample.tsv", "corrected.txt"],
    "localisation": ["adapted/report.html", "de.po", "offer.de.docx", "help-de/index.md"],
    "low-resource": ["output.de", "built/backward/config.json", "built/student/config.json"],
    "research": ["curves.svg", "ensemble.nbest", "exported/model.npz"],
    "rule-based": ["literal/alignments.jsonl", "literal/gaps.tsv", "lexicon.tsv"],
}


def find_commands(page):
    return re.findall(r"(?m)^tulkur ((?:[a-z-]+) .*)", page.read_text("utf-8"))


def make_input_files():
    files = {}
    sizes = {"train": 200, "crawl": 300, "dev": 10, "test": 10, "news": 400, "bible": 200}
    for seed, (stem, count) in enumerate(sizes.items()):
        languages = ("es", "it") if stem == "bible" else ("en", "de")
        for language, side in zip(
            languages, zip(*make_toy_pairs(count, seed), strict=True), strict=True
        ):
            files[f"{stem}.{language}"] = side
    units = (
        f'<tu><tuv xml:lang="en"><seg>{source}</seg></tuv>'
        f'<tuv xml:lang="de"><seg>{target}</seg></tuv></tu>'
        for source, target in make_toy_pairs(200)
    )
    edit = "A 0 1|||R|||le|||REQUIRED|||-NONE-|||0\n"
    return files | {
        "memory.tmx": ['<tmx><header srclang="en"/><body>', *units, "</body></tmx>"],
        "clean.tsv": map("\t".join, make_toy_pairs(100, 9)),
        "words.tsv": map("\t".join, LEXICON.items()),
        "terms.csv": map(",".join, [*LEXICON.items()][:3]),
        "app.pot": [f'msgid "{line} %s"\nmsgstr ""\n' for line in files["dev.en"]],
        "manual.md": [f"- **{line}**" for line in files["dev.en"]],
        "help/index.md": files["dev.en"],
        "learners.m2": [f"S {make_incorrect_sentence(n)}\n{edit}" for n in range(200)],
        "test.m2": [f"S {make_incorrect_sentence(n)}\n{edit}" for n in range(5)],
        "test.txt": map(make_incorrect_sentence, range(5)),
        "essay.txt": [make_correct_sentence(1), make_incorrect_sentence(2)],
    }


@pytest.mark.parametrize("guide", sorted(path.stem for path in ROOT.glob("docs/guides/*.md")))
def test_a_guide_runs(guide, tmp_path, monkeypatch, request):
    """Run each command as written, except for the training budget and the published model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tulkur.server.app.Server.run", lambda server: server.socket.close())
    for name, lines in make_input_files().items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    Path("offer.docx").write_bytes(make_docx(make_paragraph(make_toy_pairs(1)[0][0])))
    for command in find_commands(ROOT / f"docs/guides/{guide}.md"):
        if "--apertium" in command and not (
            shutil.which("apertium") and b"spa-ita" in subprocess.check_output(["apertium", "-l"])
        ):
            continue
        command = re.sub(r"--(time|updates) \w+", "--updates 4", command)
        command = re.sub(r"--port \d+", "--port 0", command)
        if "--init" in command:  # the toy language is neither English nor German
            init_flags = f"--init {request.getfixturevalue('toy_run')} --no-filter"
            command = re.sub(r"--init \S+", init_flags, command)
        elif "google-t5/t5-small" in command:
            command = command.replace("google-t5/t5-small", str(request.getfixturevalue("toy_run")))
        build_app()(shlex.split(command), exit_on_error=False, result_action="return_value")
    assert all(Path(name).stat().st_size for name in EXPECTED_FILES[guide])


@pytest.fixture(scope="module")
def flags_by_command():
    network_fields = {"type", "layers", "feed_forward"}
    for network_type in ("transformer", "rnn"):
        network_fields.update(get_config_class(network_type).model_fields)
    common_flags = {"--help", *(f"--network.{name.replace('_', '-')}" for name in network_fields)}
    app = build_app()
    flags = {}
    for name in COMMANDS:
        arguments = app[name].assemble_argument_collection(parse_docstring=False)
        flags[name] = common_flags | {flag for argument in arguments for flag in argument.names}
    return flags


def find_flags(text):
    text = re.sub(r"(--m(?:in|ax))\.\w+", r"\1", text)
    return set(re.findall(r"(?<![\w-])--[a-z][\w.-]*\w", text))


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8").lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_flags_and_links_exist(page, flags_by_command):
    text = page.read_text("utf-8")
    if page.stem != "extending":  # that page defines flags of its own
        for command in find_commands(page):
            flags = find_flags(command.partition("#")[0])
            assert flags <= flags_by_command[command.split()[0]], command
    if page.parent.name == "from":
        rows = [line for line in text.splitlines() if line.startswith("| ")]
        tulkur_column = " ".join(row.split(" | ")[-1] for row in rows)
        assert find_flags(tulkur_column) <= set().union(*flags_by_command.values())
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target)


def test_the_references_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_reference.py"))
    for path, expected in script["render_pages"]().items():
        assert path.read_text("utf-8") == expected, "run python scripts/generate_reference.py"
