"""What `filter` stores in its state directory: a record per pair and stage, and corpus metadata."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tulkur.errors import TulkurError
from tulkur.filtering.noise.classifier import ClassifierConfig, NoiseClassifier
from tulkur.filtering.noise.features import (
    FEATURE_NAMES,
    VERBATIM_FEATURES,
    WORD_COUNT,
    create_record_type,
)
from tulkur.filtering.noise.negatives import NOISE_TYPES
from tulkur.filtering.noise.rules import PASSED, REASON_CODES, RULE_RECORD
from tulkur.filtering.quality.scorer import QUALITY_RECORD
from tulkur.utils.manifest import Manifest
from tulkur.utils.run_directory import RunDirectory

TRANSLATION_ROLES = ("forward", "backward")
LANGUAGE_MODEL_ROLES = ("domain", "corpus")
MODEL_ROLES = (*TRANSLATION_ROLES, *LANGUAGE_MODEL_ROLES)
NEURAL_RECORD = np.dtype(
    [("entropies", "f4", len(MODEL_ROLES)), ("features", "f4", 3 * len(TRANSLATION_ROLES))]
)
"""The layout of neural.bin."""
UNREADABLE_REASONS = ("empty", "malformed", "does not decode", "too long")
READ_BLOCK_SIZE = 16_384
METADATA_KEY = "facts"  # in run.json
StoredClassifier = tuple[list[list[float]], list[list[float]], list[float]]
"""The fields of a `NoiseClassifier`."""


class ScoringScheme(NamedTuple):
    """What a run's records and classifiers consist of. A run keeps the scheme it started with."""

    feature_count: int  # the first of FEATURE_NAMES
    classifier: ClassifierConfig  # its noise types are the first of NOISE_TYPES
    is_recalibrated: bool  # on human labels


SCORING_SCHEMES = {
    1: ScoringScheme(WORD_COUNT + 1, ClassifierConfig(8, 0.08, 0.015), False),
    2: ScoringScheme(
        len(FEATURE_NAMES),
        ClassifierConfig(
            len(NOISE_TYPES),
            initial_noise_prior=0.04,
            min_noise_prior=0.01,
            # Synthetic misaligned pairs share no names, but real ones are often on one subject.
            features_excluded_from_misalignment=VERBATIM_FEATURES,
        ),
        is_recalibrated=True,
    ),
}


class FilterMetadata(BaseModel):
    """What the stages have computed for the whole corpus. The aliases are the stored keys.

    A field is stored only after it has been assigned.
    """

    model_config = ConfigDict(populate_by_name=True, ser_json_inf_nan="constants")

    declared_languages: tuple[str, str] | None = Field(alias="named")
    """From the `langs` option or the corpus's header."""
    length_ratio: float = Field(alias="ratio")
    """The median ratio of target characters to source characters."""
    languages: list[str | None]
    """The language identifier's code for each side, or None for a side that is not checked."""
    scheme_version: int = Field(default=1, ge=1, le=max(SCORING_SCHEMES))
    """The key in `SCORING_SCHEMES`."""
    classifiers: list[StoredClassifier] = Field(default_factory=list, alias="judges")
    """The first reads the alignment features. The second, if any, also reads the neural ones."""
    training_pair_count: int = 0
    """How many pairs the aligner was trained on, or 0 if that was not recorded."""
    encoder_offsets: dict[str, float] = Field(default_factory=dict)
    """The result of `estimate_offset` for the digest of each encoder."""
    model_roles: list[str] = Field(default_factory=list, alias="roles")
    """The roles for which neural.bin has scores."""
    dual_cross_entropy_threshold: float = Field(default=0.0, alias="paper_threshold")

    @classmethod
    def read(cls, run: RunDirectory) -> Self:
        """Read the metadata from the manifest of `run`."""
        try:
            return cls.model_validate(run.read_manifest().get(METADATA_KEY))
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(map(str, (METADATA_KEY, *details["loc"])))
            raise TulkurError(
                f"{run.manifest_path} has an invalid value for {key!r}: {details['msg']}"
            ) from None

    def to_manifest(self) -> Manifest:
        """Return the fields of the manifest that hold this metadata."""
        return {METADATA_KEY: self.model_dump(mode="json", by_alias=True, exclude_unset=True)}

    @property
    def scheme(self) -> ScoringScheme:
        return SCORING_SCHEMES[self.scheme_version]

    @property
    def is_calibration_done(self) -> bool:
        """Return whether calibration has run, even if too few pairs left `classifiers` empty."""
        return "classifiers" in self.model_fields_set

    def add_classifier(self, classifier: NoiseClassifier) -> None:
        """Append `classifier` to `classifiers`."""
        fields: Any = tuple(array.tolist() for array in classifier)
        self.classifiers = [*self.classifiers, fields]

    def load_classifiers(self) -> list[NoiseClassifier]:
        """Return `classifiers` with their fields as arrays."""
        return [NoiseClassifier(*map(np.array, fields)) for fields in self.classifiers]


