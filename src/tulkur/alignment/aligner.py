"""The public word aligner: training, saving, loading and alignment."""

import heapq
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

import numpy as np

from tulkur.alignment.counts import (
    COUNT,
    COUNT_SCALE,
    KEY,
    KEY_MASK,
    LINK_TOTAL_KEY,
    OCCURRENCE_KEY,
    SOURCE,
    TARGET,
    get_entries,
)
from tulkur.alignment.em import run_em
from tulkur.alignment.encoding import (
    LEVEL_COUNT,
    WORD_LEVEL,
    SideEncoder,
    encode_sentences,
    hash_pairs,
    select_sentences,
)
from tulkur.alignment.inference import (
    ALIGNMENT_LOO_WEIGHT,
    PROBABILITY,
    LinkPosteriors,
    concatenate_posteriors,
    infer_posteriors,
)
from tulkur.alignment.link_classifier import classify_links
from tulkur.alignment.settings import AlignmentSettings
from tulkur.alignment.similarity import (
    ENCODER_BATCH_SIZE,
    NO_EVIDENCE,
    build_evidence,
    iter_word_similarities,
)
from tulkur.alignment.storage import CONFIG_FILENAME, AlignerState, read_state, write_state
from tulkur.alignment.symmetrize import symmetrize
from tulkur.encoding.loading import load_optional_encoder
from tulkur.encoding.settings import EncoderSettings
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.formats.dictionary import Entries, read_dictionary
from tulkur.options import AlignmentOptions
from tulkur.settings import count_available_cores
from tulkur.text.encoder import TextEncoder
from tulkur.text.words import fold_word, split_words
from tulkur.utils.iterators import count_pair_characters, iter_chunks, ordered_map
from tulkur.utils.lines import UNDECODABLE, PathLike

if TYPE_CHECKING:
    from tulkur.encoding.encoder import Encoder

log = logging.getLogger(__name__)
MAX_WORD_COUNT = 1000  # on one side; a longer pair gets no links
MAX_TRAINING_CHARACTERS = 2000  # on one side; a longer pair is aligned, but not trained on
# A pair's cost is the product of its lengths in characters. This is about 300 million cells.
MAX_TRAINING_COST = 9_000_000_000
CHUNK_SIZE = 1024  # pairs
DICTIONARY_LINK_COUNT = 2  # the pseudo-count of a dictionary entry
DICTIONARY_PROBE_SIZE = 2000  # pairs that determine the direction of a dictionary
MIN_LEXICON_LINK_COUNT = 0.1
TRAINING_OPTIONS = ("dictionary", "sample")  # these have no effect on a trained aligner
ENCODER_OPTIONS = EncoderSettings.model_fields.keys() - {"threads"}  # these have none on training

Pairs = Iterable[Sequence[str]]
WordPair = tuple[list[str], list[str]]
"""The source words and the target words of one pair."""


class Alignment(NamedTuple):
    """The word alignment of one pair. `str()` gives the Pharaoh format, such as `0-0 1-2`."""

    source: list[str]
    target: list[str]
    links: list[tuple[int, int]]  # zero-based indices into `source` and `target`
    probabilities: list[float]  # one for each link

    def __str__(self) -> str:
        return " ".join([f"{i}-{j}" for i, j in self.links])


class LexiconEntry(NamedTuple):
    """A word pair with its translation probabilities in both directions."""

    source: str
    target: str
    target_given_source: float
    source_given_target: float
    links: float  # the expected number of links in the training pairs


