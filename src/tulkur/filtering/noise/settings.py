"""The options of `filter`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from tulkur.encoding.settings import EncoderSettings
from tulkur.filtering.settings import JobSettings
from tulkur.settings import (
    MULTIPLE_VALUES,
    BudgetSettings,
    Fraction,
    Name,
    Settings,
)
from tulkur.text.settings import CorpusSettings

Check = Literal[
    "encoding",
    "words",
    "copies",
    "ratio",
    "repetition",
    "markup",
    "script",
    "numbers",
    "duplicates",
    "language",
    "domain",
]
DEFAULT_TIME = "30m"
SELECTION_OPTIONS = {
    *("keep", "words", "min_score", "formula", "scorer", "fast", "device"),
    *("encoder", "encoder_layer", "encoder_prefix", "precision"),
}
"""Options that may change between runs in one directory without invalidating its stored scores."""
MODEL_OPTIONS = (
    "forward_model",
    "backward_model",
    "translation_model",
    "domain_model",
    "corpus_model",
)
NEURAL_OPTIONS = {"time", "updates", "domain", *MODEL_OPTIONS}


class FilterSelectionSettings(Settings):
    """Which of the scored pairs are kept."""

    HELP_GROUP = "Selection"

    keep: Fraction | None = None
    """Fraction of all pairs to keep, starting with the best."""
    words: NonNegativeInt | None = None
    """Keep the best pairs up to this many words, counted on the English side or else the target."""
    min_score: Fraction | None = None
    """Minimum score of a kept pair. Default: 0 with --keep or --words, otherwise calibrated."""
    formula: Literal["calibrated", "paper"] = "calibrated"
    """Definition of the score. calibrated is the probability that a pair is good. paper is the
    product of adequacy (dual cross-entropy), the domain score and the language check."""


class ScoringModelSettings(Settings):
    """The translation and language models. Naming one, or a training budget, enables them."""

    HELP_GROUP = "Neural models"

    fast: bool = False
    """Use no translation or language model, even if the output directory has their scores."""
    forward_model: Name | None = None
    """Source-to-target translation model for scoring. Trained if omitted."""
    backward_model: Name | None = None
    """Target-to-source translation model for scoring. Trained if omitted."""
    translation_model: Name | None = None
    """Multilingual translation model, such as NLLB, for scoring in both directions."""
    domain: Path | None = None
    """Target-language text of the desired domain. Makes the domain score a factor of the score."""
    domain_model: Name | None = None
    """Language model of the desired domain, instead of one trained on --domain."""
    corpus_model: Name | None = None
    """Language model of the noisy corpus's targets, for the domain score. Trained if omitted."""


class CheckSettings(Settings):
    """The checks that reject a pair, and the user's scorers."""

    HELP_GROUP = "Checks"

    test_sets: Annotated[list[Path], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Text files or corpora. A pair that shares a sentence with one of them is rejected."""
    max_words: Annotated[int, Field(ge=1, le=1000)] = 250
    """Maximum number of words on each side of a pair."""
    skip: Annotated[list[Check], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Names of the checks to disable."""
    scorer: Annotated[list[str], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Functions whose results multiply the score, each as module:function or file.py:function."""
    cascade: bool = True
    """Skip the later stages for a rejected pair. With --no-cascade, every stage scores it."""


class FilterSettings(
    JobSettings,
    EncoderSettings,
    CheckSettings,
    BudgetSettings,
    ScoringModelSettings,
    FilterSelectionSettings,
    CorpusSettings,
):
    """The options of `filter_corpus`."""

    HELP_NOTES = {  # noqa: RUF012
        "time": f"Trains scoring models for this long in all. Default: {DEFAULT_TIME} if another "
        "option needs a model, otherwise none is trained.",
        "precision": "Applies to the encoder.",
        "updates": "Applies to each scoring model.",
        "device": "For scoring, cuda uses every GPU, and cuda:1 uses one.",
    }

    @property
    def requests_models(self) -> bool:
        """Whether an option requires translation or language models."""
        return self.formula == "paper" or any(getattr(self, name) for name in NEURAL_OPTIONS)

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.keep is not None and self.words is not None:
            raise ValueError("give --keep or --words, not both")
        if self.domain and self.domain_model:
            raise ValueError("give --domain or --domain-model, not both")
        if self.translation_model and (self.forward_model or self.backward_model):
            raise ValueError("give --translation-model or one model for each direction, not both")
        if self.encoder and self.formula == "paper":
            raise ValueError("--formula paper does not use an encoder; remove --encoder")
        if not self.fast:
            return self
        for name in sorted(NEURAL_OPTIONS):
            if getattr(self, name):
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(f"--fast uses no neural model, so it cannot be used with {flag}")
        if self.formula == "paper":
            raise ValueError("--formula paper requires the neural scores; remove --fast")
        return self
