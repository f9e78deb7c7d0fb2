"""Fingerprints, and the versioned JSON files that store them."""

import pytest

from tulkur import TulkurError
from tulkur.utils.fingerprint import Fingerprint, migrate_fingerprint
from tulkur.utils.manifest import read_manifest, write_manifest


def test_a_key_that_one_side_lacks_is_a_change():
    stored = Fingerprint({"dropout": 0.1}, {"training_data": ["a"]}).to_json()
    renamed = Fingerprint({"dropout_rate": 0.1}, {"corpus": ["a"]})
    assert set(renamed.find_changes(stored)) == {
        "dropout",
        "dropout_rate",
        "training_data",
        "corpus",
    }


def test_an_option_newer_than_the_run_had_its_default():
    stored = Fingerprint({}, {}).to_json()
    assert Fingerprint({"rank": 8}, {}, {"rank": 8}).find_changes(stored) == {}
    changes = Fingerprint({"rank": 4}, {}, {"rank": 8}).find_changes(stored)
    assert changes == {"rank": "--rank was 8 and is now 4"}


def test_an_optional_stage_is_compared_once_it_has_run():
    stage_keys = {"updates", "forward_model"}
    without_stage = Fingerprint({}, {}, stage_keys=stage_keys)
    with_stage = Fingerprint({"updates": 5}, {}, stage_keys=stage_keys)
    with_model = Fingerprint({"updates": 5}, {"forward_model": {"sha256": "a"}}, {}, stage_keys)
    assert with_stage.find_changes(without_stage.to_json()) == {}
    stored = without_stage.merge_with_stored(with_stage.to_json())
    assert without_stage.find_changes(stored) == {}
    assert set(with_model.find_changes(stored)) == {"forward_model"}


def test_a_model_is_compared_by_the_strongest_stored_digest():
    identity = {"the --init model": 7, "the teacher": [7], "--model": "m", "--max-length": 9}
    stored = migrate_fingerprint(identity, path_options={"--model": "model"})

    def create_fingerprint(**changes):
        digest = {"sha256": "a", "crc32": 7, "path": "m"} | changes
        inputs = {"init_model": digest, "teacher": [digest], "model": digest}
        return Fingerprint({"max_length": 9}, inputs)

    assert create_fingerprint().find_changes(stored) == {}
    assert set(create_fingerprint(crc32=8).find_changes(stored)) == {"init_model", "teacher"}
    assert set(create_fingerprint(path="moved").find_changes(stored)) == {"model"}
    stored = create_fingerprint().merge_with_stored(stored)
    assert create_fingerprint(path="moved").find_changes(stored) == {}
    assert len(create_fingerprint(sha256="b").find_changes(stored)) == 3


def test_migrations_run_in_order(tmp_path):
    write_manifest(tmp_path / "m.json", "test", 1, {"steps": []})
    migrations = {n: lambda fields, n=n: {"steps": [*fields["steps"], n]} for n in (3, 1)}
    assert read_manifest(tmp_path / "m.json", "test", 4, migrations) == {"steps": [1, 3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": "test", "version": 3}', "version 3 of test.*upgrade Tulkur"),
        (b'{"format": "other", "version": 1}', "has format 'other', expected 'test'"),
        (b'{"format": "test", "version": "1"}', "has version '1', expected 1 to 2"),
        (b"[]", "has format None"),
        (b'{"format": "te', "invalid JSON"),
        (b"\xff", "invalid JSON"),
    ],
)
def test_an_unusable_manifest_is_named(tmp_path, content, message):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(TulkurError, match=message):
        read_manifest(tmp_path / "m.json", "test", 2)
