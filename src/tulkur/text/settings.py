"""The options for documents, for reading a corpus, and for generating synthetic errors."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tulkur.settings import Fraction, Settings

Format = Literal["tsv", "csv", "jsonl", "fast-align", "tmx", "tbx", "xliff", "po", "m2"]
DocumentFormat = Literal[
    "html", "markdown", "subtitles", "po", "xliff", "docx", "pptx", "paragraphs",
    "json", "yaml", "android", "properties", "strings", "stringsdict", "xcstrings",
]  # fmt: skip


class DocumentSettings(Settings):
    """How files that hold translations are treated."""

    HELP_GROUP = "Documents"

    retranslate: bool = False
    """Also replace existing translations in catalogs and resource files, and edited outputs in a
    directory."""
    review: bool = False
    """In PO and XLIFF files, mark each new translation as needing review."""
    review_below: Fraction | None = None
    """Mark only the new translations whose confidence is below this value, such as 0.5."""


class CorpusSettings(Settings):
    """How a parallel corpus is read."""

    HELP_GROUP = "Corpus format"

    langs: tuple[str, str] | None = None
    """Source and target language, such as en de. They select the sides of a TMX file or a table."""
    columns: tuple[str, str] | None = None
    """Source and target column of a table, as names or as numbers starting at 1."""
    format: Format | None = None
    """Format of a single-file corpus. Default: detected from its name and first line."""
    encoding: str = "utf-8"
    """Encoding of text files that have no byte-order mark. XML and PO files declare their own."""


class NoiseSettings(Settings):
    """The rates of synthetic errors."""

    HELP_GROUP = "Synthetic errors"

    error_rate: Fraction = 0.15
    """Mean fraction of a sentence's words that are changed."""
    error_spread: Fraction = 0.2
    """Standard deviation of the per-sentence error rate."""
    operations: tuple[Fraction, Fraction, Fraction, Fraction] = (0.7, 0.1, 0.1, 0.1)
    """Relative frequencies of substitution, deletion, insertion and swap, for words and letters."""
    typo_rate: Fraction = 0.1
    """Fraction of words in which one letter is changed."""
    habit_rate: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Multiplier for the rate of inflection and function-word errors. 1 is a typical learner's."""

    @model_validator(mode="after")
    def _check_operations(self) -> Self:
        if not any(self.operations):
            raise ValueError("--operations requires at least one value greater than 0")
        return self
