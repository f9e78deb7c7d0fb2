"""Error messages name flags in the shell, keywords in Python and fields over HTTP."""

import pickle
from pathlib import Path

import pytest

from tulkur import DecodingSettings, ModelSettings, TulkurError
from tulkur.settings import check_option_names
from tulkur.utils.manifest import read_manifest
from tulkur.utils.plugins import load_function


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("reduce --batch-size.", "reduce `batch_size`."),
        ("give -m, or --from and --to", "give `model`, or `source_language` and `target_language`"),
        ("add --overwrite", "add `overwrite=True`"),
        ("remove --no-protect", "remove `protect=False`"),
        ("use --precision float32.", "use `precision='float32'`."),
        ("--precision requires a CPU", "`precision` requires a CPU"),
        ("try --beam 2", "try `beam=2`"),
        ("as in --langs en de", "as in `langs=('en', 'de')`"),
        ("see --network.final-norm", "see `network['final_norm']`"),
        ("give --source-prefix 'a --beam b'", "give `source_prefix='a --beam b'`"),
    ],
)
def test_flags_become_keywords(message, expected):
    error = pickle.loads(pickle.dumps(TulkurError(message)))
    assert str(error) == expected
    assert error.message == message


@pytest.mark.parametrize(
    "message",
    [
        "the term 'use --beam here' is empty",
        "runs/--beam and a--beam and --beam.txt",
        "--xyzzy is no option of ours",
        "run python -m spacy download",
        "run tulkur align --overwrite",
    ],
)
def test_other_text_is_unchanged(message):
    assert str(TulkurError(message)) == message


@pytest.mark.parametrize("name", ["--beam", "run --beam 4", "notes -m --overwrite (old)"])
def test_arguments_that_look_like_flags_are_unchanged(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TulkurError) as error:
        read_manifest(Path(name), "format", 1)
    assert str(error.value).startswith(f"cannot read {name}: ")
    with pytest.raises(TulkurError) as error:
        load_function(name, "scorer")
    assert str(error.value).startswith(f"scorer {name}: ")


def test_a_wrapped_error_keeps_both_spellings():
    try:
        raise TulkurError("reduce --beam")
    except TulkurError as cause:
        error = TulkurError(f"line 3: {cause}")
    assert error.message == "line 3: reduce --beam"
    assert str(error) == "line 3: reduce `beam`"


def test_only_request_fields_are_replaced_for_http():
    error = TulkurError("set --to, or see --allow-host")
    assert error.format_for_request({"--to": "target"}) == "set target, or see --allow-host"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threds": 1}, "no such option 'threds'; did you mean `threads`?"),
        ({"xyzzy": 1}, "no such option 'xyzzy'"),
        ({"threads": 0}, "`threads`: expected a value greater than or equal to 1, got 0"),
        ({"source_language": 3}, "`source_language`: expected a valid string, got 3"),
    ],
)
def test_invalid_options_are_named(options, expected):
    with pytest.raises(TulkurError) as error:
        ModelSettings(**options)
    assert str(error.value) == expected


def test_a_suggestion_may_come_from_any_settings_class():
    with pytest.raises(TulkurError, match="did you mean `beam`"):
        check_option_names(["threads", "bem"], ModelSettings, DecodingSettings)
