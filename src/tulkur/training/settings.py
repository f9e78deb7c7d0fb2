"""The options of training, with one settings class for each component.

The classes are combined by inheritance, so flags, keywords and TOML keys stay flat. An option whose
default is None is derived from the corpus, the hardware and the budget; see `hyperparameters.py`.
Field names are stored in `run.json`.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tulkur.errors import TulkurError
from tulkur.settings import (
    MULTIPLE_VALUES,
    BudgetSettings,
    DeviceSettings,
    Duration,
    Fraction,
    Name,
    OverwriteSettings,
    PositiveFinite,
    Preset,
    SeedSettings,
    Settings,
    find_closest_name,
)
from tulkur.text.settings import CorpusSettings
from tulkur.training.multilingual_settings import MultilingualSettings
from tulkur.utils.toml import read_toml

Rate = Annotated[float, Field(ge=0, lt=1)]
NonNegativeFinite = Annotated[float, Field(ge=0, allow_inf_nan=False)]

RESUMABLE_OPTIONS = {
    *("device", "devices", "threads"),
    *("save_every", "tensorboard", "drop_state", "overwrite"),
}
"""Options that may change when a run is resumed."""


class NetworkSettings(Settings):
    """The architecture of a new model."""

    HELP_GROUP = "Model"

    preset: Preset | None = None
    """Network size. Default: the largest that the corpus and the budget can train."""
    network: dict[str, int | float | str] = {}  # noqa: RUF012
    """Overrides for the preset, such as --network.layers 3 or --network.type rnn."""

    @field_validator("network")
    @classmethod
    def _normalize_network(cls, overrides: dict[str, int | float | str]) -> dict[str, str]:
        """Convert values to strings, so that flags, files and keywords give one fingerprint."""
        return {name.replace("-", "_"): str(value).lower() for name, value in overrides.items()}


class ModelVariantSettings(Settings):
    """Models other than a left-to-right translation model with random initial weights."""

    HELP_GROUP = "Model"

    language_model: bool = False
    """Train a decoder-only language model on a text file or on the target side of a corpus."""
    right_to_left: bool = False
    """Reverse the token order of both sides. Such a model is mainly useful for rescoring."""
    decoder_init: Name | None = None
    """Language model that provides the initial decoder, the embeddings and the vocabulary."""
    factors: Annotated[int, Field(ge=0, le=8)] = 0
    """Number of factors attached to each source word; cats|cat|noun has 2."""
    guided_alignment: NonNegativeFinite = 0.0
    """Weight, such as 0.1, of a loss that makes attention follow Tulkur's word alignments."""


class VocabularySettings(Settings):
    """The vocabulary and the initial embeddings of a new model."""

    vocabulary_size: Annotated[int, Field(ge=300, le=1_000_000)] | None = None
    """Number of subwords in the joint vocabulary. A small corpus may yield fewer."""
    vocabulary: Name | None = None
    """Model whose vocabulary is reused, so that the two models can form an ensemble."""
    embeddings: Path | None = None
    """Word vectors in word2vec or GloVe text format that initialize whole-word embeddings."""

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.vocabulary and self.vocabulary_size:
            raise ValueError("give --vocabulary or --vocabulary-size, not both")
        return self


