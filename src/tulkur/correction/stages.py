"""The `train` calls that produce a corrector's models, and the division of the budget."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

from tulkur.checkpoints.encoder_registry import is_text_encoder
from tulkur.checkpoints.native import save_model
from tulkur.correction.config import CorrectorConfig
from tulkur.correction.prepare import DataFiles
from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.correction.tagger_initialization import create_initial_tagger
from tulkur.correction.trigram_model import TrigramModel
from tulkur.metrics.evaluate import create_edit_metric
from tulkur.metrics.sentence import UserMetric
from tulkur.options import CorrectorTrainingOptions, TrainingOptions
from tulkur.text.settings import CorpusSettings
from tulkur.training.settings import BaseTrainingSettings
from tulkur.training.train import train
from tulkur.utils.lines import PathLike, read_lines
from tulkur.utils.manifest import Manifest
from tulkur.utils.transaction import remove_path

log = logging.getLogger(__name__)
PRETRAINING_BUDGET_FRACTION = 0.7
LANGUAGE_MODEL_BUDGET_FRACTION = 0.15
# Models copy rare subwords poorly, and short subwords expose the spelling of words.
DEFAULT_VOCAB_SIZE = 4000
RESCORING_BEAM_SIZE = 8

# Paths relative to the corrector's directory.
LANGUAGE_MODEL_PATH = "models/language-model"
TRIGRAMS_PATH = "models/trigrams"
DICTIONARY_PATH = "models/spelling.dic"
WORD_COUNTS_PATH = "models/words.tsv"

_STAGE_SPECIFIC_OPTIONS = {
    *CorpusSettings.model_fields,
    *("time", "updates", "overwrite", "seed", "source_dropout"),
    *("init", "preset", "network", "vocabulary_size", "vocabulary", "embeddings"),
}


@dataclass(frozen=True)
class TrainingPlan:
    """The values that a run fixes when it starts, and reads from its manifest when it resumes."""

    language: str
    defaults: CorrectorTrainingOptions  # for the options that the user left unset
    annotated_pair_counts: list[int]
    training_seconds: float  # the time budget of all stages together

    def to_manifest(self) -> Manifest:
        """Return the fields under their stored keys."""
        return {
            "language": self.language,
            "defaults": self.defaults,
            "sizes": self.annotated_pair_counts,
            "seconds": self.training_seconds,
        }

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Read the fields that `to_manifest` returned."""
        return cls(
            language=manifest["language"],
            defaults=manifest.get("defaults", {}),
            annotated_pair_counts=manifest["sizes"],
            training_seconds=manifest["seconds"],
        )


@dataclass(frozen=True)
class _Stage:
    """One call of `train`."""

    model_path: str  # relative to the corrector's directory
    budget_fraction: float
    corpora: list[Path]
    validation_path: Path
    options: TrainingOptions  # these override the options that all stages share


