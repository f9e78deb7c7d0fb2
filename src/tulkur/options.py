"""Types for the `**options` of the public API, which editors and mypy check.

Generated from the settings classes by scripts/generate_options.py. Do not edit.
"""

# fmt: off
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class CorpusOptions(TypedDict, total=False):
    columns: tuple[str, str] | list[str] | None
    encoding: str
    format: Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"] | None
    langs: tuple[str, str] | list[str] | None


class RuntimeOptions(TypedDict, total=False):
    device: str
    precision: Literal["auto", "int8", "float32", "float16", "bfloat16"]
    source_prefix: str | None
    threads: int | None


class EncoderOptions(TypedDict, total=False):
    device: str
    encoder_layer: int | None
    encoder_prefix: str | None
    precision: Literal["auto", "int8", "float32", "float16", "bfloat16"]
    threads: int | None


class RemoteOptions(TypedDict, total=False):
    remote_api: Literal["chat", "completions"]
    remote_concurrency: int
    remote_model: str | None
    remote_parameters: str | None
    remote_prompt: str | PathLike[str] | None
    remote_retries: int
    remote_timeout: float


class TextDecodingOptions(TypedDict, total=False):
    batch_size: int | None
    beam: int
    beam_pruning: bool
    draft: bool
    max_length: int | None
    max_length_factor: float
    mbr: int | None
    mbr_metric: str
    min_length: int
    normalize: float
    sample: bool
    seed: int
    split: bool
    stop_loops: bool
    temperature: float
    top_k: int | None
    word_penalty: float


class DecodingOptions(TextDecodingOptions, total=False):
    alignment: bool
    alternatives: int
    n_best: int | None
    word_scores: bool


class TranslateOptions(TextDecodingOptions, total=False):
    prefixes: str | Iterable[str] | None


class DocumentOptions(TextDecodingOptions, total=False):
    retranslate: bool
    review: bool
    review_below: float | None


class TranslatorOptions(DecodingOptions, total=False):
    device: str
    encoder: str | PathLike[str] | None
    encoder_layer: int | None
    encoder_prefix: str | None
    glossary: Mapping[str, str] | str | PathLike[str] | None
    glossary_encoding: str | None
    memory: str | PathLike[str] | Sequence[Any] | None
    memory_encoding: str | None
    post_edits: str | PathLike[str] | None
    precision: Literal["auto", "int8", "float32", "float16", "bfloat16"]
    protect: bool
    recase: bool
    remote_api: Literal["chat", "completions"]
    remote_concurrency: int
    remote_model: str | None
    remote_parameters: str | None
    remote_prompt: str | PathLike[str] | None
    remote_retries: int
    remote_timeout: float
    shortlist: str | PathLike[str] | None
    shortlist_best: int
    shortlist_first: int
    source_language: str | None
    source_prefix: str | None
    target_language: str | None
    threads: int | None
    vocabs: Sequence[str | PathLike[str]] | None
    weights: Sequence[float] | None


class CorrectionOptions(RuntimeOptions, total=False):
    beam: int | None
    margin: float | None
    tokenized: bool


class ServerOptions(RemoteOptions, total=False):
    allow_host: Sequence[str]
    allow_origin: Sequence[str]
    api_key: str | None
    beam: int
    device: str
    encoder: str | PathLike[str] | None
    encoder_layer: int | None
    encoder_prefix: str | None
    glossary: Sequence[str | PathLike[str]]
    glossary_encoding: str | None
    host: str
    max_characters: int
    max_file_mb: float
    max_queue: int
    memory: Sequence[str | PathLike[str] | Sequence[str | PathLike[str]]] | None
    memory_encoding: str | None
    port: int
    post_edits: str | PathLike[str] | None
    precision: Literal["auto", "int8", "float32", "float16", "bfloat16"]
    source_language: str | None
    source_prefix: str | None
    target_language: str | None
    threads: int | None
    workers: int


class EvaluationOptions(TypedDict, total=False):
    beta: float
    comet_model: str | None
    encoding: str
    lowercase: bool
    samples: int
    tokenize: Literal["auto", "13a", "intl", "zh", "char", "none"]
    word_order: int


class AlignmentOptions(EncoderOptions, total=False):
    columns: tuple[str, str] | list[str] | None
    dictionary: str | PathLike[str] | None
    encoder: str | PathLike[str] | None
    encoding: str
    format: Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"] | None
    langs: tuple[str, str] | list[str] | None
    link_threshold: float
    sample: int
    symmetrize: Literal["posterior", "forward", "reverse", "intersection", "union", "grow-diag", "grow-diag-final", "grow-diag-final-and"]  # noqa: E501
    tokenized: bool | None


class PruningOptions(AlignmentOptions, total=False):
    apertium: str | None
    apertium_dir: str | PathLike[str] | None
    keep: float | None
    keep_count: int | None
    lemmas: Sequence[str] | None
    max: Mapping[str, float]
    min: Mapping[str, float]
    min_score: float | None
    model: str | PathLike[str] | None
    mt_output: str | PathLike[str] | None
    overwrite: bool
    ray: str | None
    source_prefix: str | None
    strict: bool


