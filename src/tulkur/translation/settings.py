"""The options of translation."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from pydantic import Field, NonNegativeInt, PositiveInt

from tulkur.encoding.settings import EncoderSettings
from tulkur.search.settings import SearchSettings
from tulkur.settings import MULTIPLE_VALUES, CorpusList, InferenceSettings, Name, PositiveFinite


class RuntimeSettings(InferenceSettings):
    """How any model is run."""

    HELP_GROUP = "Model"

    source_prefix: str | None = None
    """Text to put before each source sentence, such as T5's task."""


class TagEncoderSettings(EncoderSettings):
    """The optional text encoder of a translator."""

    HELP_NOTES = {"encoder": "It places tags more accurately."}  # noqa: RUF012


class ModelSettings(RuntimeSettings, TagEncoderSettings):
    """How translation models are loaded."""

    HELP_GROUP = "Model"

    source_language: Annotated[str | None, Parameter(name="--from")] = None
    """Source language, such as en. With --to, it selects an OPUS-MT model or T5's task."""
    target_language: Annotated[str | None, Parameter(name="--to")] = None
    """Target language, such as de. It selects a multilingual model's direction."""
    weights: Annotated[list[PositiveFinite] | None, MULTIPLE_VALUES] = None
    """One weight for each model of an ensemble. By default all are 1."""
    vocabs: Annotated[list[Path] | None, MULTIPLE_VALUES] = None
    """Vocabulary files of a Marian, Nematus or CTranslate2 model, with the target's last."""
    protect: bool = True
    """Mask markup and whatever the model cannot reproduce, and repair results that fail a check."""
    recase: bool = True
    """Translate a sentence in capitals as ordinary text, and put the result in capitals."""
    glossary: Path | None = None
    """A table of terms and the translations that they must get, such as terms.csv."""
    glossary_encoding: str | None = None
    """Encoding of --glossary, if it is not UTF-8 and has no byte-order mark."""
    memory: CorpusList = None
    """Translation memory: a TMX, XLIFF, PO or table file, or two line-aligned files. Exact matches
    are returned, and fuzzy matches steer the model. Repeat it for more; a later one wins."""
    memory_encoding: str | None = None
    """Encoding of each --memory that is not UTF-8 and has no byte-order mark."""
    post_edits: Path | None = None
    """JSON Lines file of corrected translations, which outrank --memory. Created if missing."""
    shortlist: Name | None = None
    """A lexical shortlist in Marian's format, or none. By default, the model's own; without one,
    int8 search shortlists a large vocabulary automatically."""
    shortlist_first: NonNegativeInt = 100
    """Number of lowest token ids that a shortlist always allows."""
    shortlist_best: PositiveInt = 100
    """Number of target tokens added to the shortlist per source token."""


class DecodingSettings(SearchSettings):
    """The options that may change from one call to the next."""

    split: bool = True
    """Split lines into sentences. With --no-split, only over-long lines are split."""
    alternatives: Annotated[int, Field(ge=0, le=100), Parameter(parse=False)] = 0
    """Number of alternative translations to return for a line that is split into sentences."""
    mbr: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Number of beam hypotheses or samples for minimum Bayes risk (MBR) decoding."""
    mbr_metric: str = "chrf"
    """Utility metric for MBR decoding: chrf, bleu, gleu or module:function."""
    word_scores: bool = False
    """Output each word's log-probability, followed by that of the end token."""
    alignment: bool = False
    """Output word alignments from the model's attention, as i-j pairs."""
