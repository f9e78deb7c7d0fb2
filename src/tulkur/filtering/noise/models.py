"""The filter's neural models: loads those that the user provides, and trains the others."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.filtering.noise.rules import hash_text
from tulkur.filtering.noise.sampling import TextPair
from tulkur.filtering.noise.score_store import MODEL_ROLES, TRANSLATION_ROLES
from tulkur.filtering.noise.settings import DEFAULT_TIME, FilterSettings
from tulkur.filtering.noise.surface import extract_letters
from tulkur.ops.devices import choose_device
from tulkur.settings import count_available_cores, parse_duration
from tulkur.text.prompt import PromptFormat
from tulkur.utils.lines import write_text

log = logging.getLogger(__name__)
MIN_TRAINING_PAIRS = 100
MAX_TRAINING_PAIRS = 1_000_000
MAX_VALIDATION_PAIRS = 100
MAX_EPOCHS = 12  # so that a small corpus does not use the whole time budget
# Approximate training throughput.
PAIRS_PER_CORE_SECOND = 400
PAIRS_PER_GPU_SECOND = 8000
FOLD_COUNT = 2


class TrainingDataSource(NamedTuple):
    """The training data of one role."""

    sample_pairs: Callable[[int], list[TextPair]]  # takes the maximum number of pairs
    is_noisy_corpus: bool  # then each fold is scored by a model that was not trained on it


def compute_fold(source: str) -> int:
    """Return the cross-validation fold of a pair. Near duplicates are in the same fold."""
    return hash_text(extract_letters(source)) % FOLD_COUNT


def _is_multilingual(prompt_format: PromptFormat) -> bool:
    return prompt_format.needs_languages or bool(prompt_format.language_tokens)


def load_provided_models(settings: FilterSettings) -> dict[str, list[Model]]:
    """Load the models that `settings` names. Returns a list of one model for each such role."""
    models = {}
    if settings.translation_model:
        model = load_model(settings.translation_model)
        if model.config.is_language_model or not _is_multilingual(model.prompt_format):
            raise TulkurError(
                f"--translation-model requires a model for both directions, and "
                f"{settings.translation_model} is none; use --forward-model and --backward-model"
            )
        models = {role: [model] for role in TRANSLATION_ROLES}
    for role in MODEL_ROLES:
        name = getattr(settings, f"{role}_model")
        if not name:
            continue
        model = load_model(name)
        expected_type = "translation" if role in TRANSLATION_ROLES else "language"
        actual_type = "language" if model.config.is_language_model else "translation"
        if actual_type != expected_type:
            raise TulkurError(
                f"--{role}-model requires a {expected_type} model, but {name} is a "
                f"{actual_type} model"
            )
        models[role] = [model]
    return models


def _get_time_weight(role: str, source: TrainingDataSource) -> int:
    """Return a role's relative part of the time budget."""
    if role in TRANSLATION_ROLES:
        return 4
    return FOLD_COUNT if source.is_noisy_corpus else 1