class Aligner:
    """A statistical word aligner. Create one with `fit` or `load`.

    A `corpus` argument is an iterable of (source, target) pairs, the path of one file of pairs, or
    a tuple of two paths. Keyword options are the fields of `AlignmentSettings`.
    """

    def __init__(self, state: AlignerState, settings: AlignmentSettings) -> None:
        self.state = state
        self.settings = settings
        self._hash_order = np.argsort(state.pair_hashes)
        self._sorted_hashes = state.pair_hashes[self._hash_order]

    def __repr__(self) -> str:
        source_words, target_words = self.state.vocabularies
        fields = [f"source_words={len(source_words)}", f"target_words={len(target_words)}"]
        for name in sorted(self.settings.model_fields_set):
            fields.append(f"{name}={getattr(self.settings, name)!r}")
        return f"Aligner({', '.join(fields)})"

    @cached_property
    def encoder(self) -> Encoder | None:
        """The encoder that the option `encoder` names. It is not saved with the aligner."""
        return load_optional_encoder(self.settings)

    @classmethod
    def fit(
        cls, corpus: Pairs | PathLike | Sequence[PathLike], **options: Unpack[AlignmentOptions]
    ) -> Self:
        """Train an aligner on a deterministic sample of at most `sample` pairs of `corpus`."""
        pairs, settings = _open_corpus(corpus, AlignmentSettings(**options))
        encoder = load_optional_encoder(settings)  # first, so that a wrong name fails at once
        aligner = cls.fit_with_tokenizer(
            pairs, partial(_split_pairs, tokenized=settings.tokenized), settings
        )
        aligner.encoder = encoder
        return aligner

    @classmethod
    def fit_with_tokenizer(
        cls,
        pairs: Pairs,
        split_pairs: Callable[[list[Sequence[str]]], Iterable[WordPair]],
        settings: AlignmentSettings,
    ) -> Self:
        """Train an aligner with a custom tokenizer, `split_pairs`, which takes a list of pairs."""
        sample = sample_pairs(pairs, settings.sample)
        entries: Entries = []
        if settings.dictionary:
            corpus_languages = pairs.reader.languages if isinstance(pairs, Corpus) else None
            entries = read_dictionary(
                settings.dictionary,
                settings.encoding,
                sample[:DICTIONARY_PROBE_SIZE],
                settings.langs or corpus_languages,
            )

        source_encoder = SideEncoder()
        target_encoder = SideEncoder()
        for chunk in iter_chunks(sample, 4 * CHUNK_SIZE, count_pair_characters):
            for source_words, target_words in split_pairs(list(chunk)):
                if all(0 < len(words) <= MAX_WORD_COUNT for words in (source_words, target_words)):
                    source_encoder.add_sentence(source_words)
                    target_encoder.add_sentence(target_words)
        del sample
        source = source_encoder.build_side()
        target = target_encoder.build_side()

        # Duplicates would defeat leave-one-out, since each copy would support the other's links.
        pair_hashes = hash_pairs(source, target)
        _, unique_indices = np.unique(pair_hashes, return_index=True)
        unique_indices.sort()
        with ThreadPoolExecutor(settings.threads or count_available_cores()) as pool:
            statistics, links = run_em(
                select_sentences(source, unique_indices),
                select_sentences(target, unique_indices),
                _build_seed_entries(entries),
                pool,
            )

        vocabularies = []
        for side_index, encoder in enumerate((source_encoder, target_encoder)):
            vocabulary = set(map(fold_word, encoder.word_to_id))
            vocabulary.update(entry[side_index] for entry in entries)
            vocabularies.append(sorted(vocabulary))
        metadata = {"tokenized": settings.tokenized}
        state = AlignerState(statistics, pair_hashes[unique_indices], links, vocabularies, metadata)
        return cls(state, settings)

    @classmethod
    def load(cls, directory: PathLike, **options: Unpack[AlignmentOptions]) -> Self:
        """Load an aligner that `save` or `tulkur align --save` wrote to `directory`."""
        _reject_training_options(options)
        return cls(read_state(Path(directory)), AlignmentSettings(**options))

    def save(self, directory: PathLike, *, overwrite: bool = False) -> None:
        """Write the aligner to `directory`. Replacing an existing one requires `overwrite`."""
        if not overwrite and Path(directory, CONFIG_FILENAME).exists():
            raise TulkurError(
                f"{directory} already contains an aligner; add --overwrite, or choose another "
                "directory"
            )
        write_state(self.state, Path(directory))

    def align(
        self, corpus: Pairs | PathLike | Sequence[PathLike], **options: Unpack[AlignmentOptions]
    ) -> Iterator[Alignment]:
        """Yield the alignment of each pair, in input order and in bounded memory."""
        _reject_training_options(options)
        pairs, settings = _open_corpus(corpus, self.settings.replace(**options))
        tokenized = settings.tokenized
        if tokenized is None:
            tokenized = self.state.metadata["tokenized"]
        overrides_encoder = not ENCODER_OPTIONS.isdisjoint(options)
        encoder = load_optional_encoder(settings) if overrides_encoder else self.encoder
        align_chunk = partial(self._align_chunk, settings, tokenized, encoder)
        chunk_size = CHUNK_SIZE
        thread_count = settings.threads or count_available_cores()
        if encoder:  # it has its own threads
            chunk_size = ENCODER_BATCH_SIZE
            thread_count = 1
        chunks = iter_chunks(pairs, chunk_size, count_pair_characters)
        pair_number = 0
        for alignments in ordered_map(align_chunk, chunks, thread_count):
            for alignment in alignments:
                pair_number += 1
                if max(len(alignment.source), len(alignment.target)) > MAX_WORD_COUNT:
                    log.warning(
                        "pair %d has over %d words, and gets no links", pair_number, MAX_WORD_COUNT
                    )
                yield alignment

    def _align_chunk(
        self,
        settings: AlignmentSettings,
        tokenized: bool | None,
        encoder: TextEncoder | None,
        pairs: list[Sequence[str]],
    ) -> list[Alignment]:
        word_pairs = _split_pairs(pairs, tokenized)
        posteriors = self.encode_and_compute_posteriors(word_pairs, encoder, ALIGNMENT_LOO_WEIGHT)
        is_link = symmetrize(posteriors, settings.symmetrize, settings.link_threshold)
        starts, cells = posteriors.links.select(is_link)
        offsets = starts.tolist()
        links = list(zip(cells[:, SOURCE].tolist(), cells[:, TARGET].tolist(), strict=True))
        probabilities = posteriors.values[is_link, PROBABILITY].tolist()
        return [
            Alignment(*words, links[start:end], probabilities[start:end])
            for words, start, end in zip(word_pairs, offsets, offsets[1:], strict=False)
        ]

    def compute_posteriors(
        self,
        word_pairs: Sequence[WordPair],
        leave_one_out_weight: float = 1.0,
        similarities: Sequence[np.ndarray] | None = None,
    ) -> LinkPosteriors:
        """Compute the link posteriors of tokenized pairs in both directions.

        For a pair that the aligner was trained on, the fraction `leave_one_out_weight` of its links
        is subtracted from the counts. A pair with over MAX_WORD_COUNT words is treated as empty.
        `similarities` adds an encoder's evidence: `compute_word_similarities` of each pair.
        """
        valid_pairs = _blank_long_pairs(word_pairs)
        evidence = NO_EVIDENCE
        if similarities is not None:
            similarities = [
                matrix[: len(source_words), : len(target_words)]
                for matrix, (source_words, target_words) in zip(
                    similarities, valid_pairs, strict=True
                )
            ]
            evidence = build_evidence(similarities)
        source = encode_sentences(source_words for source_words, _ in valid_pairs)
        target = encode_sentences(target_words for _, target_words in valid_pairs)
        statistics = self.state.statistics
        posteriors: LinkPosteriors = infer_posteriors(
            source,
            target,
            first_pair=0,
            end_pair=len(word_pairs),
            training_links=self.state.links,
            training_indices=self._find_training_indices(hash_pairs(source, target)),
            leave_one_out_weight=leave_one_out_weight,
            statistics=statistics,
            use_hmm=True,
            jump_counts=np.zeros(statistics.jump_probabilities.shape),  # discarded
            evidence=evidence,
        )
        if similarities is None:
            return posteriors
        return classify_links(posteriors, valid_pairs, similarities)

    def encode_and_compute_posteriors(
        self,
        word_pairs: Sequence[WordPair],
        encoder: TextEncoder | None,
        leave_one_out_weight: float = 1.0,
        surface_pairs: Sequence[WordPair] | None = None,
    ) -> LinkPosteriors:
        """Call `compute_posteriors` with the similarities of `encoder`, if any, in batches.

        If `word_pairs` holds lemmas, `surface_pairs` holds the words that the encoder reads.
        """
        if encoder is None:
            return self.compute_posteriors(word_pairs, leave_one_out_weight)
        batches = [self.compute_posteriors([])]
        start = 0
        for similarities in iter_word_similarities(
            encoder, _blank_long_pairs(surface_pairs or word_pairs)
        ):
            batch_pairs = word_pairs[start : start + len(similarities)]
            batches.append(self.compute_posteriors(batch_pairs, leave_one_out_weight, similarities))
            start += len(similarities)
        return concatenate_posteriors(batches)

    def _find_training_indices(self, pair_hashes: np.ndarray) -> np.ndarray:
        """Return int64 [pairs]: each pair's index among the training pairs, or -1."""
        if not len(self._sorted_hashes):
            return np.full(len(pair_hashes), -1)
        ranks = self._sorted_hashes.searchsorted(pair_hashes)
        ranks = np.minimum(ranks, len(self._sorted_hashes) - 1)
        return np.where(self._sorted_hashes[ranks] == pair_hashes, self._hash_order[ranks], -1)

    def lexicon(self, min_probability: float = 0.01) -> Iterator[LexiconEntry]:
        """Return the lexical table, sorted by source word and then by descending probability.

        Words are in lower case. `min_probability` is the minimum of p(target | source).

        Entries with a link count below `MIN_LEXICON_LINK_COUNT` are omitted.
        """
        table_entries = get_entries(self.state.statistics.tables[WORD_LEVEL])
        source_keys = table_entries[:, KEY] >> 32 & KEY_MASK
        target_keys = table_entries[:, KEY] & KEY_MASK
        is_word_pair = (source_keys < OCCURRENCE_KEY) & (target_keys < OCCURRENCE_KEY)
        mask = is_word_pair & (table_entries[:, COUNT] > 0)
        link_counts = table_entries[mask, COUNT] / COUNT_SCALE
        source_vocabulary, target_vocabulary = self.state.vocabularies
        all_entries = map(
            LexiconEntry,
            _decode_keys(source_keys[mask], source_vocabulary),
            _decode_keys(target_keys[mask], target_vocabulary),
            _normalize_by_key(link_counts, source_keys[mask]),
            _normalize_by_key(link_counts, target_keys[mask]),
            link_counts.tolist(),
            strict=True,
        )
        entries = [
            entry
            for entry in all_entries
            if entry.target_given_source >= min_probability
            and entry.links >= MIN_LEXICON_LINK_COUNT
        ]
        entries.sort(key=lambda entry: (entry.source, -entry.links, entry.target))
        return iter(entries)