class RecordFile:
    """A file with one fixed-size, little-endian record per pair. It grows as pairs are scored."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.path = path
        self.dtype = np.dtype(dtype).newbyteorder("<")

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0

    def read(self, start: int, count: int) -> np.ndarray:
        """Return up to `count` records from index `start`."""
        return np.fromfile(self.path, self.dtype, count, offset=start * self.dtype.itemsize)

    def write(self, start: int, records: np.ndarray) -> None:
        """Replace everything from index `start`, which discards a killed run's partial write."""
        with self.path.open("ab") as file:
            file.truncate(start * self.dtype.itemsize)
            file.write(records.astype(self.dtype).tobytes())
            file.flush()
            os.fsync(file.fileno())

    def create_nan_records(self, count: int) -> np.ndarray:
        """Return `count` records in which every float is NaN."""
        return np.full(count * self.dtype.itemsize, 0xFF, np.uint8).view(self.dtype)


class ScoreStore:
    """The stored results of all stages of one run. Its length is the number of pairs."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.directory = run.state_directory
        self.metadata = FilterMetadata.read(run)
        self.rule_records = RecordFile(self.directory / "screened.bin", RULE_RECORD)
        self.reason_codes = RecordFile(self.directory / "faults.bin", np.uint8)
        alignment_record = create_record_type(self.metadata.scheme.feature_count)
        self.alignment_records = RecordFile(self.directory / "aligned.bin", alignment_record)
        self.neural_records = RecordFile(self.directory / "neural.bin", NEURAL_RECORD)
        self.encoder_records: RecordFile | None = None
        self.encoder_digest = ""
        self.custom_records: list[tuple[str, RecordFile]] = []
        self.ngram_counts_path = self.directory / "ngrams.npz"
        self.calibration_pairs_path = self.directory / "specimens.json"
        self.calibration_features_path = self.directory / "examples.npy"

    def __len__(self) -> int:
        return len(self.reason_codes)

    def save_metadata(self) -> None:
        """Write `metadata` to the run's manifest."""
        self.run.update_manifest(**self.metadata.to_manifest())

    def add_encoder_records(self, digest: str) -> RecordFile:
        """Register the run's encoder, and return the file of its records."""
        self.encoder_digest = digest
        self.encoder_records = RecordFile(self.directory / f"encoder-{digest}.bin", QUALITY_RECORD)
        return self.encoder_records

    def add_custom_records(self, name: str, digest: str) -> RecordFile:
        """Register a custom scorer, and return the file of its scores."""
        records = RecordFile(self.directory / f"own-{digest}.bin", np.float32)
        self.custom_records.append((name, records))
        return records

    def iter_blocks(self) -> Iterator[tuple[int, int]]:
        """Yield the `start` and `count` of consecutive blocks that cover all pairs."""
        pair_count = len(self)
        for start in range(0, pair_count, READ_BLOCK_SIZE):
            yield start, min(READ_BLOCK_SIZE, pair_count - start)

    def is_readable(self, start: int, count: int) -> np.ndarray:
        """Return bool [count]: which pairs can be scored at all."""
        unreadable_codes = [REASON_CODES[reason] for reason in UNREADABLE_REASONS]
        return ~np.isin(self.reason_codes.read(start, count), unreadable_codes)

    def passes_rules(self, start: int, count: int) -> np.ndarray:
        """Return bool [count]: which pairs pass the rules and are not duplicates."""
        return np.asarray(self.reason_codes.read(start, count) == PASSED)

    def passes_checks(self, start: int, count: int) -> np.ndarray:
        """Return bool [count]: which pairs pass the rules and language identification."""
        is_right_language = self.alignment_records.read(start, count)["language"] == 1
        return self.passes_rules(start, count) & is_right_language