class FilterOptions(EncoderOptions, total=False):
    backward_model: str | PathLike[str] | None
    cascade: bool
    columns: tuple[str, str] | list[str] | None
    corpus_model: str | PathLike[str] | None
    domain: str | PathLike[str] | None
    domain_model: str | PathLike[str] | None
    encoder: str | PathLike[str] | None
    encoding: str
    fast: bool
    format: Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"] | None
    formula: Literal["calibrated", "paper"]
    forward_model: str | PathLike[str] | None
    keep: float | None
    langs: tuple[str, str] | list[str] | None
    max_words: int
    min_score: float | None
    overwrite: bool
    ray: str | None
    scorer: Sequence[str]
    skip: Sequence[Literal["encoding", "words", "copies", "ratio", "repetition", "markup", "script", "numbers", "duplicates", "language", "domain"]]  # noqa: E501
    test_sets: Sequence[str | PathLike[str]]
    time: str | float | None
    translation_model: str | PathLike[str] | None
    updates: int | None
    words: int | None


class EstimationOptions(EncoderOptions, total=False):
    columns: tuple[str, str] | list[str] | None
    encoding: str
    format: Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"] | None
    langs: tuple[str, str] | list[str] | None


class BaseTrainingOptions(CorpusOptions, total=False):
    average: int
    batch_tokens: int | None
    case_noise: float | None
    clip_norm: float
    device: str
    devices: int
    dropout: float | None
    edit_weight: float
    embeddings: str | PathLike[str] | None
    exponential_smoothing: float
    freeze: Sequence[str]
    init: str | PathLike[str] | None
    interpolation: float | None
    label_smoothing: float | None
    learning_rate: float | None
    lora_rank: int | None
    marker_noise: float | None
    max_length: int
    micro_batch_tokens: int | None
    network: Mapping[str, int | float | str]
    optimizer: Literal["muon", "adam"] | None
    overwrite: bool
    patience: int
    precision: Literal["auto", "float32", "bfloat16", "float16"]
    preset: Literal["tiny", "small", "base", "big"] | None
    prior_penalty: float
    r_drop: float | None
    save_every: str | float | None
    schedule: Literal["linear", "inverse-sqrt", "constant"]
    seed: int
    source_dropout: float
    source_prefix: str | None
    subword_dropout: float | None
    target_dropout: float
    tensorboard: bool
    threads: int | None
    time: str | float | None
    typo_noise: float | None
    updates: int | None
    valid_every: int | None
    vocabulary: str | PathLike[str] | None
    vocabulary_size: int | None
    warmup: int | None
    weight_decay: float | None


class TrainingOptions(BaseTrainingOptions, total=False):
    both_directions: bool
    corpus_langs: Sequence[str] | None
    data_weights: Sequence[str] | None
    decoder_init: str | PathLike[str] | None
    drop_state: bool
    factors: int
    guided_alignment: float
    language_model: bool
    language_temperature: float
    metric: Callable[..., float] | str
    mix: Sequence[float] | None
    new_language: Sequence[str]
    noise: str | PathLike[str] | None
    optimizer_state: Literal["fresh", "continue"]
    right_to_left: bool
    risk: Callable[..., float] | str | None
    risk_alpha: float
    risk_mix: float
    risk_samples: int
    risk_temperature: float
    valid_langs: Sequence[str] | None


class CorrectorTrainingOptions(BaseTrainingOptions, total=False):
    adaptation: Literal["fine-tune", "retrain"]
    beam: int | None
    combine: str | PathLike[str] | None
    confusions: str | PathLike[str] | None
    dictionary: str | PathLike[str] | None
    error_rate: float
    error_spread: float
    fine_tuning_rate: float
    habit_rate: float
    judge: str | PathLike[str] | None
    lang: str | None
    language_model: bool
    least_error_rate: float
    most_changed: float
    operations: tuple[float, float, float, float] | list[float]
    oversample: Sequence[float] | None
    pretrain_decoder: bool
    pretraining: float | None
    right_to_left: int
    seeds: int
    spellcheck: bool
    speller: Literal["auto", "aspell", "hunspell", "none"]
    synthetic_share: float
    tokenized: bool | None
    trigrams: bool | None
    typo_rate: float
    words: int


class DistillingOptions(BaseTrainingOptions, total=False):
    lessons: int
    remote_api: Literal["chat", "completions"]
    remote_concurrency: int
    remote_model: str | None
    remote_parameters: str | None
    remote_prompt: str | PathLike[str] | None
    remote_retries: int
    remote_timeout: float
    teacher_beam: int
    teacher_prefix: str | None


class BuildOptions(RemoteOptions, total=False):
    backward: str | PathLike[str] | None
    columns: tuple[str, str] | list[str] | None
    corpora: Sequence[str | PathLike[str] | Sequence[str | PathLike[str]]] | None
    device: str
    distill: bool | dict[str, Any]
    drop_state: bool
    encoding: str
    filter: bool | dict[str, Any]
    format: Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"] | None
    general: Sequence[str | PathLike[str]] | None
    glossary: str | PathLike[str] | None
    init: str | PathLike[str] | None
    langs: tuple[str, str] | list[str] | None
    monolingual: str | PathLike[str] | None
    overwrite: bool
    test: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    threads: int | None
    time: str | float | None
    train: dict[str, Any]
    updates: int | None
    valid: str | PathLike[str] | Sequence[str | PathLike[str]] | None
