"""`train_corrector`: pretrain on synthetic errors, fine-tune on annotated ones, and tune."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Unpack

from tulkur.checkpoints.digest import load_model_digest
from tulkur.correction.config import CONFIG_FILENAME, CorrectorConfig
from tulkur.correction.defaults import list_unset_options, resolve_defaults
from tulkur.correction.external_models import ExternalModels, remove_unused_models
from tulkur.correction.plain_text import TokenizedText
from tulkur.correction.prepare import DataFiles, prepare_data
from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.correction.spellcheckers import find_dictionary, open_hunspell
from tulkur.correction.stages import (
    DICTIONARY_PATH,
    TRIGRAMS_PATH,
    WORD_COUNTS_PATH,
    EnsembleTrainer,
    TrainingPlan,
)
from tulkur.correction.tagger_initialization import TaggerOrigin, load_tagger_origin
from tulkur.correction.tuning import Tuner
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus, CorpusFiles
from tulkur.options import CorrectorTrainingOptions
from tulkur.settings import parse_duration
from tulkur.training.settings import (
    RESUMABLE_OPTIONS,
    BaseTrainingSettings,
    TrainingSettings,
    merge_config_file,
)
from tulkur.training.train import validate_training_settings
from tulkur.translation.settings import RuntimeSettings
from tulkur.utils.fingerprint import Fingerprint, StoredFingerprint, hash_files, migrate_fingerprint
from tulkur.utils.lines import PathLike, read_lines
from tulkur.utils.run_directory import RunDirectory, open_run
from tulkur.utils.transaction import remove_path

log = logging.getLogger(__name__)
DEFAULT_TIME = "30m"
TUNING_BUDGET_FRACTION = 0.03
FILE_OPTIONS = ("confusions", "dictionary", "embeddings")
# These may change in a finished run.
TUNING_OPTIONS = ("most_changed", "judge", "trigrams", "combine")


class CorrectorDirectory(RunDirectory):
    """The output directory of `train_corrector`."""

    FORMAT = "tulkur-corrector-run"
    STATE_DIRECTORY = "data"
    OWNED_NAMES: ClassVar = {
        "data": r"(annotated-\d+|(synthetic-)?valid)\.jsonl|(text|clean)\.txt"
        r"|(words|confusions)\.tsv|noise\.json|development\.m2|initial-tagger",
        "models": r"(seed|right-to-left)-\d+(-pretrained)?|language-model"
        r"|external-\w+|trigrams|spelling\.(dic|aff)|words\.tsv",
    }

    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        """Convert a version 1 fingerprint, which identified the vocabulary model by its path."""
        return migrate_fingerprint(identity, path_options={"--vocabulary": "vocabulary_model"})


@dataclass(frozen=True)
class CorrectorResult:
    """What `train_corrector` returns."""

    output_directory: Path
    """The output directory, which `Corrector` loads."""
    margin: float
    development: dict[str, Any]
    """The scores m2, precision, recall and clean_changed. With several seeds, also those of the
    single models: runs, mean and spread."""


@dataclass(frozen=True)
class _TrainingInputs:
    clean_text: TokenizedText | None
    annotated_corpora: list[TokenizedText]
    validation_corpus: TokenizedText | None
    tagger_origin: TaggerOrigin | None


def train_corrector(
    out: PathLike,
    *,
    text: PathLike | None = None,
    annotated: CorpusFiles | None = None,
    corpora: Sequence[CorpusFiles] = (),
    valid: CorpusFiles | None = None,
    config: PathLike | None = None,
    **options: Unpack[CorrectorTrainingOptions],
) -> CorrectorResult:
    """Train and tune a grammar corrector in the directory `out`, or resume the run there.

    Args:
        text: Clean text with one sentence per line, to which synthetic errors are added.
        annotated: An M2 file, or a corpus of erroneous sentences and their corrections.
        corpora: Further annotated corpora.
        valid: An annotated corpus for validation and tuning. Held out if omitted.
        config: A TOML file of options, which `options` override.
        **options: The fields of `CorrectorTrainingSettings`.
    """
    start_time = time.monotonic()
    settings = CorrectorTrainingSettings(
        **merge_config_file(dict(options), config, CorrectorTrainingSettings, "train-corrector")
    )
    inputs = _TrainingInputs(
        clean_text=TokenizedText.from_text_file(text, settings.encoding, settings)
        if text
        else None,
        annotated_corpora=[
            TokenizedText(Corpus(files, settings), settings)
            for files in (annotated, *corpora)
            if files
        ],
        validation_corpus=TokenizedText(Corpus(valid, settings), settings) if valid else None,
        tagger_origin=load_tagger_origin(settings),
    )
    _validate_inputs(inputs, settings)
    external_models = ExternalModels(settings, bool(inputs.tagger_origin))
    input_files = _list_input_files(inputs, settings)
    output = CorrectorDirectory(Path(out))
    with open_run(
        output,
        _compute_fingerprint(settings, input_files, inputs.tagger_origin),
        inputs=[*chain(*input_files.values()), settings.init, settings.vocabulary, settings.judge],
        results=[CONFIG_FILENAME],
        overwrite=settings.overwrite,
        initialize=lambda run: _prepare_run(run, inputs, settings, start_time).to_manifest(),
    ) as run:
        corrector_config = _train_and_tune(run, settings, external_models)
    log.info(
        "Development F0.5 %(m2).2f, precision %(precision).2f, recall %(recall).2f; "
        "%(clean_changed).1f%% of clean sentences change.",
        corrector_config.results,
    )
    if not corrector_config.results["recall"]:
        log.warning("The corrector makes no correct edit. Increase --time, or add more text.")
    log.info("The corrector is in %s, with margin %g.", output.path, corrector_config.margin)
    return CorrectorResult(output.path, corrector_config.margin, corrector_config.results)


def _validate_inputs(inputs: _TrainingInputs, settings: CorrectorTrainingSettings) -> None:
    corpus_count = len(inputs.annotated_corpora)
    if not inputs.clean_text and not corpus_count:
        raise TulkurError("no training data: set --text, --annotated or both")
    if settings.oversample and len(settings.oversample) != corpus_count:
        raise TulkurError(
            f"expected {corpus_count} values for --oversample (one per annotated corpus), "
            f"got {len(settings.oversample)}"
        )
    base_options = settings.model_dump(include=set(BaseTrainingSettings.model_fields))
    # `train` reads only the tagger that is later made from an encoder.
    if inputs.tagger_origin and inputs.tagger_origin.encoder_digest:
        base_options |= {"init": None, "freeze": [], "prior_penalty": 0, "interpolation": None}
    validate_training_settings(TrainingSettings(**base_options))


def _list_input_files(
    inputs: _TrainingInputs, settings: CorrectorTrainingSettings
) -> dict[str, Sequence[PathLike | None]]:
    """Return the paths of the input files under their stored fingerprint keys."""
    validation_corpus = inputs.validation_corpus
    return {
        "text": inputs.clean_text.corpus.paths if inputs.clean_text else [],
        "annotated_data": [path for text in inputs.annotated_corpora for path in text.corpus.paths],
        "validation_data": validation_corpus.corpus.paths if validation_corpus else [],
        **{name: [getattr(settings, name)] for name in FILE_OPTIONS},
    }


def _compute_fingerprint(
    settings: CorrectorTrainingSettings,
    input_files: dict[str, Sequence[PathLike | None]],
    tagger_origin: TaggerOrigin | None,
) -> Fingerprint:
    inputs: dict[str, Any] = {key: hash_files(paths) for key, paths in input_files.items()}
    if tagger_origin and tagger_origin.encoder_digest:
        inputs["init_model"] = {"sha256": tagger_origin.encoder_digest}
    else:
        inputs["init_model"] = load_model_digest(settings.init)
    inputs["vocabulary_model"] = load_model_digest(settings.vocabulary)
    inputs["options_left_unset"] = list_unset_options(settings, bool(tagger_origin))
    excluded_options = {*RESUMABLE_OPTIONS, "init", "vocabulary", *TUNING_OPTIONS, *FILE_OPTIONS}
    return Fingerprint.from_settings(settings, excluded_options, inputs)


def _prepare_run(
    run: CorrectorDirectory,
    inputs: _TrainingInputs,
    settings: CorrectorTrainingSettings,
    start_time: float,
) -> TrainingPlan:
    """Write the data and spelling files of a new run. `start_time` is from `time.monotonic`."""
    language = (inputs.clean_text or inputs.annotated_corpora[0]).language
    defaults = resolve_defaults(
        settings, inputs.tagger_origin, language, bool(inputs.annotated_corpora)
    )
    settings = settings.replace(**defaults)
    dictionary_path = _find_valid_dictionary(settings, language) if settings.spellcheck else None
    files = DataFiles(run.state_directory)
    pair_counts = prepare_data(
        files,
        inputs.clean_text,
        inputs.annotated_corpora,
        inputs.validation_corpus,
        language,
        settings,
    )
    run.create_subdirectory("models")
    if dictionary_path:
        for suffix in (".dic", ".aff"):
            copy_path = (run.path / DICTIONARY_PATH).with_suffix(suffix)
            shutil.copy(dictionary_path.with_suffix(suffix), copy_path)
        shutil.copy(files.word_counts, run.path / WORD_COUNTS_PATH)
    budget_seconds = parse_duration(settings.time or DEFAULT_TIME)
    elapsed_seconds = time.monotonic() - start_time
    remaining_seconds = budget_seconds * (1 - TUNING_BUDGET_FRACTION) - elapsed_seconds
    return TrainingPlan(language, defaults, pair_counts, max(budget_seconds / 2, remaining_seconds))


def _find_valid_dictionary(settings: CorrectorTrainingSettings, language: str) -> Path:
    """Return the Hunspell dictionary for spell-checking, after checking that it opens."""
    path = settings.dictionary or find_dictionary(language)
    if not path:
        raise TulkurError(
            f"--spellcheck requires a Hunspell dictionary for the language {language}; "
            "set --dictionary"
        )
    open_hunspell(path)
    return path


def _train_and_tune(
    run: CorrectorDirectory, settings: CorrectorTrainingSettings, external_models: ExternalModels
) -> CorrectorConfig:
    """Train or resume the models, tune the corrector, and write `corrector.json`."""
    plan = TrainingPlan.from_manifest(run.read_manifest())
    settings = settings.replace(**plan.defaults)
    files = DataFiles(run.state_directory)
    config = EnsembleTrainer(run.path, files, plan, settings).train_models()
    tuner = Tuner(
        run.path,
        development_set=files.read_development_set(),
        clean_sentences=list(read_lines(files.held_out_text)),
        max_false_positive_rate=settings.most_changed,
        runtime=RuntimeSettings(device=settings.device, threads=settings.threads),
    )
    seed_paths = [*config.models, *config.taggers]
    config = tuner.tune_config(external_models.add_to_corrector(config, run.path), seed_paths)
    config.save(run.path)
    remove_unused_models(config, run.path)
    if not config.trigrams:
        remove_path(run.path / TRIGRAMS_PATH)
    return config
