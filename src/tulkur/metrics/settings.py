"""The options of evaluation."""

from typing import Annotated, Literal

from pydantic import Field

from tulkur.metrics.defaults import EvaluationDefaults
from tulkur.settings import PositiveFinite, Settings


class EvaluationSettings(Settings):
    """Options for scoring a system's output against references."""

    lowercase: bool = EvaluationDefaults.lowercase
    """Ignore case in bleu and chrf."""
    tokenize: Literal["auto", "13a", "intl", "zh", "char", "none"] = EvaluationDefaults.tokenize
    """Tokenizer for BLEU. auto selects it by the references' script; none is for tokenized text."""
    word_order: Annotated[int, Field(ge=0, le=6)] = EvaluationDefaults.word_order
    """Maximum order of word n-grams in chrF; 2 gives chrF++."""
    beta: PositiveFinite = EvaluationDefaults.beta
    """Weight of recall relative to precision in the F-score of m2 and errant."""
    comet_model: str | None = EvaluationDefaults.comet_model
    """Model for comet: a .ckpt file, or a name to download, such as Unbabel/wmt22-comet-da."""
    samples: Annotated[int, Field(ge=10, le=100_000)] = EvaluationDefaults.samples
    """Number of bootstrap samples for the comparison with --baseline."""
    encoding: str = EvaluationDefaults.encoding
    """Character encoding of the input files."""
