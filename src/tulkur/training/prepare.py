"""Preparing a run directory: the fingerprint, the initial model, the shards and hyperparameters."""

import logging
import zlib
from collections import Counter
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from tulkur.checkpoints.digest import compute_model_digest
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.native import save_model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import write_pairs
from tulkur.text.placeholders import mask_pair
from tulkur.training.adaptation import apply_adaptation_defaults, select_evenly
from tulkur.training.corpora import DirectedCorpus, LanguagePair, RunCorpora, list_corpus_paths
from tulkur.training.dataset import encode_source, get_source_length, write_shard
from tulkur.training.guided_alignment import add_alignment_links
from tulkur.training.held_out import CorpusStatistics, scan_corpora
from tulkur.training.hyperparameters import Hardware, estimate_token_budget, resolve_hyperparameters
from tulkur.training.initial_model import (
    check_objective_support,
    create_model,
    load_vocabulary_model,
)
from tulkur.training.multilingual import PairsByDirection, compute_sampling_weights, scan_directions
from tulkur.training.new_language import add_new_languages
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import RESUMABLE_OPTIONS, TrainingSettings
from tulkur.training.task import (
    format_direction_prefix,
    list_target_tokens,
    record_directions,
    record_task,
)
from tulkur.translation.codec import InputFormatError
from tulkur.translation.segmentation import MAX_SEGMENT_TOKENS
from tulkur.utils.fingerprint import Fingerprint, hash_files

log = logging.getLogger(__name__)
VALIDATION_BUDGET_FRACTION = 0.02  # of the tokens that a timed fine-tuning run trains on
MIN_VALIDATION_PAIRS = 100
INPUT_OPTIONS = {"init", "data_weights", "vocabulary", "decoder_init", "embeddings", "noise"}
"""Options that name files. The fingerprint has a digest of the content in place of the path."""


def compute_fingerprint(
    corpora: RunCorpora, pretrained_model: Model | None, settings: TrainingSettings
) -> Fingerprint:
    """Return what must be unchanged for a run to resume."""
    validation_paths = [path for paths in list_corpus_paths(corpora.validation) for path in paths]
    inputs: dict[str, Any] = {
        "training_data": list(map(hash_files, list_corpus_paths(corpora.training))),
        "validation_data": hash_files(validation_paths) or None,
        "data_weights": hash_files(path for path in settings.data_weights or () if path != "none"),
        "embeddings_or_noise": hash_files([settings.embeddings, settings.noise]),
        "init_model": compute_model_digest(pretrained_model) if pretrained_model else None,
    }
    vocabulary_model = load_vocabulary_model(settings)
    if vocabulary_model:
        inputs["vocabulary"] = {"crc32": zlib.crc32(repr(vocabulary_model.target.tokens).encode())}
        if settings.decoder_init:
            inputs["starting_decoder"] = compute_model_digest(vocabulary_model)
    if corpora.directions:  # renaming a file can change them
        entries = [*corpora.training, *corpora.validation]
        inputs["corpus_languages"] = [str(entry.direction) for entry in entries]
    excluded_options = RESUMABLE_OPTIONS | INPUT_OPTIONS
    return Fingerprint.from_settings(settings, excluded_options, inputs, ["corpus_languages"])


def prepare_run(
    directory: TrainingDirectory,
    corpora: RunCorpora,
    pretrained_model: Model | None,
    settings: TrainingSettings,
    hardware: Hardware,
) -> dict[str, Any]:
    """Write the initial model, the shards and the validation set. Return the manifest's fields."""
    if corpora.directions:
        statistics, held_out = scan_directions(corpora, settings)
    else:
        training_corpora = [entry.corpus for entry in corpora.training]
        statistics = scan_corpora(training_corpora, hold_out=not corpora.validation)
        held_out = {None: statistics.held_out}
    model = _prepare_model(corpora, statistics, pretrained_model, settings, hardware)
    validation_pairs = _collect_validation_pairs(corpora, held_out, model)
    held_out_sources = {source for source, _ in statistics.held_out}
    held_out_targets = set()
    if corpora.directions:  # a sentence can occur on either side, in any language pair
        held_out_targets = held_out_sources | {target for _, target in statistics.held_out}
        held_out_sources = held_out_targets
    corpus_counts = [
        _prepare_shard(
            directory.get_shard_stem(shard_index),
            entry,
            select_direction(model, entry.direction),
            held_out_sources,
            held_out_targets,
            settings,
        )
        for shard_index, entry in enumerate(corpora.training)
    ]
    token_count = sum(counts["tokens"] for counts in corpus_counts)
    directed_pairs = [
        (select_direction(model, direction), pairs) for direction, pairs in validation_pairs.items()
    ]
    settings = apply_adaptation_defaults(settings, directed_pairs, token_count)
    if settings.init and settings.time and settings.metric in ("chrf", "bleu"):
        token_budget = estimate_token_budget(model.config, settings, hardware, token_count)
        validation_pairs = _limit_validation_pairs(validation_pairs, model, token_budget)
    write_pairs(directory.validation_path, chain(*validation_pairs.values()))
    save_model(model, directory.initial_model_directory)
    hyperparameters = resolve_hyperparameters(settings, hardware, model.config, token_count)
    if settings.optimizer_state == "continue":
        hyperparameters = replace(hyperparameters, optimizer=read_continued_optimizer(settings))
    pair_counts = [counts["pairs"] for counts in corpus_counts]
    manifest: dict[str, Any] = {
        "recipe": asdict(hyperparameters),
        "network": model.config.as_json(),
        "corpora": corpus_counts,
        "sampling_weights": compute_sampling_weights(corpora.training, pair_counts, settings),
    }
    if corpora.directions:
        manifest["shard_directions"] = [entry.direction for entry in corpora.training]
        manifest["validation_directions"] = [
            {"direction": direction, "pairs": len(pairs)}
            for direction, pairs in validation_pairs.items()
        ]
    return manifest


