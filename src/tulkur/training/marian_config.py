"""Converting a Marian YAML training config to `TrainingSettings` options."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from tulkur.checkpoints.converters.marian_config import NETWORK_TYPES, convert_network_options
from tulkur.errors import TulkurError
from tulkur.utils.toml import read_settings_text

log = logging.getLogger(__name__)

# Marian options whose values need no conversion, and their Tulkur names.
RENAMED_OPTIONS = {
    "seed": "seed",
    "max-length": "max_length",
    "mini-batch-words": "batch_tokens",
    "learn-rate": "learning_rate",
    "clip-norm": "clip_norm",
    "label-smoothing": "label_smoothing",
    "dropout-src": "source_dropout",
    "dropout-trg": "target_dropout",
    "early-stopping": "patience",
    "right-left": "right_to_left",
    "pretrained-model": "init",
    "cpu-threads": "threads",
    "after-batches": "updates",
}
# For the other renamed options, Marian reads 0 as unset.
OPTIONS_WITH_EXPLICIT_ZERO = ("clip-norm", "label-smoothing")
# Options with a unit, as in "10ku". Only updates are supported, not epochs or tokens.
UPDATE_COUNT_OPTIONS = {"after": "updates", "lr-warmup": "warmup", "valid-freq": "valid_every"}
UNIT_MULTIPLIERS = {"": 1, "k": 1000, "M": 10**6}
METRIC_NAMES = {
    "bleu": "bleu",
    "bleu-detok": "bleu",
    "chrf": "chrf",
    "cross-entropy": "cross-entropy",
    "ce-mean-words": "cross-entropy",
    "perplexity": "cross-entropy",
}
# Values that need no Tulkur option, because the converted run always behaves this way.
IMPLIED_VALUES = {
    "sync-sgd": True,
    "keep-best": True,
    "cost-type": "ce-mean-words",
    "optimizer": "adam",
}

# The options that Marian's `task` and `best-deep` expand to.
_TRANSFORMER_BASE: dict[str, Any] = {
    "type": "transformer",
    "enc-depth": 6,
    "dec-depth": 6,
    "tied-embeddings-all": True,
    "transformer-ffn-activation": "relu",
    "transformer-dropout": 0.1,
    "label-smoothing": 0.1,
    "learn-rate": 3e-4,
    "lr-warmup": 16000,
    "lr-decay-inv-sqrt": 16000,
    "clip-norm": 0,
    "exponential-smoothing": 1e-4,
    "max-length": 100,
}
_TRANSFORMER_BIG = _TRANSFORMER_BASE | {
    "dim-emb": 1024,
    "transformer-dim-ffn": 4096,
    "transformer-heads": 16,
    "learn-rate": 2e-4,
    "lr-warmup": 8000,
    "lr-decay-inv-sqrt": 8000,
}
_PRE_NORM = {
    "transformer-preprocess": "n",
    "transformer-postprocess": "da",
    "transformer-postprocess-top": "n",
}
TASKS = {
    "transformer-base": _TRANSFORMER_BASE,
    "transformer-big": _TRANSFORMER_BIG,
    "transformer-base-prenorm": _TRANSFORMER_BASE | _PRE_NORM,
    "transformer-big-prenorm": _TRANSFORMER_BIG | _PRE_NORM,
}
BEST_DEEP = {
    "type": "s2s",
    "enc-type": "alternating",
    "enc-depth": 4,
    "enc-cell-depth": 2,
    "skip": True,
    "dec-depth": 4,
    "dec-cell-base-depth": 4,
    "dec-cell-high-depth": 2,
    "layer-normalization": True,
    "tied-embeddings": True,
}


class _TrackedOptions(dict[str, Any]):
    """Marian options that record which keys `get` has read, so that the rest can be reported."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.used_keys = set[str]()

    def get(self, key: str, default: Any = None) -> Any:
        self.used_keys.add(key)
        return super().get(key, default)

    def peek(self, key: str, default: Any = None) -> Any:
        """Return a value without marking its key as used."""
        return super().get(key, default)


