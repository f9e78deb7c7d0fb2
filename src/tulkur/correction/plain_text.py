"""Reading a corpus or a plain text file as lists of word tokens."""

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tulkur.correction.settings import TextSettings
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.formats.reader import SECONDARY_CORPUS
from tulkur.text.settings import CorpusSettings
from tulkur.text.word_tokenizer import looks_tokenized, tokenize
from tulkur.utils.lines import PathLike

log = logging.getLogger(__name__)
# Tokenization is detected for each chunk of this many lines, since concatenated files may differ.
CHUNK_SIZE = 1000


class TokenPair(NamedTuple):
    """The tokens of a sentence as it was written, and those of its correction."""

    source: list[str]
    target: list[str]


class TokenizedText:
    """A re-iterable view of a corpus as token pairs. For plain text, both sides are the line."""

    def __init__(self, corpus: Corpus, settings: TextSettings) -> None:
        self.corpus = corpus
        self.settings = settings

    @classmethod
    def from_text_file(cls, path: PathLike, encoding: str, settings: TextSettings) -> TokenizedText:
        """Open a plain text file, or the target side of a one-file corpus."""
        corpus_settings = CorpusSettings(encoding=encoding)
        return cls(Corpus(path, corpus_settings, text="target", role=SECONDARY_CORPUS), settings)

    def __iter__(self) -> Iterator[TokenPair]:
        return map(TokenPair._make, self._iter_sides())

    def iter_targets(self) -> Iterator[list[str]]:
        """Yield the tokens of each target sentence."""
        return (target for _, target in self._iter_sides())

    def _iter_sides(self) -> Iterator[tuple[list[str], list[str]]]:
        pairs = iter(self.corpus)
        while chunk := list(islice(pairs, CHUNK_SIZE)):
            is_tokenized = self.settings.tokenized
            if is_tokenized is None:
                is_tokenized = looks_tokenized([pair.target for pair in chunk])
            for source, target, _ in chunk:
                target_tokens = tokenize(target, is_tokenized)
                if source == target:
                    yield target_tokens, target_tokens
                else:
                    yield tokenize(source, is_tokenized), target_tokens

    @cached_property
    def language(self) -> str:
        """The `lang` option, or else the language detected in the first target sentences."""
        if self.settings.lang:
            return self.settings.lang
        import py3langid

        sample = " ".join(pair.target[:200] for pair in islice(self.corpus, 300))
        if not sample.strip():
            raise TulkurError(f"{self.corpus.name} has no text")
        language = str(py3langid.classify(sample)[0])
        log.info("Detected the language %s; set --lang to override it.", language)
        return language
