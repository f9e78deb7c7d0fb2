"""Parses and encodes input lines with several sources or with factors.

Tabs separate the sources, and pipes separate a word from its factors: `house|NOUN`.
"""

from collections.abc import Iterator

from tulkur.checkpoints.model import Model
from tulkur.networks.inputs import join_streams


class InputFormatError(ValueError):
    """A line lacks the sources or factors of the model. The message completes "line N is ..."."""


def split_sources(line: str, source_count: int) -> list[str]:
    """Return the stripped text of each source. With one source, tabs are ordinary text.

    Raises:
        StreamError: If `line` does not have `source_count` sources.
    """
    sources = line.split("\t") if source_count > 1 else [line]
    if len(sources) != source_count:
        raise InputFormatError(f"not {source_count} sources separated by tabs (got {len(sources)})")
    return [source.strip() for source in sources]


def _iter_factored_words(text: str, factor_count: int) -> Iterator[list[str]]:
    """Yield `[word, *factors]` for each token. The word itself may contain pipes."""
    for token in text.split():
        fields = token.rsplit("|", factor_count)
        if len(fields) <= factor_count or not fields[0]:
            raise InputFormatError(f"not of the form word{'|factor' * factor_count}")
        yield fields


def strip_factors(line: str, source_count: int, factor_count: int) -> list[str]:
    """Return the text of each source of `line`, without factors."""
    sources = split_sources(line, source_count)
    if not factor_count:
        return sources
    return [
        " ".join(word for word, *_ in _iter_factored_words(source, factor_count))
        for source in sources
    ]


def encode_streams(model: Model, line: str) -> list[int]:
    """Return the joined input streams of `line`: for each source, its subwords and their factors.

    Each subword gets the factors of its word, and each stream ends with EOS.
    """
    factor_count = len(model.factors)
    streams = []
    for text in split_sources(line, model.config.sources):
        subword_ids: list[int] = []
        factor_streams: list[list[int]] = [[] for _ in model.factors]
        words = _iter_factored_words(text, factor_count) if factor_count else [[text]]
        for word, *factors in words:
            word_ids = model.source.encode(word)
            subword_ids += word_ids
            for ids, tokenizer, factor in zip(factor_streams, model.factors, factors, strict=True):
                ids += tokenizer.tokens_to_ids([factor]) * len(word_ids)
        streams.append([*subword_ids, model.source.eos_id])
        for ids, tokenizer in zip(factor_streams, model.factors, strict=True):
            streams.append([*ids, tokenizer.eos_id])
    return join_streams(streams)