def sample_pairs(pairs: Pairs, size: int) -> list[tuple[str, str]]:
    """Return at most `size` distinct pairs for training, in pseudo-random order.

    The sample is the pairs with the smallest hashes, so it does not depend on the input order.
    Untranslated copies are excluded, since they would teach that each word translates as itself.
    """
    max_heap: list[tuple[int, str, str]] = []  # of negated hashes
    selected_pairs: set[tuple[str, str]] = set()
    total_cost = 0
    hash_limit = 2**32  # the smallest evicted hash
    for pair in pairs:
        source = pair[SOURCE].strip()
        target = pair[TARGET].strip()
        if not source or not target or max(len(source), len(target)) > MAX_TRAINING_CHARACTERS:
            continue
        text = f"{source}\t{target}"
        pair_hash = zlib.crc32(text.encode(errors="replace")) * 2654435761 % 2**32
        if pair_hash >= hash_limit or (source, target) in selected_pairs:
            continue
        if source == target or UNDECODABLE in text:
            continue
        selected_pairs.add((source, target))
        heapq.heappush(max_heap, (-pair_hash, source, target))
        total_cost += len(source) * len(target)
        while len(max_heap) > size or total_cost > MAX_TRAINING_COST:
            negated_hash, source, target = heapq.heappop(max_heap)
            selected_pairs.remove((source, target))
            total_cost -= len(source) * len(target)
            hash_limit = -negated_hash
    return [(source, target) for _, source, target in sorted(max_heap, reverse=True)]