def read_marian_config(path: Path) -> dict[str, Any]:
    """Return the keyword arguments of `TrainingSettings` for the Marian config at `path`.

    An unsupported key is an error if it would change the network, and a warning otherwise.
    """
    try:
        document = yaml.safe_load(read_settings_text(path))
        if not isinstance(document, dict):
            raise ValueError("expected lines of the form 'option: value'")
        explicit_options = {key: _normalize_value(key, value) for key, value in document.items()}
        marian_options = _TrackedOptions(explicit_options)
        task = _get_first(marian_options.get("task"))
        if task and task not in TASKS:
            raise ValueError(f"unknown task {task}; expected one of {', '.join(TASKS)}")
        best_deep_options = BEST_DEEP if marian_options.get("best-deep") else {}
        marian_options.update(TASKS.get(task, {}) | best_deep_options | explicit_options)
        options = _convert_options(marian_options)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise TulkurError(f"{path}: {' '.join(str(error).split())}") from None
    ignored_keys = [str(key) for key in explicit_options if key not in marian_options.used_keys]
    if ignored_keys:
        log.warning("%s: Tulkur cannot honour %s.", path, ", ".join(ignored_keys))
    return options


def _normalize_value(key: Any, value: Any) -> Any:
    """Convert a quoted integer, as Marian does, and reject nested values.

    No Marian option is nested, and YAML aliases can nest without limit.
    """
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"{key} must be a value or a list of values")
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _get_first(value: Any) -> Any:
    """Return the first item of a list, or `value` itself if it is not a list."""
    return next(iter(value), None) if isinstance(value, list) else value


def _convert_options(marian_options: _TrackedOptions) -> dict[str, Any]:
    options: dict[str, Any] = {"optimizer": "adam", "weight_decay": 0.0}
    for marian_name, name in RENAMED_OPTIONS.items():
        value = marian_options.get(marian_name)
        if value or (value == 0 and marian_name in OPTIONS_WITH_EXPLICIT_ZERO):
            options[name] = value
    for marian_name, value in IMPLIED_VALUES.items():
        if marian_options.peek(marian_name) == value:
            marian_options.used_keys.add(marian_name)
    options |= _convert_schedule_options(marian_options)

    smoothing = marian_options.get("exponential-smoothing")
    if smoothing is not None:
        options["exponential_smoothing"] = 1e-4 if smoothing is True else smoothing or 1.0
    if "batch_tokens" in options:
        options["batch_tokens"] *= round(float(marian_options.get("optimizer-delay", 1)))
    metric = METRIC_NAMES.get(_get_first(marian_options.peek("valid-metrics")))
    if metric:
        options["metric"] = metric
        marian_options.used_keys.add("valid-metrics")
    # The key stays unused: Tulkur runs its aligner instead of reading the alignment file.
    if str(marian_options.peek("guided-alignment", "none")) != "none":
        options["guided_alignment"] = marian_options.get("guided-alignment-weight", 0.1)

    network_type, *_ = NETWORK_TYPES.get(marian_options.get("type", "amun"), ("",))
    dropout_name = "dropout-rnn" if network_type == "rnn" else "transformer-dropout"
    options["dropout"] = marian_options.get(dropout_name, 0.0)
    if "init" not in options:
        network = convert_network_options(marian_options)
        options["language_model"] = not network["encoder_layers"]
        options["network"] = network
        vocab_size = _get_first(marian_options.get("dim-vocabs"))
        if vocab_size:
            options["vocabulary_size"] = vocab_size
    return options


def _convert_schedule_options(marian_options: _TrackedOptions) -> dict[str, Any]:
    """Return the learning rate schedule and the options that count updates."""
    options: dict[str, Any] = {"schedule": "constant"}
    for marian_name, name in UPDATE_COUNT_OPTIONS.items():
        text = str(marian_options.peek(marian_name, ""))
        match = re.fullmatch(r"(?P<count>\d+)(?P<multiplier>[kM]?)u?", text)
        if not match:
            continue
        marian_options.used_keys.add(marian_name)
        update_count = int(match["count"]) * UNIT_MULTIPLIERS[match["multiplier"]]
        if update_count:
            options[name] = update_count
    decay_start = _get_first(marian_options.peek("lr-decay-inv-sqrt", 0))
    if str(decay_start) != "0":
        options["schedule"] = "inverse-sqrt"
        if decay_start == marian_options.peek("lr-warmup"):  # where Tulkur's decay always starts
            marian_options.used_keys.add("lr-decay-inv-sqrt")
    return options