def select_direction(model: Model, direction: LanguagePair | None) -> Model:
    """Return `model` with the source prefix of `direction`, or unchanged if that is None."""
    if direction is None:
        return model
    return replace(model, source_prefix=format_direction_prefix(model.prompt_format, *direction))


def read_continued_optimizer(settings: TrainingSettings) -> Literal["muon", "adam"]:
    """Return the optimizer of the `init` run, after checking that its state can be continued."""
    earlier_run = TrainingDirectory(Path(settings.init or ""))
    if not earlier_run.checkpoint_path.is_file():
        raise TulkurError(
            f"--optimizer-state continue needs a Tulkur run with its checkpoint, and "
            f"{settings.init} has none. Use --optimizer-state fresh."
        )
    optimizer = earlier_run.read_manifest()["recipe"]["optimizer"]
    if settings.optimizer not in (None, optimizer):
        raise TulkurError(
            f"{settings.init} was trained with --optimizer {optimizer}, so its state cannot be "
            f"continued with --optimizer {settings.optimizer}"
        )
    return optimizer


def _prepare_model(
    corpora: RunCorpora,
    statistics: CorpusStatistics,
    pretrained_model: Model | None,
    settings: TrainingSettings,
    hardware: Hardware,
) -> Model:
    """Return the initial model, with its languages and its source prefix."""
    directions = corpora.directions
    languages = corpora.languages or corpora.training[0].corpus.reader.languages
    language_tokens = list_target_tokens(directions) or statistics.language_tokens
    model = pretrained_model or create_model(statistics, settings, hardware, language_tokens)
    check_objective_support(model, settings)
    if settings.new_language:
        trained_languages = list(chain(*directions) if directions else languages or ())
        model = add_new_languages(model, trained_languages, statistics.sample, settings)
    if directions:
        return record_directions(model, directions, settings)
    return record_task(model, statistics, settings, languages)


def _collect_validation_pairs(
    corpora: RunCorpora, held_out: PairsByDirection, model: Model
) -> PairsByDirection:
    """Return the usable pairs of `held_out` and of the validation corpora."""
    validation_pairs: PairsByDirection = {}
    for direction in dict.fromkeys(entry.direction for entry in corpora.training):
        pairs = list(held_out.get(direction, ()))
        for entry in corpora.validation:
            if entry.direction == direction:
                pairs += [(pair.source.strip(), pair.target.strip()) for pair in entry.corpus]
        directed_model = select_direction(model, direction)
        validation_pairs[direction] = [
            pair for pair in pairs if _is_usable_pair(*pair, directed_model)
        ]
        if not validation_pairs[direction]:
            name = f"the validation corpus of {direction}" if direction else "the validation corpus"
            raise TulkurError(f"{name} has no usable pair: all are empty, too long or malformed")
    return validation_pairs


def _limit_validation_pairs(
    validation_pairs: PairsByDirection, model: Model, token_budget: float
) -> PairsByDirection:
    """Return a sample whose translation takes only a small part of a run's time budget."""
    max_tokens = VALIDATION_BUDGET_FRACTION * token_budget / len(validation_pairs)
    samples = {}
    for direction, pairs in validation_pairs.items():
        token_count = sum(len(model.target.encode(target)) + 1 for _, target in pairs)
        pair_count = max(MIN_VALIDATION_PAIRS, int(len(pairs) * max_tokens / token_count))
        samples[direction] = select_evenly(pairs, pair_count)
        if pair_count < len(pairs):
            log.info(
                "Validating on %d of %d pairs, to fit the time budget.", pair_count, len(pairs)
            )
    return samples


def _prepare_shard(
    stem: Path,
    entry: DirectedCorpus,
    model: Model,
    held_out_sources: set[str],
    held_out_targets: set[str],
    settings: TrainingSettings,
) -> Counter[str]:
    """Write and log one shard, and return the counts of `write_shard`."""
    corpus, corpus_index, direction = entry
    name = f"{corpus.name} ({direction})" if direction else corpus.name
    weights_option = settings.data_weights[corpus_index] if settings.data_weights else "none"
    weights_path = None if weights_option == "none" else weights_option
    max_length = model.config.clamp_length(settings.max_length)
    counts = write_shard(
        corpus, weights_path, model, max_length, held_out_sources, stem, held_out_targets
    )
    skipped_summary = ", ".join(
        f"{count:,} {reason}"
        for reason, count in counts.items()
        if reason not in ("pairs", "tokens")
    )
    summary = f"{counts['pairs']:,} pairs; skipped {skipped_summary or 'none'}"
    if not counts["pairs"]:
        raise TulkurError(f"{name} leaves nothing to train on: {summary}")
    log.info("%s: %s", name, summary)
    if settings.guided_alignment:
        add_alignment_links(stem, model, settings.threads)
    return counts


def _is_usable_pair(source: str, target: str, model: Model) -> bool:
    """Return whether a validation pair is non-empty, well-formed and short enough to score."""
    if not source or not target:
        return False
    if not model.factors:
        source, target = mask_pair(source, target, model.source.placeholder_style)
    try:
        source_length = get_source_length(encode_source(source, model), model)
    except InputFormatError:
        return False
    target_length = len(model.target.encode(target)) + 1  # with EOS
    return max(source_length, target_length) <= model.config.clamp_length(MAX_SEGMENT_TOKENS)