def _blank_long_pairs(word_pairs: Sequence[WordPair]) -> list[WordPair]:
    """Replace each pair that has over MAX_WORD_COUNT words on one side with an empty pair."""
    return [words if max(map(len, words)) <= MAX_WORD_COUNT else ([], []) for words in word_pairs]


def _reject_training_options(options: Mapping[str, Any]) -> None:
    for name in TRAINING_OPTIONS:
        if options.get(name):
            raise TulkurError(f"--{name} applies only to training a new aligner")


def _open_corpus(corpus: Any, settings: AlignmentSettings) -> tuple[Pairs, AlignmentSettings]:
    """Open `corpus` if it is one or two paths, and default `tokenized` to true for fast_align."""
    paths = corpus if isinstance(corpus, Sequence) and not isinstance(corpus, str) else [corpus]
    if paths and isinstance(paths[0], str | os.PathLike):
        corpus = Corpus(paths, settings)
    if isinstance(corpus, Corpus) and corpus.is_fast_align and settings.tokenized is None:
        settings = settings.replace(tokenized=True)
    return corpus, settings


def _split_pairs(pairs: list[Sequence[str]], tokenized: bool | None) -> list[WordPair]:
    is_tokenized = bool(tokenized)
    return [
        (split_words(pair[SOURCE], is_tokenized), split_words(pair[TARGET], is_tokenized))
        for pair in pairs
    ]