class EnsembleTrainer:
    """Trains all models of the corrector in `directory`. A finished stage returns immediately."""

    def __init__(
        self,
        directory: Path,
        files: DataFiles,
        plan: TrainingPlan,
        settings: CorrectorTrainingSettings,
    ) -> None:
        self.directory = directory
        self.files = files
        self.plan = plan
        self.settings = settings
        shared_names = BaseTrainingSettings.model_fields.keys() - _STAGE_SPECIFIC_OPTIONS
        self.shared_options = cast(TrainingOptions, settings.model_dump(include=shared_names))
        self.initial_model: PathLike | None = settings.init
        if settings.init:
            self.shared_options["source_prefix"] = settings.source_prefix or ""
        # All members of an ensemble need one vocabulary: the user's, or the first model's.
        self.vocabulary_model = settings.vocabulary

    def train_models(self) -> CorrectorConfig:
        """Train or resume every model, and return the corrector's untuned configuration."""
        if not (self.settings.init and is_text_encoder(self.settings.init)):
            return self._train_all_stages()
        path = self.files.initial_tagger
        corpus_count = len(self.plan.annotated_pair_counts)
        try:
            save_model(create_initial_tagger(self.settings.init, self.files, corpus_count), path)
            self.initial_model = path
            return self._train_all_stages()
        finally:
            remove_path(path)  # it is as large as the encoder, and quick to create again

    def _train_all_stages(self) -> CorrectorConfig:
        settings = self.settings
        remaining_fraction = 1.0
        if settings.language_model or settings.pretrain_decoder:
            self._train_language_model()
            remaining_fraction -= LANGUAGE_MODEL_BUDGET_FRACTION
        left_to_right_paths = [f"models/seed-{index + 1}" for index in range(settings.seeds)]
        right_to_left_paths = [
            f"models/right-to-left-{index + 1}" for index in range(settings.right_to_left)
        ]
        model_paths = [*left_to_right_paths, *right_to_left_paths]
        for index, model_path in enumerate(model_paths):
            self._train_member(
                model_path,
                budget_fraction=remaining_fraction / len(model_paths),
                seed=settings.seed + index,
                right_to_left=model_path in right_to_left_paths,
            )
        has_word_counts = (self.directory / WORD_COUNTS_PATH).exists()
        return replace(
            CorrectorConfig.from_models(left_to_right_paths, self.directory),
            language=self.plan.language,
            beam=settings.beam or (RESCORING_BEAM_SIZE if right_to_left_paths else 1),
            language_model=LANGUAGE_MODEL_PATH if settings.language_model else None,
            right_to_left=right_to_left_paths,
            trigrams=self._train_trigram_model(),
            dictionary=DICTIONARY_PATH if settings.spellcheck else None,
            word_counts=WORD_COUNTS_PATH if has_word_counts else None,
        )

    def _train_trigram_model(self) -> str | None:
        """Return the model's relative path, or None if the settings do not ask for one."""
        settings = self.settings
        if settings.trigrams or (settings.trigrams is None and not settings.init):
            sentences = map(str.split, read_lines(self.files.training_text))
            TrigramModel.train(sentences).save(self.directory / TRIGRAMS_PATH)
            return TRIGRAMS_PATH
        return None

    def _train_language_model(self) -> None:
        options = TrainingOptions(
            language_model=True,
            seed=self.settings.seed,
            metric="cross-entropy",
            edit_weight=1,
            freeze=[],
            prior_penalty=0,
            lora_rank=None,
            interpolation=None,
        )
        if self.settings.init:
            options["vocabulary"] = self.settings.init
        else:
            options |= self._get_new_model_options()
        self._run_stage(
            _Stage(
                model_path=LANGUAGE_MODEL_PATH,
                budget_fraction=LANGUAGE_MODEL_BUDGET_FRACTION,
                corpora=[self.files.training_text],
                validation_path=self.files.held_out_text,
                options=options,
            )
        )

    def _train_member(
        self, model_path: str, budget_fraction: float, seed: int, right_to_left: bool
    ) -> None:
        """Pretrain one model on synthetic errors, and then train it on the annotated pairs."""
        member_options = TrainingOptions(seed=seed, right_to_left=right_to_left)
        initialization = self._get_initialization_options(right_to_left)
        pretraining_fraction = self._get_pretraining_fraction()
        if pretraining_fraction == 1:
            self._pretrain(model_path, budget_fraction, member_options | initialization)
            return
        if pretraining_fraction > 0:
            pretrained_path = f"{model_path}-pretrained"
            self._pretrain(
                pretrained_path,
                budget_fraction * pretraining_fraction,
                member_options | initialization,
            )
            initialization = self._get_fine_tuning_options(self.directory / pretrained_path)
        self._train_on_annotated_data(
            model_path,
            budget_fraction * (1 - pretraining_fraction),
            member_options | initialization,
        )

    def _get_pretraining_fraction(self) -> float:
        if not self.plan.annotated_pair_counts:
            return 1.0
        if self.settings.pretraining is not None:
            return self.settings.pretraining
        return 0.0 if self.settings.init else PRETRAINING_BUDGET_FRACTION

    def _get_initialization_options(self, right_to_left: bool) -> TrainingOptions:
        """Return the options that select the initial weights of a member's first stage."""
        if self.initial_model:
            return TrainingOptions(init=self.initial_model)
        if self.settings.pretrain_decoder and not right_to_left:
            return TrainingOptions(
                decoder_init=self.directory / LANGUAGE_MODEL_PATH,
                network=self.plan.defaults.get("network", {}),
            )
        return self._get_new_model_options()

    def _get_new_model_options(self) -> TrainingOptions:
        settings = self.settings
        options = TrainingOptions(
            preset=settings.preset, network=settings.network, embeddings=settings.embeddings
        )
        if self.vocabulary_model:
            options["vocabulary"] = self.vocabulary_model
        else:
            options["vocabulary_size"] = settings.vocabulary_size or DEFAULT_VOCAB_SIZE
        return options

    def _get_fine_tuning_options(self, pretrained_model: Path) -> TrainingOptions:
        settings = self.settings
        options = TrainingOptions(init=pretrained_model, learning_rate=settings.fine_tuning_rate)
        if settings.adaptation == "fine-tune":
            options["optimizer_state"] = "continue"
        elif not settings.init:
            options["optimizer"] = settings.optimizer or "muon"
        return options

    def _pretrain(self, model_path: str, budget_fraction: float, options: TrainingOptions) -> None:
        self._run_stage(
            _Stage(
                model_path=model_path,
                budget_fraction=budget_fraction,
                corpora=[self.files.training_text],
                validation_path=self.files.synthetic_validation,
                options=options | TrainingOptions(noise=self.files.noise, metric="cross-entropy"),
            )
        )

    def _train_on_annotated_data(
        self, model_path: str, budget_fraction: float, options: TrainingOptions
    ) -> None:
        settings = self.settings
        pair_counts = self.plan.annotated_pair_counts
        corpora = [self.files.get_annotated_path(index) for index in range(len(pair_counts))]
        factors = settings.oversample or [1] * len(pair_counts)
        mix = [count * factor for count, factor in zip(pair_counts, factors, strict=True)]
        options = options.copy()
        if settings.synthetic_share:
            # `train` applies `noise` to the first corpus.
            corpora.insert(0, self.files.training_text)
            mix.insert(0, sum(mix) * settings.synthetic_share / (1 - settings.synthetic_share))
            options["noise"] = self.files.noise
        options["mix"] = mix
        options["source_dropout"] = settings.source_dropout
        options["metric"] = self._create_validation_metric()
        self._run_stage(
            _Stage(model_path, budget_fraction, corpora, self.files.validation, options)
        )

    def _create_validation_metric(self) -> UserMetric:
        """Return the M2 F0.5 metric, since cross-entropy tracks correction quality poorly."""
        sentences_by_reference = {
            " ".join(sentence.apply_gold_edits()): sentence
            for sentence in self.files.read_development_set()
        }

        # `train` stores the function's name as that of the metric.
        def m2(hypotheses: list[str], references: list[str]) -> float:
            sentences = []
            outputs = []
            for hypothesis, reference in zip(hypotheses, references, strict=True):
                if reference in sentences_by_reference:
                    sentences.append(sentences_by_reference[reference])
                    outputs.append(hypothesis)
            if not sentences:
                return 0.0
            metric = create_edit_metric("m2", sentences)
            return metric.compute_score(metric.compute_statistics(outputs).sum(axis=0))

        return m2

    def _run_stage(self, stage: _Stage) -> None:
        output_directory = self.directory / stage.model_path
        log.info("Training %s.", output_directory.name)
        options = self.shared_options | stage.options
        if self.settings.updates:
            options["updates"] = max(1, round(stage.budget_fraction * self.settings.updates))
        else:
            options["time"] = max(0.1, round(stage.budget_fraction * self.plan.training_seconds, 1))
        first_corpus, *further_corpora = stage.corpora
        train(
            first_corpus,
            output_directory,
            corpora=further_corpora,
            valid=stage.validation_path,
            **options,
        )
        self.vocabulary_model = self.vocabulary_model or os.fspath(output_directory)
