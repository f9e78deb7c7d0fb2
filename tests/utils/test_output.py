"""The output writer: inputs are never overwritten, modes are kept, and signals leave no files."""

import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tulkur import TulkurError
from tulkur.checkpoints.model_files import list_model_files
from tulkur.cli.main import build_app
from tulkur.utils.files import atomic_write
from tulkur.utils.lines import check_output_paths, read_lines, write_text

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and signals")


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "output"
    path.touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with write_text(link) as file:
        file.write("new")
        (partial,) = tmp_path.glob(".partial-*")
        assert not partial.stat().st_mode & 0o077
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert link.is_symlink() and path.read_text() == "new"


def test_new_file_has_the_default_mode_and_may_have_a_long_name(tmp_path):
    (reference := tmp_path / "reference").touch()
    with atomic_write(path := tmp_path / ("n" * 250)) as partial:
        partial.chmod(0o600)
    assert path.stat().st_mode == reference.stat().st_mode


def test_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "output").write_text("old")
    with pytest.raises(ZeroDivisionError), write_text(path) as file:
        file.write("new")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@posix_only
def test_inputs_are_recognized_through_links(tmp_path):
    (path := tmp_path / "input").touch()
    (tmp_path / "symbolic").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    (tmp_path / "directory").symlink_to(tmp_path)
    for name in ("input", "symbolic", "hard", "directory/input"):
        with pytest.raises(TulkurError, match="also the input"):
            check_output_paths([None, tmp_path / name], [None, path])
    with pytest.raises(TulkurError, match="two outputs"):
        check_output_paths([tmp_path / "new", tmp_path / "directory/new"], [path])


@pytest.fixture
def model_directory(tmp_path):
    """A corrector's files. They need not load, since outputs are checked first."""
    files = {
        "corrector.json": '{"models": ["seed-1"], "word_counts": "counts.tsv"}',
        "counts.tsv": "",
        "seed-1/config.json": "{}",
        "seed-1/model.safetensors": "",
        "seed-1/vocabulary.spm": "",
        "seed-1/shortlist.s2t": "",
        "seed-1/app.de.json": "",
        "seed-1/test.de": "",
    }
    for name, text in files.items():
        (path := tmp_path / "corrector" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "corrector"


def test_model_files_exclude_earlier_outputs(model_directory):
    all_names = {path.name for path in model_directory.rglob("*.*")}
    names = {path.name for path in list_model_files([model_directory, "absent/model", None])}
    assert all_names - names == {"app.de.json", "test.de"}


def test_marian_files_include_those_that_its_config_names(tmp_path):
    for name in ("model.npz", "words.en.json", "test.de"):
        (tmp_path / name).touch()
    (tmp_path / "model.npz.yml").write_text("vocabs: [/elsewhere/words.en.json]")
    names = [path.name for path in list_model_files([tmp_path / "model.npz"])]
    assert names == ["model.npz", "model.npz.yml", "words.en.json"]


@pytest.mark.parametrize(
    "command",
    [
        "correct -m corrector -i text -o corrector/counts.tsv",
        "correct -m corrector -i text -o corrector/seed-1/model.safetensors",
        "score text text -m corrector/seed-1 -o corrector/seed-1/vocabulary.spm",
        "score text text -m corrector/seed-1 --glossary terms.csv -o terms.csv",
        "rescore text text -m corrector/seed-1 -o corrector/seed-1/config.json",
        "shortlist text text -m corrector/seed-1 -o corrector/seed-1/model.safetensors",
        "plot -m corrector/seed-1 --search word -o corrector/seed-1/config.json",
        "noise text --confusions terms.csv -o terms.csv",
        "confusions text --dictionary de.dic -o de.aff",
    ],
)
def test_commands_refuse_to_overwrite_any_input(model_directory, monkeypatch, command):
    monkeypatch.chdir(model_directory.parent)
    for name in ("text", "terms.csv", "de.dic", "de.aff"):
        (model_directory.parent / name).touch()
    with pytest.raises(TulkurError, match="also the input"):
        build_app()(command.split(), exit_on_error=False, print_error=False)


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("interface", ["command", "library"])
def test_signal_removes_spooled_and_partial_files(tmp_path, signal_name, interface):
    code = """
import sys
from tulkur.formats.corpus import Corpus
from tulkur.utils.lines import write_text
with write_text("output"):
    Corpus("-")
"""
    arguments = ["-c", code] if interface == "library" else ["-m", "tulkur", "noise", "-"]
    signal_number = getattr(signal, signal_name)
    with subprocess.Popen(
        [sys.executable, *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b"private text\n" * 100_000)
        wait_until(lambda: any(tmp_path.glob("tulkur-*")), process)
        process.send_signal(signal_number)
        # Python runs a handler that arrives just before a blocking read only after that read.
        with suppress(BrokenPipeError):
            process.stdin.write(b"more\n")
        status = process.wait(60)
    assert status == (-signal_number if interface == "library" else 128 + signal_number)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("named_encoding", [None, "utf-8", "cp1252"])
def test_byte_order_mark_decides_the_encoding(tmp_path, encoding, named_encoding):
    (path := tmp_path / "text").write_bytes("\ufeffGröße\r\n猫".encode(encoding))
    assert list(read_lines(path, named_encoding)) == ["Größe", "猫"]


def test_encoding_advice_names_a_flag_only_if_there_is_one(tmp_path):
    (path := tmp_path / "text").write_bytes("Größe".encode("cp1252"))
    with pytest.raises(TulkurError, match="Save the file as UTF-8"):
        list(read_lines(path))
    with pytest.raises(TulkurError) as error_info:
        list(read_lines(path, "utf-8"))
    assert "with --encoding" in error_info.value.message
    with pytest.raises(TulkurError, match="hex is unknown"):
        list(read_lines(path, "hex"))


@pytest.mark.parametrize("content", [b"One.\rTwo.\r", b"One.\rTwo."])
def test_lines_that_end_in_cr_are_refused(tmp_path, content):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(TulkurError, match="end in CR alone"):
        list(read_lines(path))
