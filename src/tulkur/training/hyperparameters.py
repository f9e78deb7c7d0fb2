"""Defaults for the options that the user left unset, from the corpus, hardware and budget.

docs/benchmarks.md has the experiments behind these rules.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tulkur.errors import TulkurError
from tulkur.networks.base import NetworkConfig, get_config_class
from tulkur.settings import parse_duration
from tulkur.training.settings import TrainingSettings

# Sustained throughput over a whole training step.
FLOAT32_CORE_FLOPS = 8e10
BFLOAT16_CORE_FLOPS = 1.6e11
GPU_FLOPS = 3e13
EAGER_UPDATES_PER_SECOND = 30  # for a small model, Python's kernel launches are the limit
CUDA_GRAPH_UPDATES_PER_SECOND = 150  # estimated from the time to pack a batch

FLOPS_PER_PARAMETER = 6.0  # per token, forward and backward
TYPICAL_CPU_BATCH_TOKENS = 2048
TYPICAL_GPU_BATCH_TOKENS = 8192
R_DROP_MIN_EPOCHS = 40  # beyond this, two passes per batch help more than further epochs
R_DROP_WEIGHT = 1.5
PARAMETERS_PER_CORPUS_TOKEN = 8  # the most that a corpus can train from scratch
MINIMUM_RISK_LEARNING_RATE = 0.002


@dataclass(frozen=True)
class Hardware:
    """The estimated throughput of all training processes."""

    gpu_count: int
    core_count: int
    core_flops: float = FLOAT32_CORE_FLOPS
    gpu_flops: float = GPU_FLOPS
    gpu_updates_per_second: int = EAGER_UPDATES_PER_SECOND


@dataclass(frozen=True)
class Hyperparameters:
    """The resolved values of the options with the same names. Read these, not the settings.

    Exactly one of `seconds` and `updates` is set. The field names are stored in `run.json`, under
    the key "recipe".
    """

    seconds: float | None
    updates: int | None
    batch_tokens: int
    optimizer: Literal["muon", "adam"]
    learning_rate: float
    warmup: int
    weight_decay: float
    dropout: float
    label_smoothing: float
    r_drop: float
    subword_dropout: float
    case_noise: float
    typo_noise: float
    marker_noise: float
    lora_rank: int = 0
    interpolation: float = 1.0


def choose_vocab_size(corpus_tokens: int) -> int:
    """Return a vocabulary size that grows with the fourth root of the corpus size.

    It grows slowly because rare subwords are learned poorly and the output layer is expensive.
    """
    return min(32_000, max(1000, round(6000 * (corpus_tokens / 330_000) ** 0.25 / 500) * 500))


def count_compute_parameters(config: NetworkConfig) -> int:
    """Return the number of parameters in the layers and the output projection."""
    layer_parameter_count = sum(
        math.prod(shape)
        for name, shape in config.get_shapes().items()
        if name not in (*config.tables, config.head.table)
    )
    return layer_parameter_count + config.output_size * config.width


def estimate_token_budget(
    config: NetworkConfig, settings: TrainingSettings, hardware: Hardware, corpus_tokens: int
) -> float:
    """Return how many target tokens the run will train on, assuming as many source tokens."""
    if settings.time:
        tokens_per_second = _estimate_tokens_per_second(config, settings, hardware)
        return tokens_per_second * parse_duration(settings.time)
    if settings.updates:
        typical_batch = TYPICAL_GPU_BATCH_TOKENS if hardware.gpu_count else TYPICAL_CPU_BATCH_TOKENS
        return settings.updates * (settings.batch_tokens or typical_batch)
    if settings.risk:
        return corpus_tokens
    if settings.init:
        return 10 * corpus_tokens
    epoch_count = min(100, max(5, 60 * (4e5 / corpus_tokens) ** 0.35))
    return epoch_count * corpus_tokens


def _estimate_tokens_per_second(
    config: NetworkConfig, settings: TrainingSettings, hardware: Hardware
) -> float:
    flops = hardware.gpu_count * hardware.gpu_flops or hardware.core_count * hardware.core_flops
    tokens_per_second = flops / (FLOPS_PER_PARAMETER * count_compute_parameters(config))
    if settings.risk:
        tokens_per_second /= settings.risk_samples
    if not hardware.gpu_count:
        return tokens_per_second
    max_updates_per_second = hardware.gpu_count * hardware.gpu_updates_per_second
    return min(tokens_per_second, max_updates_per_second * TYPICAL_GPU_BATCH_TOKENS)


def choose_network_config(
    settings: TrainingSettings,
    hardware: Hardware,
    vocab_size: int,
    corpus_tokens: int,
    factor_vocab_sizes: Sequence[int] = (),
) -> NetworkConfig:
    """Return the config of `settings.preset`, with the overrides in `settings.network`.

    The default preset is the largest for which both the corpus and the budget have enough tokens.
    """
    overrides: dict[str, Any] = dict(settings.network)
    config_class = get_config_class(overrides.pop("type", "transformer"))
    required_options: dict[str, Any] = {"encoder_layers": 0} if settings.language_model else {}
    default_preset = next(iter(config_class.PRESETS))
    for preset in config_class.PRESETS:
        config = config_class.preset(preset, vocab_size, **required_options)
        parameter_count = count_compute_parameters(config)
        token_budget = estimate_token_budget(config, settings, hardware, corpus_tokens)
        has_enough_data = corpus_tokens > parameter_count / PARAMETERS_PER_CORPUS_TOKEN
        if has_enough_data and token_budget > 5 * parameter_count:
            default_preset = preset
    if settings.guided_alignment and "alignment_heads" in config_class.model_fields:
        overrides.setdefault("alignment_heads", 1)  # as in Marian, the other heads are unguided
    overrides |= required_options | {"factor_vocabularies": factor_vocab_sizes}
    config = config_class.preset(settings.preset or default_preset, vocab_size, **overrides)
    if config.is_language_model and not settings.language_model:
        raise TulkurError("a network with no encoder is a language model; add --language-model")
    return config


def resolve_hyperparameters(
    settings: TrainingSettings, hardware: Hardware, config: NetworkConfig, corpus_tokens: int
) -> Hyperparameters:
    """Return the values in `settings`, with a default for each one that is None."""
    token_budget = estimate_token_budget(config, settings, hardware, corpus_tokens)
    r_drop = settings.r_drop
    if r_drop is None:
        has_many_epochs = token_budget > R_DROP_MIN_EPOCHS * corpus_tokens
        uses_r_drop = has_many_epochs and not settings.init and settings.dropout != 0
        r_drop = R_DROP_WEIGHT if uses_r_drop else 0.0
    if r_drop and not settings.updates:
        token_budget /= 2  # R-Drop makes two passes over each batch
    epoch_count = token_budget / corpus_tokens
    batch_tokens = settings.batch_tokens or _choose_batch_tokens(
        token_budget, settings.updates, hardware, corpus_tokens
    )
    update_count = settings.updates or max(1, round(token_budget / batch_tokens))
    optimizer = settings.optimizer or _choose_optimizer(hardware, config.width, batch_tokens)
    values: dict[str, Any] = {
        "optimizer": optimizer,
        "learning_rate": _choose_learning_rate(optimizer, config.width),
        "warmup": min(2000, max(update_count // 20, min(100, update_count // 8))),
        "weight_decay": 0.1,
        "dropout": round(min(0.3, max(0.0, 0.06 * math.log2(epoch_count / 4))), 2),
        "label_smoothing": 0.1,
        "r_drop": r_drop,
        "subword_dropout": 0.0,
        "case_noise": 0.01,
        "typo_noise": 0.01,
        "marker_noise": 0.01,
        "lora_rank": 0,
        "interpolation": 1.0,
    }
    if settings.init:
        values.update(optimizer="adam", weight_decay=0.0)
        if settings.lora_rank:
            values.update(
                learning_rate=_choose_lora_learning_rate(update_count),
                dropout=round(min(0.1, max(0.0, 0.05 * math.log2(epoch_count))), 2),
                label_smoothing=0.0,
            )
        else:
            values.update(learning_rate=0.005, dropout=0.1)
    if settings.risk:
        values.update(learning_rate=MINIMUM_RISK_LEARNING_RATE, dropout=0.0, label_smoothing=0.0)
    if config.is_language_model:  # its probabilities are used directly, so they are not smoothed
        values.update(label_smoothing=0.0)
    if settings.init or config.is_language_model:
        values.update(case_noise=0.0, typo_noise=0.0, marker_noise=0.0)
    values |= settings.model_dump(include=set(values), exclude_none=True)
    if settings.time:
        return Hyperparameters(parse_duration(settings.time), None, batch_tokens, **values)
    return Hyperparameters(None, update_count, batch_tokens, **values)


def _choose_batch_tokens(
    token_budget: float, update_count: int | None, hardware: Hardware, corpus_tokens: int
) -> int:
    """Return a multiple of 64 that, if it exceeds 128, gives at least 8 batches per epoch."""
    if update_count:
        batch_tokens = round(token_budget / update_count)
    else:
        min_batch_tokens = TYPICAL_GPU_BATCH_TOKENS if hardware.gpu_count else 512
        batch_tokens = int(min(32_768, max(min_batch_tokens, math.sqrt(token_budget))))
    return max(128, min(batch_tokens, corpus_tokens // 8) // 64 * 64)


def _choose_optimizer(
    hardware: Hardware, hidden_size: int, batch_tokens: int
) -> Literal["muon", "adam"]:
    # Muon's orthogonalization costs as much as a batch of 4 * hidden_size tokens.
    if not hardware.gpu_count and hidden_size >= 512 and batch_tokens < 8 * hidden_size:
        return "adam"
    return "muon"


def _choose_learning_rate(optimizer: str, hidden_size: int) -> float:
    """Return the peak learning rate, scaled from the rate at a hidden size of 128."""
    size_ratio = 128 / hidden_size
    if optimizer == "muon":
        return round(0.01 * size_ratio**0.5, 5)
    return round(0.005 * min(1, size_ratio), 5)


def _choose_lora_learning_rate(update_count: int) -> float:
    """Return a peak rate at which Adam's noise moves the weights equally far in any budget."""
    return round(min(0.03, max(0.008, 0.27 / math.sqrt(update_count))), 4)
