"""The languages and the source prefix that are saved with a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.text.languages import Language
from tulkur.text.prompt import PromptFormat, split_language_token
from tulkur.training.corpora import LanguagePair
from tulkur.training.held_out import CorpusStatistics
from tulkur.training.settings import TrainingSettings


def record_task(
    model: Model,
    statistics: CorpusStatistics,
    settings: TrainingSettings,
    corpus_languages: tuple[str, str] | None,
) -> Model:
    """Return `model` with the prefix and metadata that let it translate without flags.

    Any direction is accepted, since fine-tuning can teach a model a new one.
    """
    source, target = corpus_languages or settings.langs or (None, None)
    prompt_format = model.prompt_format
    prefix = settings.source_prefix
    if prompt_format.tags_source:
        prefix = _choose_tag_pair(prompt_format, statistics, settings, source, target)
    elif prefix is None:
        prefix = _choose_prefix(prompt_format, statistics, settings, source, target)
    metadata = dict(model.metadata)
    if metadata.pop("task", None) or settings.source_prefix is not None:
        metadata.pop("directions", None)  # the model now has one prefix
    metadata.pop("task_prefixes", None)
    if source and target:
        metadata |= {"source_language": str(source), "target_language": str(target)}
        if "directions" in metadata:
            direction = LanguagePair(Language(source), Language(target))
            metadata["directions"] = _merge_directions(prompt_format.directions, [direction])
    prefix_token, _ = split_language_token(prefix)
    tokens = sorted(
        {*prompt_format.language_tokens, *statistics.language_tokens, prefix_token} - {""}
    )
    if tokens and not prompt_format.tags_source:
        has_untagged_lines = statistics.untagged_pair_count > 0 and not prefix_token
        metadata |= {"language_tokens": tokens, "requires_language_token": not has_untagged_lines}
    return _replace_task(model, prefix, metadata, settings)


def list_target_tokens(directions: Sequence[LanguagePair]) -> list[str]:
    """Return a token such as `>>fr<<` for each target language, if there are several."""
    tokens = sorted({f">>{direction.target}<<" for direction in directions})
    return tokens if len(tokens) > 1 else []


def record_directions(
    model: Model, directions: Sequence[LanguagePair], settings: TrainingSettings
) -> Model:
    """Return `model` with the metadata for several `directions`.

    A pretrained model with language tokens keeps all its languages. Any other model translates only
    `directions`, and gets a token for each target unless it has a task prefix.
    """
    prompt_format = model.prompt_format
    metadata = dict(model.metadata)
    for key in ("task_prefixes", "source_language", "target_language"):
        metadata.pop(key, None)
    if not (settings.init and prompt_format.language_tokens):
        metadata["directions"] = _merge_directions((), directions)
        if not prompt_format.task_template:
            tokens = list_target_tokens(directions)
            metadata |= {"language_tokens": tokens, "requires_language_token": bool(tokens)}
    elif not prompt_format.tags_source:
        metadata["requires_language_token"] = True
        if prompt_format.directions:
            metadata["directions"] = _merge_directions(prompt_format.directions, directions)
        elif {direction.source for direction in directions} == {prompt_format.source_language}:
            metadata["source_language"] = str(prompt_format.source_language)
    has_several_targets = bool(list_target_tokens(directions))
    if model.config.input_stream_count > 1 and (has_several_targets or settings.both_directions):
        raise TulkurError(
            "a model with several sources or factors supports one target language, but the "
            f"directions are {', '.join(map(str, directions))}"
        )
    return _replace_task(model, "", metadata, settings)


def format_direction_prefix(prompt_format: PromptFormat, source: str, target: str) -> str:
    """Return the source prefix of a direction. An error for a missing language has the remedy."""
    try:
        return prompt_format.format_prefix(source, target)
    except TulkurError as error:
        raise TulkurError(f"{error}. To add a language, give --new-language NEW:RELATED") from None


def _merge_directions(*sequences: Sequence[tuple[Language, Language]]) -> list[list[str]]:
    """Return the distinct directions in `sequences`, as JSON values."""
    directions = {tuple(direction) for sequence in sequences for direction in sequence}
    return [list(map(str, direction)) for direction in sorted(directions)]


def _replace_task(
    model: Model, prefix: str, metadata: dict[str, Any], settings: TrainingSettings
) -> Model:
    if settings.right_to_left:
        metadata["right_to_left"] = True
    metadata["origin"] = f"Tulkur, from {metadata['origin']}" if "origin" in metadata else "Tulkur"
    return replace(model, source_prefix=prefix, metadata=metadata, shortlist=None)


def _choose_tag_pair(
    prompt_format: PromptFormat,
    statistics: CorpusStatistics,
    settings: TrainingSettings,
    source: str | None,
    target: str | None,
) -> str:
    """Return the prefix for a model that, like NLLB, needs the tokens of both languages."""
    if source and target and settings.source_prefix is None:
        return format_direction_prefix(prompt_format, source, target)
    prompt = prompt_format.resolve(source, target, settings.source_prefix)
    if not prompt.is_complete and statistics.untagged_pair_count:
        raise _build_languages_error()
    return prompt.prefix


def _build_languages_error() -> TulkurError:
    return TulkurError(
        "the model has several directions, and the languages of the corpus are unknown; give "
        "--langs, such as --langs en de"
    )


def _choose_prefix(
    prompt_format: PromptFormat,
    statistics: CorpusStatistics,
    settings: TrainingSettings,
    source: str | None,
    target: str | None,
) -> str:
    """Return the prefix for the source lines that do not start with a language token."""
    if not statistics.untagged_pair_count:
        return ""
    if prompt_format.task_template and source and target:
        return prompt_format.format_task(Language(source), Language(target))
    if prompt_format.directions and source and target:
        return format_direction_prefix(prompt_format, source, target)
    if prompt_format.directions and not (
        prompt_format.default_prefix or prompt_format.resolve().is_complete
    ):
        raise _build_languages_error()
    if not prompt_format.requires_language_token or settings.language_model:
        return prompt_format.default_prefix
    if target and (token := prompt_format.find_language_token(target)):
        return f"{token} "
    if target and settings.langs:
        raise TulkurError(
            f"the model has no language token for {target}; it translates "
            f"{prompt_format.describe_directions()}. To train another language, give a "
            "--source-prefix, or --new-language NEW:RELATED"
        )
    return prompt_format.resolve().prefix or prompt_format.default_prefix