def _build_seed_entries(entries: Entries) -> list[np.ndarray]:
    """Return each level's hash table entries, as if each dictionary pair had been linked."""
    source = encode_sentences([[source_word for source_word, _ in entries]])
    target = encode_sentences([[target_word for _, target_word in entries]])
    seed_entries = []
    for level in range(LEVEL_COUNT):
        source_keys = source.keys[source.word_ids, level]
        target_keys = target.keys[target.word_ids, level]
        key_arrays = [source_keys << 32 | target_keys]
        marginal_keys = np.array([OCCURRENCE_KEY, LINK_TOTAL_KEY])
        key_arrays += [source_keys << 32 | key for key in marginal_keys]
        key_arrays += [key << 32 | target_keys for key in marginal_keys]
        keys = np.concatenate(key_arrays)
        counts = np.full(len(keys), DICTIONARY_LINK_COUNT * COUNT_SCALE)
        seed_entries.append(np.column_stack([keys, counts]))
    return seed_entries


def _decode_keys(keys: np.ndarray, vocabulary: list[str]) -> list[str]:
    """Return the word of `vocabulary` for each hash in `keys`."""
    vocabulary_keys = encode_sentences([vocabulary]).keys[:, WORD_LEVEL].tolist()
    key_to_word = dict(zip(vocabulary_keys, vocabulary, strict=True))
    return [key_to_word[key] for key in keys.tolist()]


def _normalize_by_key(counts: np.ndarray, keys: np.ndarray) -> list[float]:
    """Divide each count by the sum of the counts that have the same key."""
    _, group_indices = np.unique(keys, return_inverse=True)
    return (counts / np.bincount(group_indices, counts)[group_indices]).tolist()
