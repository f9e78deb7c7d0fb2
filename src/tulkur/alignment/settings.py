"""The options of word alignment."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from tulkur.encoding.settings import EncoderSettings
from tulkur.settings import Fraction
from tulkur.text.settings import CorpusSettings

Symmetrization = Literal[
    "posterior",
    "forward",
    "reverse",
    "intersection",
    "union",
    "grow-diag",
    "grow-diag-final",
    "grow-diag-final-and",
]


class AlignmentSettings(CorpusSettings, EncoderSettings):
    """Options for training and applying a word aligner."""

    HELP_NOTES = {  # noqa: RUF012
        "threads": "The result is the same for any number.",
        "encoder": "Its word similarities are evidence beside the corpus's counts.",
    }

    tokenized: bool | None = None
    """Split words at spaces only. Default: on for `a ||| b` input; other text is tokenized."""
    symmetrize: Symmetrization = "posterior"
    """How to combine the two alignment directions. posterior keeps the links whose
    probability exceeds --link-threshold; the others are the fast_align heuristics."""
    link_threshold: Fraction = 0.5
    """Probability threshold for --symmetrize posterior. Higher gives fewer, more precise links."""
    dictionary: Path | None = None
    """Bilingual dictionary that seeds the aligner: a two-column file or an Apertium .dix."""
    sample: PositiveInt = 150_000
    """Maximum number of sentence pairs to train the aligner on."""