class ScoringModelTrainer:
    """Trains models in `directory`, and resumes those that it finds there."""

    def __init__(
        self, settings: FilterSettings, languages: tuple[str, str] | None, directory: Path
    ) -> None:
        self.settings = settings
        self.languages = languages
        self.directory = directory
        self.pairs_per_second = PAIRS_PER_GPU_SECOND
        if choose_device(settings.device) == "cpu":
            core_count = settings.threads or count_available_cores()
            self.pairs_per_second = PAIRS_PER_CORE_SECOND * core_count
        self.vocabulary_model: Path | None = None  # the first translation model; others reuse it

    def train_models(self, sources: dict[str, TrainingDataSource]) -> dict[str, list[Model]]:
        """Return the models of each role that has enough text: one, or one for each fold."""
        time_weights = {role: _get_time_weight(role, source) for role, source in sources.items()}
        total_seconds = parse_duration(self.settings.time or DEFAULT_TIME)
        seconds_per_weight = total_seconds / max(sum(time_weights.values()), 1)
        models = {}
        for role, source in sources.items():
            names = [role]
            if source.is_noisy_corpus:
                names = [f"{role}-{fold}" for fold in range(FOLD_COUNT)]
            seconds = seconds_per_weight * time_weights[role]
            is_prepared = self._get_data_path(names[-1], "train").exists()
            if is_prepared or self._prepare_data(role, names, source, seconds):
                models[role] = [self._train_model(name, role) for name in names]
            else:
                log.warning("There is too little text to train the %s model.", role)
        return models

    def _prepare_data(
        self, role: str, names: list[str], source: TrainingDataSource, seconds: float
    ) -> bool:
        """Write the data files of the models `names`. Returns False if there is too little text."""
        pairs = source.sample_pairs(self._estimate_pair_count(role, seconds))
        datasets = [pairs]
        if source.is_noisy_corpus:
            datasets = [
                [(text, target) for text, target in pairs if compute_fold(text) != fold]
                for fold in range(FOLD_COUNT)
            ]
        if min(map(len, datasets)) < MIN_TRAINING_PAIRS:
            return False
        for name, dataset in zip(names, datasets, strict=True):
            self._write_data(name, role, dataset, seconds / len(names))
        return True

    def _estimate_pair_count(self, role: str, seconds: float) -> int:
        """Return how many pairs one epoch can cover. Preparing more would waste time."""
        if self.settings.updates:
            return min(MAX_TRAINING_PAIRS, 1000 + 200 * self.settings.updates)
        speedup = 1 if role in TRANSLATION_ROLES else 2
        return int(min(MAX_TRAINING_PAIRS, 1000 + self.pairs_per_second * seconds * speedup))

    def _get_data_path(self, name: str, part: str) -> Path:
        return self.directory / "text" / f"{name}.{part}.jsonl"

    def _write_data(self, name: str, role: str, pairs: list[TextPair], seconds: float) -> None:
        """Write a model's data and time budget. The budget lets it resume with other threads."""
        budget_path = self._get_data_path(name, "budget")
        budget_path.parent.mkdir(parents=True, exist_ok=True)
        speedup = 1 if role in TRANSLATION_ROLES else 3
        max_seconds = 3 + MAX_EPOCHS * len(pairs) / self.pairs_per_second / speedup
        budget_path.write_text(json.dumps(max(0.1, round(min(seconds, max_seconds), 1))), "utf-8")
        keys = ("target", "source") if role == "backward" else ("source", "target")
        validation_size = min(MAX_VALIDATION_PAIRS, len(pairs) // 10)
        splits = {"valid": pairs[:validation_size], "train": pairs[validation_size:]}
        for split, split_pairs in splits.items():
            records = (dict(zip(keys, pair, strict=True)) for pair in split_pairs)
            with write_text(self._get_data_path(name, split)) as file:
                file.writelines(json.dumps(record) + "\n" for record in records)

    def _train_model(self, name: str, role: str) -> Model:
        from tulkur.training.train import train

        settings = self.settings
        is_translation_model = role in TRANSLATION_ROLES
        options: dict[str, Any] = {}
        if settings.updates:
            options["updates"] = settings.updates
        else:
            options["time"] = json.loads(self._get_data_path(name, "budget").read_text("utf-8"))
        if is_translation_model:
            languages = self.languages
            options["langs"] = languages[::-1] if languages and role == "backward" else languages
            options["case_noise"] = 0.03
        log.info("Training the %s model.", name)
        model_directory = self.directory / name
        train(
            self._get_data_path(name, "train"),
            model_directory,
            valid=self._get_data_path(name, "valid"),
            columns=("source", "target"),
            language_model=not is_translation_model,
            vocabulary=self.vocabulary_model,
            metric="cross-entropy",
            max_length=128,
            device=settings.device,
            threads=settings.threads,
            **options,
        )
        if is_translation_model and self.vocabulary_model is None:
            self.vocabulary_model = model_directory
        return load_model(model_directory)
