"""The step `evaluation` of a build: each system on the test set, and the drift on general text."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import load_model
from tulkur.formats.corpus import Corpus
from tulkur.pipeline.drift import (
    GeneralText,
    compute_drift,
    create_general_text,
    format_score_changes,
)
from tulkur.pipeline.evaluation import evaluate_system
from tulkur.pipeline.project import Project
from tulkur.pipeline.step_results import EvaluationStepResult, TrainingStepResult
from tulkur.pipeline.translating import create_translator
from tulkur.translation.translator import Translator
from tulkur.utils.lines import PathLike, write_text

INITIAL_SYSTEM = "before"  # the name of the `init` model in the comparison
TRAINED_SYSTEM = "model"
MEMORY_SYSTEM = "model + memory"


def get_general_text_path(directory: Path, name: str) -> Path:
    """Return the file of a system's translations of the general text, or of its `source`."""
    return directory / f"general-{name}.txt"


def evaluate_systems(
    directory: Path,
    systems: Mapping[str, PathLike],
    test_path: Path,
    memory_path: Path | None,
    general_text: GeneralText | None,
    project: Project,
    langs: tuple[str, str] | None,
) -> EvaluationStepResult:
    """Write each system's translations to `directory`, and return their scores.

    The drift is measured if `systems` has the initial model, by default on built-in text. The
    trained model is also scored with `memory_path`, which must have no test pair, as its memory.
    """
    pairs = list(Corpus(test_path))
    evaluations = []
    general_translations = {}
    with_memory = None
    for name, path in systems.items():
        model = load_model(path)
        translator = _create_system_translator(model, name == INITIAL_SYSTEM, project, langs)
        evaluation, translations = evaluate_system(name, translator, [model], pairs)
        _write_lines(directory / f"{name}.txt", translations)
        evaluations.append(evaluation)
        if name == INITIAL_SYSTEM and not general_text:
            source_language, _ = langs or translator.languages
            general_text = create_general_text(translator, source_language)
        if general_text and name in (INITIAL_SYSTEM, TRAINED_SYSTEM):
            general_translations[name] = translator.translate(general_text.sources, warn=False)
        if memory_path and name == TRAINED_SYSTEM and model.config.input_stream_count == 1:
            translator.use_memory(memory_path)
            with_memory, translations = evaluate_system(MEMORY_SYSTEM, translator, [model], pairs)
            _write_lines(directory / f"{name}-with-memory.txt", translations)
    if not general_text:
        return EvaluationStepResult(systems=evaluations, with_memory=with_memory)
    for name, lines in {"source": general_text.sources, **general_translations}.items():
        _write_lines(get_general_text_path(directory, name), lines)
    drift = compute_drift(
        general_text, general_translations[INITIAL_SYSTEM], general_translations[TRAINED_SYSTEM]
    )
    return EvaluationStepResult(systems=evaluations, drift=drift, with_memory=with_memory)


def summarize_training(training: TrainingStepResult, evaluation: EvaluationStepResult) -> list[str]:
    """Return sentences on the kept checkpoint, and after fine-tuning, on the gain and the drift."""
    sentences = []
    if training.kept_update is not None:
        sentences.append(
            f"Kept the checkpoint of update {training.kept_update:,} of {training.updates:,}, "
            "the best in validation."
        )
    scores = {row.system: {"bleu": row.bleu, "chrf": row.chrf} for row in evaluation.systems}
    if INITIAL_SYSTEM in scores:
        changes = format_score_changes(scores[INITIAL_SYSTEM], scores[TRAINED_SYSTEM])
        sentences.append(f"Change on the test set: {changes}.")
        sentences.append(
            str(evaluation.drift or "Drift was not measured; give general text with --general.")
        )
    return sentences


def _create_system_translator(
    model: Model, is_initial: bool, project: Project, langs: tuple[str, str] | None
) -> Translator:
    """Only the initial model needs its languages and prefix, since a trained one stores them."""
    settings = project.settings
    return create_translator(
        [model],
        langs if is_initial else None,
        are_langs_explicit=bool(settings.langs),
        source_prefix=project.training_options.get("source_prefix") if is_initial else None,
        glossary=settings.glossary,
        device=settings.device,
        threads=settings.threads,
    )


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with write_text(path) as file:
        file.writelines(f"{line}\n" for line in lines)
