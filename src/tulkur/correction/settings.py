"""The options for building confusion sets, training a corrector, and correcting text."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tulkur.settings import MULTIPLE_VALUES, Finite, Fraction, Name, PositiveFinite, Settings
from tulkur.text.settings import NoiseSettings
from tulkur.training.settings import BaseTrainingSettings, Rate
from tulkur.translation.settings import RuntimeSettings

Format = Literal["text", "diff", "json", "m2"]
CorrectedFormat = Literal["markdown", "html", "subtitles", "docx", "pptx"]


class TextSettings(Settings):
    """How the input text is split into words."""

    HELP_GROUP = "Text"

    lang: str | None = None
    """Language of the text, such as en or de_AT. Default: detected from the text."""
    tokenized: bool | None = None
    """Split the text at spaces only. Default: on if the text looks tokenized."""


class ConfusionSettings(TextSettings):
    """How confusion sets are built."""

    HELP_GROUP = "Confusion sets"

    speller: Literal["auto", "aspell", "hunspell", "none"] = "auto"
    """Spellchecker that suggests confusions; none uses edit distance alone. auto takes the first
    of aspell, hunspell and none that supports the language."""
    dictionary: Path | None = None
    """Hunspell .dic file. Its .aff file must be in the same directory."""
    words: Annotated[int, Field(ge=2, le=96_000)] = 20_000
    """Number of most frequent words that get a confusion set and may appear in one."""


class _SyntheticErrorSettings(NoiseSettings):
    """The noise options, with the defaults for training a corrector."""

    HELP_GROUP = "Synthetic errors"

    confusions: Path | None = None
    """Confusion sets written by `tulkur confusions`. Built from the text if omitted."""
    error_rate: Fraction = 0.04
    """Mean fraction of a sentence's words that get word-level noise. Default: 0.04 with --init,
    otherwise 0.01. Grundkiewicz et al. (2019) use 0.15."""
    error_spread: Fraction = 0.06
    """Standard deviation of the per-sentence error rate. Default: 0.06 with --init, otherwise
    0.02. Grundkiewicz et al. (2019) use 0.2."""
    typo_rate: Fraction = 0.02
    """Fraction of words that get a typo. Default: 0.002 with spell-checking and no --init,
    otherwise 0.02. Grundkiewicz et al. (2019) use 0.1."""
    habit_rate: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Multiplier for the rate of synthetic inflection and function-word errors, which is inferred
    from the text and the annotated data. Default: 1 with --init, otherwise 2."""


class CorrectorTrainingSettings(ConfusionSettings, _SyntheticErrorSettings, BaseTrainingSettings):
    """The options of `train_corrector`."""

    HELP_GROUP = "Corrector"
    HELP_NOTES = {"time": "Covers all models and the tuning. Default: 30m."}  # noqa: RUF012

    source_dropout: Rate = 0.1
    """Fraction of source tokens whose embedding is zeroed when training on annotated data."""
    edit_weight: PositiveFinite = 2.0
    """Loss weight of a target token that is not copied from the source."""

    pretraining: Fraction | None = None
    """Fraction of the budget for pretraining on synthetic errors, before the annotated data.
    Default: 0 with --init, otherwise 0.7."""
    adaptation: Literal["fine-tune", "retrain"] = "fine-tune"
    """Optimizer state after pretraining: fine-tune keeps it, and retrain resets it."""
    fine_tuning_rate: PositiveFinite = 0.02
    """Peak learning rate after pretraining, relative to the magnitude of each weight row."""
    synthetic_share: Rate = 0.3
    """Fraction of synthetic pairs in the batches when training on annotated data."""
    oversample: Annotated[list[PositiveFinite] | None, MULTIPLE_VALUES] = None
    """Oversampling factor of each --annotated corpus. Default: 1 for each."""
    least_error_rate: Rate = 0.0
    """Minimum token error rate of each annotated corpus. Its most correct sentences are dropped
    until it has this rate."""
    pretrain_decoder: bool = False
    """Initialize each decoder from a language model trained on the text."""

    seeds: Annotated[int, Field(ge=1, le=16)] = 1
    """Number of independent runs, which form an ensemble. The mean and standard deviation of
    their scores are reported."""
    language_model: bool = False
    """Also train a language model, and add it to the ensemble with a tuned weight."""
    right_to_left: Annotated[int, Field(ge=0, le=16)] = 0
    """Number of right-to-left models to train. They rescore the output with a tuned weight."""
    judge: Name | None = None
    """Masked language model, such as FacebookAI/roberta-base, that also scores each edit. It can be
    added to a finished run."""
    trigrams: bool | None = None
    """Also score each edit with a trigram model of the text. It can be added to a finished run.
    Default: on without --init."""
    combine: Path | None = None
    """Trained corrector whose models also propose and score edits. One of the two must be an edit
    tagger, and the other a sequence-to-sequence model. It can be added to a finished run."""
    spellcheck: bool = False
    """Correct the spelling of unknown words before the model reads them. Default: on if there is
    a Hunspell dictionary for the language and no --init."""
    beam: Annotated[int, Field(ge=1, le=100)] | None = None
    """Beam size that the corrector uses. Default: 8 with right-to-left models, otherwise 1."""
    most_changed: Fraction = 0.04
    """Maximum fraction of clean sentences that the corrector may edit. The margin is tuned within
    this limit, with an allowance for the sampling error of the held-out text."""

    @model_validator(mode="after")
    def _check_corrector_initialization(self) -> Self:
        if self.init and (self.pretrain_decoder or self.right_to_left):
            raise ValueError("--init cannot be combined with --pretrain-decoder or --right-to-left")
        return self


class CorrectionSettings(RuntimeSettings):
    """The options of `Corrector`."""

    HELP_GROUP = "Correction"

    margin: Finite | None = None
    """Minimum gain in sentence log-probability for an edit. A higher value gives fewer, more
    precise edits. Default: the corrector's tuned margin."""
    tokenized: bool = False
    """The input has one sentence per line and spaces between tokens, and so will the output."""
    beam: PositiveInt | None = None
    """Beam size. Default: the value stored with the corrector."""
