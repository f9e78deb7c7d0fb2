"""The manifest in an output directory: what each output was translated from, and with what."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, TypeAdapter, ValidationError

from tulkur.errors import TulkurError
from tulkur.formats.output_history import UnitRecord
from tulkur.text.glossary import Glossary
from tulkur.text.languages import Language
from tulkur.text.settings import DocumentSettings
from tulkur.utils.fingerprint import hash_files
from tulkur.utils.manifest import read_manifest, write_manifest

if TYPE_CHECKING:
    from tulkur.translation.translator import Translator

FORMAT_NAME = "tulkur-directory"
FORMAT_VERSION = 1
MANIFEST_PATTERN = ".tulkur-*.json"
_UNKNOWN_LANGUAGE = "und"
# These do not affect the text, or name files whose content is hashed instead.
_IGNORED_OPTIONS = {
    *"threads device batch_size retranslate glossary vocabs memory post_edits".split(),
    *"remote_concurrency remote_timeout remote_retries remote_prompt".split(),
}


class OutputRecord(BaseModel):
    """The state of one output after Tulkur wrote it. Digests are SHA-256."""

    input_digest: str
    settings_digest: str
    output_digest: str
    is_edited: bool = False
    """Whether a person's translations were merged into it."""
    units: dict[str, UnitRecord] = {}


_RECORDS = TypeAdapter(dict[str, list[OutputRecord]])


class DirectoryManifest:
    """The records of one target language, by the output's relative POSIX path.

    A new record is saved before its output is written, and the previous record stays beside it
    until then. After an interruption the output therefore matches one of the two.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, list[OutputRecord]] = {}
        if not path.exists():
            return
        try:
            fields = read_manifest(path, FORMAT_NAME, FORMAT_VERSION)
            self.records = _RECORDS.validate_python(fields.get("outputs"))
        except (TulkurError, ValidationError) as error:
            reason = error if isinstance(error, TulkurError) else f"{path} has invalid records"
            raise TulkurError(
                f"{reason}. If you delete it, all existing outputs count as a person's work."
            ) from None

    def get_record(self, name: str, output_digest: str | None) -> OutputRecord | None:
        """Return the record that has `output_digest`, or else the oldest one of `name`."""
        records = self.records.get(name, [])
        matches = (record for record in reversed(records) if record.output_digest == output_digest)
        return next(matches, records[0] if records else None)

    def save(self) -> None:
        """Replace the manifest file atomically."""
        outputs = _RECORDS.dump_python(dict(sorted(self.records.items())), exclude_defaults=True)
        write_manifest(self.path, FORMAT_NAME, FORMAT_VERSION, {"outputs": outputs}, indent=None)


def get_manifest_path(output_directory: Path, target_language: str | None) -> Path:
    """Return the manifest's path. Each language has its own, so that they can run in parallel."""
    return output_directory / MANIFEST_PATTERN.replace(
        "*", quote(target_language or _UNKNOWN_LANGUAGE, safe="")
    )


def list_outputs_of_other_languages(directory: Path, language: str | None) -> dict[str, str]:
    """Return the language of each output in `directory` that is not in `language`."""
    prefix, suffix = MANIFEST_PATTERN.split("*")
    languages_by_output: dict[str, str] = {}
    for path in sorted(directory.glob(MANIFEST_PATTERN)):
        code = unquote(path.name.removeprefix(prefix).removesuffix(suffix))
        if not Language(code).matches(language or _UNKNOWN_LANGUAGE):
            languages_by_output |= dict.fromkeys(DirectoryManifest(path).records, code)
    return languages_by_output


def hash_bytes(data: bytes) -> str:
    """Return the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()


def compute_settings_digest(
    translator: Translator, settings: DocumentSettings, decoding_options: Mapping[str, Any]
) -> str:
    """Hash the models, the glossary, the memory and the options that affect a translation."""
    options: dict[str, Any] = {}
    decoding = translator.decoding.replace(**decoding_options)
    for group in (translator.settings, decoding, translator.remote_settings, settings):
        # Defaults are omitted, so that an option of a later release changes no digest.
        options |= group.model_dump(mode="json", exclude=_IGNORED_OPTIONS, exclude_defaults=True)
    description = {
        "options": options,
        "files": hash_files(translator.list_input_files()),
        "models": translator.list_model_identifiers(),
        "terms": _list_terms(translator.pipeline.glossary),
    }
    return hash_bytes(json.dumps(description, sort_keys=True).encode())


def _list_terms(glossary: Glossary | None) -> list[Any]:
    """Return the entries of a glossary, which may have come from a mapping instead of a file."""
    return [*glossary.exact.items(), *_list_terms(glossary.fallback)] if glossary else []
