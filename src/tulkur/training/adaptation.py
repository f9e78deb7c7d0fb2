"""Recognizing domain adaptation: fine-tuning on a small corpus in a task that the model knows.

By default such a run uses LoRA and weight interpolation, which both limit forgetting.
"""

from collections.abc import Sequence
from pathlib import Path

from tulkur.checkpoints.model import Model
from tulkur.metrics.evaluate import evaluate
from tulkur.training.hyperparameters import PARAMETERS_PER_CORPUS_TOKEN, count_compute_parameters
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import TrainingSettings
from tulkur.translation.translator import Translator

DEFAULT_LORA_RANK = 32
DEFAULT_INTERPOLATION = 0.7
MIN_WIDTH = 8 * DEFAULT_LORA_RANK  # in a narrower network, the factors are not small
TEST_PAIR_COUNT = 32
# How much better than a copy of the source a model must translate. Output in another language
# scores about as much as the copy, and so does a grammar corrector.
MIN_CHRF_MARGIN = 15


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced items, in their order."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def apply_adaptation_defaults(
    settings: TrainingSettings,
    validation_sets: Sequence[tuple[Model, Sequence[tuple[str, str]]]],
    corpus_tokens: int,
) -> TrainingSettings:
    """Return `settings`, with defaults for `lora_rank` and `interpolation` where they apply.

    `validation_sets` has, for each direction, the initial model with its prefix, and pairs.
    """
    if settings.init and settings.optimizer_state == "continue":
        recipe = TrainingDirectory(Path(settings.init)).read_manifest()["recipe"]
        defaults = {"lora_rank": recipe.get("lora_rank", 0)}
    elif all(
        _is_adaptation_candidate(model, settings, corpus_tokens)
        and _can_translate(model, pairs, settings)
        for model, pairs in validation_sets
    ):
        defaults = {"lora_rank": DEFAULT_LORA_RANK, "interpolation": DEFAULT_INTERPOLATION}
    else:
        return settings
    explicit_values = settings.model_dump(include=set(defaults), exclude_none=True)
    return settings.replace(**defaults | explicit_values)


def _is_adaptation_candidate(model: Model, settings: TrainingSettings, corpus_tokens: int) -> bool:
    """Return whether the options, the network and the corpus size allow LoRA as the default."""
    selects_other_method = (
        settings.lora_rank == 0 or settings.freeze or settings.prior_penalty or settings.risk
    )
    changes_task = settings.new_language or settings.noise or settings.right_to_left
    if not settings.init or selects_other_method or changes_task:
        return False
    config = model.config
    if config.is_language_model or config.is_tagger or config.width < MIN_WIDTH:
        return False
    # A larger corpus could train the whole network from scratch.
    return corpus_tokens < count_compute_parameters(config) / PARAMETERS_PER_CORPUS_TOKEN


def _can_translate(
    model: Model, pairs: Sequence[tuple[str, str]], settings: TrainingSettings
) -> bool:
    """Return whether `model` translates a sample of `pairs` clearly better than copying would."""
    sources, references = map(list, zip(*select_evenly(pairs, TEST_PAIR_COUNT), strict=True))
    translator = Translator(
        model, source_prefix=model.source_prefix, device="cpu", threads=settings.threads, beam=1
    )
    model_score, copy_score = (
        evaluate("chrf", hypotheses, [references]).score
        for hypotheses in (translator.translate(sources, warn=False), sources)
    )
    return model_score - copy_score >= MIN_CHRF_MARGIN
