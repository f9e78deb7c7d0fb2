"""Running the statistical aligner on a model's subwords, for guided alignment and shortlists."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tulkur.alignment.aligner import Aligner
from tulkur.checkpoints.model import Model
from tulkur.formats.corpus import Corpus
from tulkur.networks.inputs import split_streams
from tulkur.text.tokenizer import Tokenizer
from tulkur.training.dataset import Shard, write_examples
from tulkur.translation.codec import InputFormatError, encode_streams

TokenPair = tuple[Sequence[int], Sequence[int]]
"""The ids of the first source stream and of the target, without EOS."""

FREQUENT_TOKEN_COUNT = 100  # target tokens that are in the shortlist of every sentence
MIN_SHORTLIST_PROBABILITY = 0.002  # of a target token, given a source token


# The aligner makes several passes over a corpus, so these three are iterables, not generators.
@dataclass(frozen=True)
class _SubwordTextPairs:
    """Token pairs as space-separated subwords, because the aligner also uses their spelling."""

    pairs: Iterable[TokenPair]
    model: Model

    def __iter__(self) -> Iterator[tuple[str, str]]:
        source_subwords = _list_subword_texts(self.model.source)
        target_subwords = _list_subword_texts(self.model.target)
        for source, target in self.pairs:
            yield (
                " ".join([source_subwords[token_id] for token_id in source]),
                " ".join([target_subwords[token_id] for token_id in target]),
            )


@dataclass(frozen=True)
class _ShardTokenPairs:
    shard: Shard

    def __iter__(self) -> Iterator[TokenPair]:
        for example in self.shard:
            yield split_streams(example.source)[0][:-1].tolist(), example.target[:-1].tolist()


@dataclass(frozen=True)
class _CorpusTokenPairs:
    corpus: Corpus
    model: Model

    def __iter__(self) -> Iterator[TokenPair]:
        for source, target, _ in self.corpus:
            try:
                source_ids = encode_streams(self.model, source)
            except InputFormatError:
                continue
            target_ids = self.model.target.encode(target.strip())
            yield split_streams(source_ids)[0][:-1].tolist(), target_ids


def _list_subword_texts(tokenizer: Tokenizer) -> list[str]:
    """Return a non-empty text without whitespace for each token id."""
    return ["".join(token.split()).lstrip("▁") or "▁" for token in tokenizer.tokens]


def align_subwords(
    pairs: Iterable[TokenPair], model: Model, threads: int | None
) -> Iterator[list[tuple[int, int]]]:
    """Fit an aligner, and return each pair's links as (source position, target position).

    `pairs` is iterated several times.
    """
    text_pairs = _SubwordTextPairs(pairs, model)
    aligner = Aligner.fit(text_pairs, tokenized=True, threads=threads)
    return (alignment.links for alignment in aligner.align(text_pairs))


def add_alignment_links(stem: Path, model: Model, threads: int | None) -> None:
    """Rewrite the shard at `stem` with alignment links, including one between the EOS tokens."""
    shard = Shard(stem)
    pairs = _ShardTokenPairs(shard)
    alignments = align_subwords(pairs, model, threads)
    examples = (
        (example.source, example.target, example.weights, [*links, (len(source), len(target))])
        for example, (source, target), links in zip(shard, pairs, alignments, strict=True)
    )
    write_examples(examples, stem)


def build_shortlist_entries(
    corpus: Corpus, model: Model, threads: int | None = None
) -> Iterator[tuple[str, str, float]]:
    """Yield a lexical shortlist as (target token, source token, P(target token | source token)).

    The most frequent target tokens are listed under the source's EOS, which every sentence has.
    """
    pairs = _CorpusTokenPairs(corpus, model)
    cooccurrence_counts = defaultdict[int, Counter[int]](Counter)
    source_counts = Counter[int]()
    target_counts = Counter[int]()
    for (source, target), links in zip(pairs, align_subwords(pairs, model, threads), strict=True):
        word_starts = model.target.find_word_starts(target)
        target_words = [target[start:end] for start, end in pairwise([*word_starts, len(target)])]
        for source_position, word_index in _link_target_words(target_words, links):
            cooccurrence_counts[source[source_position]].update(target_words[word_index])
        source_counts.update(source)
        target_counts.update(target)

    source_tokens = model.source.tokens
    target_tokens = model.target.tokens
    target_token_count = target_counts.total() or 1
    frequent_tokens = {
        target_tokens[target_id]: count / target_token_count
        for target_id, count in target_counts.most_common(FREQUENT_TOKEN_COUNT)
    }
    for target_token, probability in frequent_tokens.items():
        yield target_token, source_tokens[model.source.eos_id], probability
    for source_id in sorted(cooccurrence_counts):
        source_count = source_counts[source_id]
        for target_id, count in cooccurrence_counts[source_id].most_common():
            target_token = target_tokens[target_id]
            is_probable = count >= MIN_SHORTLIST_PROBABILITY * source_count
            if is_probable and target_token not in frequent_tokens:
                yield target_token, source_tokens[source_id], min(1.0, count / source_count)


def _link_target_words(
    target_words: Sequence[Sequence[int]], links: Sequence[tuple[int, int]]
) -> set[tuple[int, int]]:
    """Convert subword links to (source position, target word index).

    A link applies to the whole word, because the aligner leaves most suffixes unaligned. An
    unaligned word gets the links of its neighbors.
    """
    word_indices = [index for index, word in enumerate(target_words) for _ in word]
    word_links = {
        (source_position, word_indices[target_position])
        for source_position, target_position in links
    }
    aligned_word_indices = {word_index for _, word_index in word_links}
    for word_index in set(range(len(target_words))) - aligned_word_indices:
        word_links |= {
            (source_position, word_index)
            for source_position, target_position in links
            if abs(word_indices[target_position] - word_index) == 1
        }
    return word_links
