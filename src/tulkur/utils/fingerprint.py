"""Fingerprints: the options and the content of the inputs that a run's results depend on."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from tulkur.errors import TulkurError
from tulkur.settings import Settings
from tulkur.utils.lines import PathLike

StoredFingerprint = dict[str, dict[str, Any]]  # the sections "options" and "inputs"
Digest = dict[str, Any]
"""An input's identifiers by method. Runs of format version 1 stored only a weaker method."""
DIGEST_METHODS = ("sha256", "crc32", "path")  # strongest first


@dataclass(frozen=True)
class Fingerprint:
    """Keys are stored on disk: renaming one needs a migration. Values are JSON values."""

    options: dict[str, Any]
    inputs: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    """The value of an option that one side lacks, because it is newer than the stored run."""
    stage_keys: Collection[str] = ()
    """The keys of an optional stage. They are compared only if both sides include that stage."""

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        excluded_options: Collection[str],
        inputs: dict[str, Any],
        stage_keys: Collection[str] = (),
    ) -> Self:
        """Build a fingerprint from `inputs` and all of `settings` but `excluded_options`."""
        options = settings.model_dump(mode="json", exclude=set(excluded_options))
        return cls(options, inputs, get_defaults(type(settings)), stage_keys)

    def to_json(self) -> StoredFingerprint:
        """Return the options and inputs as they compare after a JSON round trip."""
        return json.loads(json.dumps({"options": self.options, "inputs": self.inputs}, default=str))

    def merge_with_stored(self, stored: StoredFingerprint) -> StoredFingerprint:
        """Return a copy of `stored`, updated with this fingerprint's options and inputs."""
        return {section: stored[section] | values for section, values in self.to_json().items()}

    def find_changes(self, stored: StoredFingerprint) -> dict[str, str]:
        """Return a description for each key that differs, including keys that one side lacks."""
        current = self.to_json()
        ignored_keys = set(self.stage_keys)
        sides = (stored, current)
        if all(ignored_keys & {*side["options"], *side["inputs"]} for side in sides):
            ignored_keys = set()
        changes = {}
        for key in sorted({*stored["options"], *current["options"]} - ignored_keys):
            old_value, new_value = (
                side["options"].get(key, self.defaults.get(key)) for side in sides
            )
            if old_value != new_value:
                changes[key] = (
                    f"--{key.replace('_', '-')} was {_format_value(old_value)} "
                    f"and is now {_format_value(new_value)}"
                )
        for key in sorted({*stored["inputs"], *current["inputs"]} - ignored_keys):
            if not _is_same_input(stored["inputs"].get(key), current["inputs"].get(key)):
                changes[key] = f"the {key.replace('_', ' ')} changed"
        return changes


def get_defaults(settings_class: type[Settings]) -> dict[str, Any]:
    """Return the JSON value of each default in `settings_class`, by field name."""
    fields = settings_class.model_fields
    return {
        name: to_jsonable_python(info.get_default(call_default_factory=True))
        for name, info in fields.items()
        if not info.is_required()
    }


def _format_value(value: Any) -> str:
    return "unset" if value is None else str(value)


def _is_same_input(stored: Any, current: Any) -> bool:
    if not stored or not current:
        return not stored and not current
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(
            map(_is_same_input, stored, current, strict=True)
        )
    if isinstance(stored, dict) and isinstance(current, dict):
        for method in DIGEST_METHODS:
            if method in stored:
                return bool(stored[method] == current.get(method))
    return bool(stored == current)


def hash_files(paths: Iterable[PathLike | None]) -> list[str]:
    """Return the SHA-256 of each file's content. None, an option that is unset, is skipped."""
    hashes = []
    for path in filter(None, paths):
        if not Path(path).is_file():
            problem = "is not a regular file" if Path(path).exists() else "does not exist"
            raise TulkurError(f"{path} {problem}")
        with Path(path).open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


def migrate_fingerprint(
    identity: Mapping[str, Any],
    renamed_keys: Mapping[str, str] | None = None,
    path_options: Mapping[str, str] | None = None,
) -> StoredFingerprint:
    """Convert a fingerprint of format version 1, whose keys were flags and English phrases.

    `--batch-tokens` becomes the option `batch_tokens`, and `the training data` the input
    `training_data`, unless `renamed_keys` gives the key. `path_options` gives the input key for
    each flag whose file or model was identified by its path alone.
    """
    options = {}
    inputs: dict[str, Any] = {}
    for key, value in identity.items():
        if path_options and key in path_options:
            inputs[path_options[key]] = {"path": value} if value else None
        elif key.startswith("--"):
            options[key.removeprefix("--").replace("-", "_")] = value
        else:
            default_key = key.removeprefix("the ").replace("--", "").replace(" ", "_")
            inputs[(renamed_keys or {}).get(key, default_key)] = _migrate_checksums(value)
    return {"options": options, "inputs": inputs}


def _migrate_checksums(value: Any) -> Any:
    """In version 1, an integer was the CRC-32 of a model."""
    if isinstance(value, list):
        return list(map(_migrate_checksums, value))
    return {"crc32": value} if isinstance(value, int) else value
