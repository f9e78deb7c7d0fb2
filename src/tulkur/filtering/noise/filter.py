"""`filter_corpus`, the entry point of the `filter` job."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar, Unpack, override

from tulkur.filtering.job import SelectionJob
from tulkur.filtering.noise.cascade import Cascade, CorpusProfile
from tulkur.filtering.noise.custom_scorers import CustomScorer, ScoringFunction
from tulkur.filtering.noise.report import FilterWriter
from tulkur.filtering.noise.score_store import ScoreStore
from tulkur.filtering.noise.selection import FilterSelection
from tulkur.filtering.noise.settings import (
    MODEL_OPTIONS,
    NEURAL_OPTIONS,
    SELECTION_OPTIONS,
    FilterSettings,
)
from tulkur.filtering.settings import RUNTIME_OPTIONS
from tulkur.formats.corpus import Corpus, CorpusFiles
from tulkur.ops.devices import choose_device
from tulkur.options import FilterOptions
from tulkur.text.language_id import preload_identifier
from tulkur.utils.fingerprint import Fingerprint, StoredFingerprint, hash_files, migrate_fingerprint
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import Manifest
from tulkur.utils.parallel import Pool
from tulkur.utils.plugins import load_function
from tulkur.utils.run_directory import RunDirectory

if TYPE_CHECKING:
    from tulkur.checkpoints.model import Model
    from tulkur.encoding.encoder import Encoder

log = logging.getLogger(__name__)
# A run without translation or language models has none of these keys.
NEURAL_FINGERPRINT_KEYS = {"time", "updates", "domain_text", *MODEL_OPTIONS}
WEIGHTS_FILENAME = "weights.txt"


class FilterDirectory(RunDirectory):
    """The output directory of `filter`."""

    FORMAT = "tulkur-filter"
    VERSION = 3  # version 2 had only scoring scheme 1
    STATE_DIRECTORY = "measures"
    OWNED_NAMES: ClassVar = {
        "measures": r"(screened|faults|aligned|neural|(own|encoder)-\w+)\.bin"
        r"|aligner\.(json|safetensors)|specimens\.json|examples\.npy|ngrams\.npz",
        "models": r"(forward|backward|domain|corpus)(-[01])?|text",
    }

    @override
    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        checksums = identity.pop("a given model", {})
        models = {f"the {role} model": checksum for role, checksum in checksums.items()}
        return migrate_fingerprint(identity | models)

    def has_neural_stage(self) -> bool:
        """Return whether the stored run was started with translation or language models."""
        fingerprint = self.read_manifest_or_empty().get("fingerprint", {})
        return "time" in fingerprint.get("options", {})


@dataclass(frozen=True)
class FilterResult:
    """The outcome of `filter_corpus`."""

    output_directory: Path
    pairs: int
    """The number of pairs in the corpus."""
    kept: int
    """The number of kept pairs."""
    threshold: float
    """The minimum score of a kept pair."""
    reasons: dict[str, int]
    """The number of rejected pairs for each reason."""


def filter_corpus(
    corpus: CorpusFiles,
    out: PathLike,
    *,
    clean: CorpusFiles | None = None,
    scorers: Sequence[ScoringFunction] = (),
    **options: Unpack[FilterOptions],
) -> FilterResult:
    """Score each pair of a noisy corpus, and keep the pairs that are worth training on.

    Calling it again with the same `out` resumes the run, or selects again from the stored scores.

    Args:
        corpus: One corpus file, or a source file and a target file.
        out: The output directory.
        clean: A trusted corpus to train the aligner and the models on.
        scorers: Functions that take a list of (source, target), and return a factor from 0 to 1
            for each pair.
        **options: The fields of `FilterSettings`.
    """
    settings = FilterSettings(**options)
    output = FilterDirectory(Path(out))
    resumes_models = not settings.fast and not settings.overwrite and output.has_neural_stage()
    job = FilterJob(corpus, clean, scorers, settings, settings.requests_models or resumes_models)
    selection, statistics = job.run(
        output, threads=settings.threads, ray_address=settings.ray, overwrite=settings.overwrite
    )
    undecodable_count = statistics.reason_counts["does not decode"]
    if undecodable_count:
        log.warning(
            "%s pairs do not decode. If that is many, check --encoding.", f"{undecodable_count:,}"
        )
    return FilterResult(
        output_directory=output.path,
        pairs=statistics.pair_count,
        kept=statistics.kept_count,
        threshold=selection.threshold,
        reasons=dict(statistics.reason_counts),
    )


class FilterJob(SelectionJob[FilterSelection]):
    """Scores pairs with a `Cascade`. The constructor validates the scorers, device and models."""

    EXTRA_FILENAMES = (WEIGHTS_FILENAME,)
    MEASURE_FORMAT = "%.4g"
    HISTOGRAM_RANGES: ClassVar = {
        "score": (0, 1),
        "alignment": (0, 1),
        "encoder_score": (0, 1),
        "adequacy": (0, 0.5),
        "domain": (0, 1),
        "forward_entropy": (0, 10),
        "backward_entropy": (0, 10),
    }
    ALLOW_PROCESSES = True

    def __init__(
        self,
        corpus_files: CorpusFiles,
        clean_files: CorpusFiles | None,
        scorers: Sequence[ScoringFunction],
        settings: FilterSettings,
        uses_models: bool,
    ) -> None:
        self.settings = settings
        self.uses_models = uses_models
        functions = [*scorers, *(load_function(name, "--scorer") for name in settings.scorer)]
        self.custom_scorers = list(map(CustomScorer, functions))
        for scorer in self.custom_scorers:
            scorer.compute_digest()  # raises if it cannot be sent to workers
        self.corpus = Corpus(corpus_files, settings, keep_undecodable=True)
        clean_corpus = Corpus.open_secondary(clean_files, self.corpus) if clean_files else None
        self.profile = CorpusProfile(self.corpus, clean_corpus, settings)
        self.input_files: dict[str, Sequence[PathLike | None]] = {
            "corpus": self.corpus.paths,
            "clean_corpus": clean_corpus.paths if clean_corpus else [],
            "test_sets": settings.test_sets,
        }
        self.provided_models: dict[str, list[Model]] = {}
        if settings.device != "auto" and not settings.fast:
            choose_device(settings.device)  # raises if the device is not available
        if uses_models:
            from tulkur.filtering.noise.models import load_provided_models

            self.provided_models = load_provided_models(settings)
            self.input_files["domain_text"] = [settings.domain]
        self.encoder: Encoder | None = None
        if settings.encoder:
            from tulkur.encoding.encoder import load_encoder

            self.encoder = load_encoder(settings)
        model_paths = [getattr(settings, name) for name in (*MODEL_OPTIONS, "encoder")]
        self.input_paths = [*chain.from_iterable(self.input_files.values()), *model_paths]
        self.fingerprint = self._compute_fingerprint()

    def _compute_fingerprint(self) -> Fingerprint:
        inputs: dict[str, Any] = {key: hash_files(paths) for key, paths in self.input_files.items()}
        for role, (model,) in self.provided_models.items():
            from tulkur.checkpoints.digest import compute_model_digest

            inputs[f"{role}_model"] = compute_model_digest(model)
        path_options = {"test_sets", "domain", *MODEL_OPTIONS}
        excluded_options = SELECTION_OPTIONS | RUNTIME_OPTIONS | path_options
        if not self.uses_models:
            excluded_options |= NEURAL_OPTIONS
        return Fingerprint.from_settings(
            self.settings, excluded_options, inputs, NEURAL_FINGERPRINT_KEYS
        )

    @override
    def initialize_run(self, run: RunDirectory) -> Manifest:
        if "language" not in self.settings.skip:
            preload_identifier()
        return self.profile.compute_metadata().to_manifest()

    @override
    def score_pairs(self, run: RunDirectory, pool: Pool) -> FilterSelection:
        store = ScoreStore(run)
        cascade = Cascade(self.profile, pool, store)
        cascade.apply_rules()
        cascade.score_with_aligner()
        if self.uses_models:
            cascade.score_with_models(self.provided_models, run.create_subdirectory("models"))
        if self.encoder:
            cascade.score_with_encoder(self.encoder)
        for scorer in self.custom_scorers:
            cascade.score_with_custom_scorer(scorer)
        return FilterSelection(store, self.settings, self.uses_models)

    @override
    def create_writer(
        self, run: RunDirectory, selection: FilterSelection, files: Mapping[str, IO[str]]
    ) -> FilterWriter:
        return FilterWriter(self.corpus, selection, files[WEIGHTS_FILENAME])
