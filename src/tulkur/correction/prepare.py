"""Preparing a corrector's data: tokenized text, its noise model, training and development sets."""

import json
import random
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from tulkur.correction.confusions import build_confusion_sets, read_confusions, write_confusions
from tulkur.correction.error_patterns import (
    add_observed_errors,
    infer_error_patterns,
    remove_rare_words,
)
from tulkur.correction.plain_text import TokenizedText, TokenPair
from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.correction.spelling_corrector import write_word_counts
from tulkur.errors import TulkurError
from tulkur.formats.corpus import write_pairs
from tulkur.formats.m2 import AnnotatedSentence, format_m2, parse_m2
from tulkur.settings import count_available_cores
from tulkur.text.noise import ErrorGenerator, NoiseModel, count_words
from tulkur.text.token_edits import compute_token_edits
from tulkur.utils.lines import read_lines, write_text

MAX_HELD_OUT_SENTENCES = 2000
MAX_HELD_OUT_FRACTION = 0.05
MAX_SYNTHETIC_VALIDATION_PAIRS = 300
MAX_VALIDATION_PAIRS = 1500


class DataFiles:
    """The paths of the prepared data in a run's state directory. All text is tokenized."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.training_text = directory / "text.txt"  # clean sentences to add errors to
        self.held_out_text = directory / "clean.txt"  # clean sentences for tuning the margin
        self.word_counts = directory / "words.tsv"
        self.confusions = directory / "confusions.tsv"
        self.noise = directory / "noise.json"
        self.synthetic_validation = directory / "synthetic-valid.jsonl"  # for pretraining
        self.validation = directory / "valid.jsonl"  # for training on annotated pairs
        self.development = directory / "development.m2"  # for tuning
        self.initial_tagger = directory / "initial-tagger"  # exists only during training

    def get_annotated_path(self, index: int) -> Path:
        """Return the path of the training pairs from the annotated corpus with `index`."""
        return self.directory / f"annotated-{index}.jsonl"

    def iter_annotated_pairs(self, corpus_count: int) -> Iterator[TokenPair]:
        """Yield the training pairs from all annotated corpora."""
        for index in range(corpus_count):
            for record in map(json.loads, read_lines(self.get_annotated_path(index))):
                yield TokenPair(record["source"].split(), record["target"].split())

    def read_development_set(self) -> list[AnnotatedSentence]:
        """Return the development sentences with their reference edits."""
        return list(parse_m2(read_lines(self.development), self.development.name))


class _HeldOutSplit:
    """Selects held-out sentences by hash, so that all duplicates are on the same side."""

    def __init__(self, sentence_count: int) -> None:
        fraction = min(MAX_HELD_OUT_FRACTION, MAX_HELD_OUT_SENTENCES / max(sentence_count, 1))
        self.hash_threshold = 2**32 * fraction

    def is_held_out(self, tokens: list[str]) -> bool:
        return zlib.crc32(" ".join(tokens).encode()) * 2654435761 % 2**32 < self.hash_threshold


def prepare_data(
    files: DataFiles,
    clean_text: TokenizedText | None,
    annotated_corpora: Sequence[TokenizedText],
    validation_corpus: TokenizedText | None,
    language: str,
    settings: CorrectorTrainingSettings,
) -> list[int]:
    """Write all of `files`, and return the number of training pairs of each annotated corpus."""
    pair_counts, held_out_pairs = _write_annotated_pairs(
        files, annotated_corpora, settings.least_error_rate, hold_out=validation_corpus is None
    )
    corpus_count = len(annotated_corpora)
    clean_lines = _write_training_text(files, clean_text, files.iter_annotated_pairs(corpus_count))
    error_generator = _build_error_generator(
        files, files.iter_annotated_pairs(corpus_count), language, settings
    )
    error_generator.save(files.noise)

    development_pairs = [pair for pair in validation_corpus or held_out_pairs if pair.source]
    held_out_lines = sorted(
        clean_lines or {" ".join(pair.target) for pair in development_pairs},
        key=lambda line: zlib.crc32(line.encode()),
    )
    if not held_out_lines or (annotated_corpora and not development_pairs):
        raise TulkurError(
            "there is too little text to hold out a development set; add sentences or set --valid"
        )
    generator = random.Random(settings.seed)
    synthetic_pairs = [
        TokenPair(error_generator(tokens, generator).split(), tokens)
        for tokens in map(str.split, held_out_lines)
    ]
    development_pairs = development_pairs or synthetic_pairs
    _write_token_pairs(files.synthetic_validation, synthetic_pairs[:MAX_SYNTHETIC_VALIDATION_PAIRS])
    _write_token_pairs(files.validation, development_pairs[:MAX_VALIDATION_PAIRS])
    with write_text(files.held_out_text) as file:
        file.writelines(f"{line}\n" for line in held_out_lines)
    with write_text(files.development) as file:
        if validation_corpus and validation_corpus.corpus.format == "m2":
            file.writelines(f"{pair.record}\n" for pair in validation_corpus.corpus)
        else:
            file.writelines(f"{_format_pair_as_m2(pair)}\n" for pair in development_pairs)
    return pair_counts


def _write_annotated_pairs(
    files: DataFiles, corpora: Sequence[TokenizedText], min_error_rate: float, hold_out: bool
) -> tuple[list[int], list[TokenPair]]:
    """Write each corpus's training pairs. Return their counts, and the held-out pairs."""
    split = _HeldOutSplit(sum(1 for text in corpora for _ in text.corpus))
    pair_counts = []
    held_out_pairs = []
    for index, text in enumerate(corpora):
        pairs: Iterable[TokenPair] = text
        if min_error_rate:
            pairs = compress(text, adapt_error_rate(text, min_error_rate))
        pairs = filter(all, pairs)
        if hold_out:
            held_out_pairs += [pair for pair in filter(all, text) if split.is_held_out(pair.target)]
            pairs = (pair for pair in pairs if not split.is_held_out(pair.target))
        pair_count = _write_token_pairs(files.get_annotated_path(index), pairs)
        if not pair_count:
            raise TulkurError(f"{text.corpus.name} leaves no pair to train on")
        pair_counts.append(pair_count)
    return pair_counts, held_out_pairs