class FineTuningSettings(Settings):
    """Training that starts from a pretrained model."""

    HELP_GROUP = "Fine-tuning"

    init: Name | None = None
    """Pretrained model to fine-tune. By default, a new model is trained from scratch."""
    source_prefix: str | None = None
    """Text prepended to each source and saved with the model. For T5, --langs determines it."""
    freeze: Annotated[list[str], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Weights of --init to keep fixed: encoder, decoder, embeddings, or a weight name pattern."""
    lora_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Rank of the LoRA factors that are trained in place of the weights; 0 trains the weights.
    Default: 32 for domain adaptation, otherwise 0."""
    interpolation: Annotated[float, Field(gt=0, le=1)] | None = None
    """Fraction of the change from the weights of --init that is validated and saved. A lower value
    forgets less. Default: 0.7 for domain adaptation, otherwise 1."""
    prior_penalty: NonNegativeFinite = 0.0
    """Weight in the loss of the squared distance from the weights of --init."""

    @model_validator(mode="after")
    def _check_fine_tuning(self) -> Self:
        if not self.init and (self.freeze or self.prior_penalty):
            raise ValueError("--freeze and --prior-penalty need --init")
        if not self.init and (self.lora_rank or self.interpolation):
            raise ValueError("--lora-rank and --interpolation need --init")
        return self


class BatchSettings(Settings):
    """The size of examples and batches."""

    HELP_GROUP = "Data"

    max_length: Annotated[int, Field(ge=2, le=4096)] = 256
    """Maximum tokens on either side of a training pair. Longer pairs are skipped."""
    batch_tokens: PositiveInt | None = None
    """Target tokens per update, summed over all devices."""
    micro_batch_tokens: PositiveInt | None = None
    """Maximum tokens per forward pass. A larger batch uses gradient accumulation."""


class DataSettings(Settings):
    """How the training corpora are sampled and weighted."""

    mix: Annotated[list[PositiveFinite] | None, MULTIPLE_VALUES] = None
    """Sampling weight of each corpus. Default: proportional to its number of pairs."""
    data_weights: Annotated[list[str] | None, MULTIPLE_VALUES] = None
    """Loss weight file for each corpus, or none. A line has one weight, or one per target word."""
    noise: Annotated[Path | None, Parameter(show=False)] = None
    """Noise model that generates sources for the first corpus. Set by train-corrector."""


class AugmentationSettings(Settings):
    """Random changes to the training pairs, resampled in each epoch."""

    subword_dropout: Rate | None = None
    """Probability that a subword is split in two, resampled in each epoch."""
    case_noise: Fraction | None = None
    """Fraction of pairs that are uppercased, or whose source is title-cased or lowercased."""
    typo_noise: Fraction | None = None
    """Fraction of pairs that get a typo in the source."""
    marker_noise: Fraction | None = None
    """Fraction of pairs that get placeholders, so that the model learns to copy them."""


class OptimizerSettings(Settings):
    """The optimizer, the learning rate schedule and weight averaging."""

    optimizer: Literal["muon", "adam"] | None = None
    """Optimizer for the matrices of linear layers. All other weights use Adam."""
    learning_rate: PositiveFinite | None = None
    """Peak learning rate. With --init, it is relative to the RMS of each row of weights."""
    schedule: Literal["linear", "inverse-sqrt", "constant"] = "linear"
    """Learning rate schedule after warmup. linear reaches zero at the end of the budget."""
    warmup: NonNegativeInt | None = None
    """Number of updates until the peak learning rate."""
    weight_decay: NonNegativeFinite | None = None
    """Decoupled weight decay, as in AdamW."""
    clip_norm: NonNegativeFinite = 1.0
    """Maximum gradient norm; 0 disables clipping."""
    exponential_smoothing: Fraction = 1e-3
    """Minimum weight of the latest update in the moving average of the weights; 1 disables it."""


class RegularizationSettings(Settings):
    """Dropout, and changes to the cross-entropy loss."""

    dropout: Rate | None = None
    """Dropout probability for the embeddings and the output of each sublayer."""
    label_smoothing: Rate | None = None
    """Fraction of each target token's probability that is spread over the vocabulary."""
    source_dropout: Rate = 0.0
    """Probability that the embedding of a source token is zeroed (word dropout)."""
    target_dropout: Rate = 0.0
    """Probability that the embedding of a decoder input token is zeroed (word dropout)."""
    edit_weight: PositiveFinite = 1.0
    """Loss multiplier for target tokens that are not copied from the source."""
    r_drop: NonNegativeFinite | None = None
    """Weight of the R-Drop loss between two passes with different dropout. Doubles the compute."""


class ValidationSettings(Settings):
    """Validation, early stopping and checkpoint averaging."""

    valid_every: PositiveInt | None = None
    """Number of updates between validations. Default: about ten validations per run."""
    patience: PositiveInt = 10
    """Stop early after this many consecutive validations without improvement."""
    average: PositiveInt = 1
    """Number of final validated models whose mean is also validated at the end."""


class ValidationMetricSettings(Settings):
    """The metric that selects the best model."""

    HELP_GROUP = "Validation"

    metric: str = "chrf"
    """Validation metric: chrf, bleu, module:function, or cross-entropy (for language models)."""


class CheckpointSettings(Settings):
    """Checkpoints and logs."""

    HELP_GROUP = "Checkpoints"

    save_every: Duration | None = None
    """Time between checkpoints. Default: so that saving takes about 1% of the run."""
    tensorboard: bool = False
    """Also log to TensorBoard. Requires the tensorboard extra."""


class ResumeStateSettings(Settings):
    """What a finished run keeps beside its model."""

    HELP_GROUP = "Checkpoints"

    drop_state: bool = False
    """Delete the checkpoint and the tokenized corpora once training has finished."""


class OptimizerStateSettings(Settings):
    """Starting from the checkpoint of another run."""

    HELP_GROUP = "Fine-tuning"

    optimizer_state: Literal["fresh", "continue"] = "fresh"
    """Initial optimizer state. continue loads it from the Tulkur run that --init names."""


class DistributedSettings(DeviceSettings):
    """The training processes and their arithmetic."""

    HELP_GROUP = "Hardware"
    HELP_NOTES = {"threads": "With --devices, it applies to each process."}  # noqa: RUF012

    devices: Annotated[int, Field(ge=1, le=256)] = 1
    """Number of data-parallel processes on this machine, each with a GPU or part of the cores."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Data type for matrix multiplication; weights stay in float32. auto uses 16 bits if fast."""


class MinimumRiskSettings(Settings):
    """Minimum risk training (Shen et al. 2016)."""

    HELP_GROUP = "Minimum risk training"

    risk: str | None = None
    """Metric for minimum risk training of --init: bleu, chrf, gleu or module:function."""
    risk_samples: Annotated[int, Field(ge=2, le=1000)] = 8
    """Number of translations sampled per source in minimum risk training."""
    risk_temperature: PositiveFinite = 0.6
    """Sampling temperature for minimum risk training. Below 1, samples are closer to search."""
    risk_alpha: PositiveFinite = 0.005
    """Scale of the samples' log-probabilities in the softmax of minimum risk training."""
    risk_mix: NonNegativeFinite = 0.0
    """Weight of the reference's cross-entropy, added to the loss of minimum risk training."""


# --help lists the groups in the order of the base classes.
class BaseTrainingSettings(
    BudgetSettings,
    SeedSettings,
    OverwriteSettings,
    CorpusSettings,
    BatchSettings,
    VocabularySettings,
    NetworkSettings,
    FineTuningSettings,
    OptimizerSettings,
    RegularizationSettings,
    AugmentationSettings,
    ValidationSettings,
    CheckpointSettings,
    DistributedSettings,
):
    """The options that `train`, `train-corrector` and `distill` share."""

    HELP_NOTES = {  # noqa: RUF012
        "time": "It covers the whole run, and the learning rate schedule ends with it.",
        "seed": "It determines the initial weights, the data order, augmentation and dropout.",
    }

    @model_validator(mode="after")
    def _check_new_model_options(self) -> Self:
        vocabulary_options = (self.vocabulary_size, self.vocabulary, self.embeddings)
        if self.init and (self.preset or self.network or any(vocabulary_options)):
            raise ValueError(
                "--init determines the network and the vocabulary; leave out --preset, --network, "
                "--vocabulary, --vocabulary-size and --embeddings"
            )
        return self


class TrainingSettings(
    BaseTrainingSettings,
    DataSettings,
    MultilingualSettings,
    ModelVariantSettings,
    OptimizerStateSettings,
    ResumeStateSettings,
    ValidationMetricSettings,
    MinimumRiskSettings,
):
    """The options of `train`."""

    @model_validator(mode="after")
    def _check_init_options(self) -> Self:
        if not self.init and self.optimizer_state != "fresh":
            raise ValueError("--optimizer-state needs --init")
        if self.risk and (not self.init or self.guided_alignment or self.r_drop):
            raise ValueError(
                "--risk needs --init, and cannot be combined with --guided-alignment or --r-drop"
            )
        if self.new_language and (not self.init or self.optimizer_state != "fresh"):
            raise ValueError("--new-language needs --init and --optimizer-state fresh")
        if self.risk and self.interpolation:
            raise ValueError("--risk cannot be combined with --interpolation")
        if self.factors and self.init:
            raise ValueError("--init determines the factors; leave out --factors")
        if self.decoder_init and (self.init or self.vocabulary or self.vocabulary_size):
            raise ValueError(
                "--decoder-init determines the vocabulary, and cannot be combined with --init, "
                "--vocabulary or --vocabulary-size"
            )
        return self


def merge_config_file(
    options: dict[str, Any],
    path: str | os.PathLike[str] | None,
    settings_class: type[BaseTrainingSettings],
    command: str,
) -> dict[str, Any]:
    """Return the options of the TOML or Marian YAML file at `path`, overridden by `options`.

    Either budget in `options` overrides both `time` and `updates`, and `network` is merged by key.
    `command` is the subcommand that error messages refer to.
    """
    if not path:
        return dict(options)
    if Path(path).suffix.lower() in (".yml", ".yaml"):
        file_options = _read_marian_options(Path(path), settings_class)
        if options.get("init"):
            file_options.pop("network", None)
            file_options.pop("vocabulary_size", None)
    else:
        file_options = _read_toml_options(Path(path), settings_class, command)
    if options.keys() & BudgetSettings.model_fields:
        for name in BudgetSettings.model_fields:
            file_options.pop(name, None)
    merged_options = file_options | options
    if isinstance(file_options.get("network"), dict):
        merged_options["network"] = file_options["network"] | options.get("network", {})
    return merged_options


def _read_marian_options(path: Path, settings_class: type[Settings]) -> dict[str, Any]:
    """Return the converted options, except disabled ones that `settings_class` does not have."""
    from tulkur.training.marian_config import read_marian_config

    return {
        name: value
        for name, value in read_marian_config(path).items()
        if value or name in settings_class.model_fields
    }


def _read_toml_options(path: Path, settings_class: type[Settings], command: str) -> dict[str, Any]:
    options = read_toml(path)
    unknown_names = options.keys() - settings_class.model_fields.keys()
    if not unknown_names:
        return options
    name = min(unknown_names)
    closest_name = find_closest_name(name, settings_class.model_fields)
    hint = f"did you mean {closest_name}?" if closest_name else f"see tulkur {command} --help"
    raise TulkurError(f"{path}: there is no option {name}; {hint}")