def _write_training_text(
    files: DataFiles, clean_text: TokenizedText | None, annotated_pairs: Iterable[TokenPair]
) -> set[str]:
    """Write `clean_text` and the annotated targets, and return the lines held out from them."""
    held_out_lines = set[str]()
    with write_text(files.training_text) as file:
        if clean_text:
            split = _HeldOutSplit(sum(1 for _ in clean_text.corpus))
            for tokens in filter(None, clean_text.iter_targets()):
                if split.is_held_out(tokens):
                    held_out_lines.add(" ".join(tokens))
                else:
                    file.write(" ".join(tokens) + "\n")
        targets = (" ".join(pair.target) for pair in annotated_pairs)
        file.writelines(f"{line}\n" for line in targets if line not in held_out_lines)
    return held_out_lines


def _build_error_generator(
    files: DataFiles,
    annotated_pairs: Iterable[TokenPair],
    language: str,
    settings: CorrectorTrainingSettings,
) -> ErrorGenerator:
    """Fit the noise model to the training text. Also writes the word counts and confusion sets."""
    counts = count_words(map(str.split, read_lines(files.training_text)))
    write_word_counts(counts, files.word_counts)
    if settings.confusions:
        confusions = read_confusions(settings.confusions)
    else:
        threads = settings.threads or count_available_cores()
        confusions = build_confusion_sets(counts, language, settings, threads)
        write_confusions(confusions, files.confusions)  # for reuse with --confusions
    noise_model = NoiseModel.from_word_counts(counts, confusions)
    if settings.habit_rate:
        noise_model = remove_rare_words(noise_model, counts)
        sentences = map(str.split, read_lines(files.training_text))
        prior = infer_error_patterns(sentences, counts, language)
        noise_model.error_patterns = add_observed_errors(prior, annotated_pairs)
    return ErrorGenerator(noise_model, settings)


def adapt_error_rate(
    pairs: Iterable[tuple[list[str], list[str]]], min_error_rate: float
) -> np.ndarray:
    """Return a boolean mask of shape [pairs] that raises the token error rate to `min_error_rate`.

    The pairs that lower the rate most are dropped first, and only until it is reached.
    """
    counts = np.array([_count_edited_tokens(*pair) for pair in pairs], float).reshape(-1, 2)
    edited_counts, total_counts = counts.T
    surplus = edited_counts - min_error_rate * total_counts  # the rate is reached if they sum to 0
    order = np.argsort(surplus, kind="stable")
    remaining_surplus = surplus.sum() - np.concatenate([[0], surplus[order].cumsum()[:-1]])
    mask = np.ones(len(counts), bool)
    mask[order[(remaining_surplus < 0) & (surplus[order] < 0)]] = False
    return mask


def _count_edited_tokens(source: list[str], target: list[str]) -> tuple[int, int]:
    """Return the number of edited tokens, and the number of edited and unchanged ones together."""
    edits = compute_token_edits(source, target)
    edited_count = sum(max(edit.end - edit.start, len(edit.tokens)) for edit in edits)
    unchanged_count = len(source) - sum(edit.end - edit.start for edit in edits)
    return edited_count, edited_count + unchanged_count


def _format_pair_as_m2(pair: TokenPair) -> str:
    edits = compute_token_edits(pair.source, pair.target)
    return format_m2(
        pair.source, ((edit.start, edit.end, "R", " ".join(edit.tokens)) for edit in edits)
    )


def _write_token_pairs(path: Path, pairs: Iterable[TokenPair]) -> int:
    return write_pairs(path, ([" ".join(source), " ".join(target)] for source, target in pairs))
