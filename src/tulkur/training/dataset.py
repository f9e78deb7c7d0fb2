"""Shards: a tokenized corpus in two memory-mapped files.

`.tokens` holds one record of 4-byte values per example: the source length, the target length, the
weight count, the source ids, the target ids, the float32 weights, and the alignment links.
`.index` holds the byte offset of each record as int64, followed by the size of `.tokens`.
"""

import math
import mmap
import struct
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.networks.inputs import split_streams
from tulkur.ops.interface import Floats, Ints
from tulkur.text.placeholders import mask_pair
from tulkur.text.prompt import split_language_token
from tulkur.text.tokenizer import Tokenizer
from tulkur.translation.codec import InputFormatError, encode_streams
from tulkur.utils.files import atomic_write
from tulkur.utils.lines import read_lines

HEADER_LENGTH = 3  # values at the start of a record
OFFSET_BYTES = 8
MAX_RESIDENT_BYTES = 8 << 20  # the pages of a larger shard are released while it is read
READS_PER_RELEASE = 16
MAX_CHARACTERS_PER_TOKEN = 200  # for skipping a very long pair without tokenizing it
MAX_WEIGHT = 1e30


class Example(NamedTuple):
    """A tokenized sentence pair. Both sides end with EOS."""

    source: Ints
    target: Ints
    weights: Floats  # loss weights: empty, one for the pair, or one per target token
    links: Ints = np.zeros((0, 2), np.int32)  # [links, 2]: source and target positions


def write_shard(
    corpus: Corpus,
    weights_path: str | None,
    model: Model,
    max_length: int,
    held_out_sources: Collection[str],
    stem: Path,
    held_out_targets: Collection[str] = (),
) -> Counter[str]:
    """Tokenize `corpus` and write it to the shard at `stem`, except pairs with a held-out side.

    Returns:
        The counts of written `pairs` and target `tokens`, and of skipped pairs by reason. The keys
        are stored in `run.json`.
    """
    counts = Counter[str]()
    examples = _encode_corpus(
        corpus, weights_path, model, max_length, held_out_sources, held_out_targets, counts
    )
    write_examples(examples, stem)
    return counts + corpus.reader.skipped


def write_examples(examples: Iterable[Sequence[Any]], stem: Path) -> None:
    """Write a shard atomically. Each example has the fields of `Example`, as arrays or lists."""
    with (
        atomic_write(stem.with_suffix(".tokens")) as tokens_path,
        atomic_write(stem.with_suffix(".index")) as index_path,
        tokens_path.open("wb") as tokens_file,
        index_path.open("wb") as index_file,
    ):
        offset = 0
        index_file.write(struct.pack("q", offset))
        for source, target, weights, links in examples:
            ids = array("i", [len(source), len(target), len(weights), *source, *target])
            sections = ids, array("f", weights), array("i", chain(*links))
            offset += tokens_file.write(b"".join(section.tobytes() for section in sections))
            index_file.write(struct.pack("q", offset))


def encode_source(source: str, model: Model) -> list[int]:
    """Return the ids of a source line, with its language token or the model's prefix, and EOS."""
    if model.config.input_stream_count > 1:
        return encode_streams(model, source)
    language_token, text = split_language_token(source)
    if not language_token:
        text = source
        prefix = model.source_prefix
    elif model.config.framing.source_tag is None:
        prefix = f"{language_token} "
    else:  # the source language needs a token too
        text, prefix = model.prompt_format.resolve().split_line(source)
    return [*model.source.encode(prefix + text), model.source.eos_id]


def get_source_length(source_ids: list[int], model: Model) -> int:
    """Return the token count of an encoded source, or of its longest stream if it has several."""
    if model.config.input_stream_count == 1:
        return len(source_ids)
    return max(map(len, split_streams(source_ids)))


def _encode_corpus(
    corpus: Corpus,
    weights_path: str | None,
    model: Model,
    max_length: int,
    held_out_sources: Collection[str],
    held_out_targets: Collection[str],
    counts: Counter[str],
) -> Iterator[Sequence[Any]]:
    """Yield the usable pairs in the form that `write_examples` takes, and update `counts`."""
    weighted_pairs = _read_weighted_pairs(corpus, weights_path)
    for line_number, (source, target, weights) in enumerate(weighted_pairs, 1):
        if not source or not target:
            counts["empty"] += 1
            continue
        if source in held_out_sources or target in held_out_targets:
            counts["held out"] += 1
            continue
        if len(source) + len(target) > MAX_CHARACTERS_PER_TOKEN * max_length:
            counts["too long"] += 1
            continue
        weighted_words = target.split() if len(weights) > 1 else []
        # Placeholders would change which word a weight or a factor belongs to.
        if not weighted_words and not model.factors:
            source, target = mask_pair(source, target, model.source.placeholder_style)
        try:
            # Monolingual text has no source, or `GecTransform` generates it.
            source_ids = [model.source.eos_id] if corpus.text else encode_source(source, model)
        except InputFormatError as error:
            counts[str(error)] += 1
            continue
        target_ids = model.target.encode(target)
        if weighted_words:
            if len(weights) not in (len(weighted_words), len(target_ids)):
                raise TulkurError(
                    f"{weights_path}, line {line_number}: {len(weights)} weights for "
                    f"{len(weighted_words)} target words; expected one weight, or one per word"
                )
            if len(weights) == len(weighted_words):
                target_ids, weights = _encode_weighted_words(weighted_words, weights, model.target)
            weights = [*weights, 1.0]  # for EOS
        target_ids.append(model.target.eos_id)
        if max(get_source_length(source_ids, model), len(target_ids)) > max_length:
            counts["too long"] += 1
            continue
        counts["pairs"] += 1
        counts["tokens"] += len(target_ids)
        yield source_ids, target_ids, weights, ()


def _encode_weighted_words(
    words: list[str], word_weights: list[float], tokenizer: Tokenizer
) -> tuple[list[int], list[float]]:
    """Return the token ids of `words`, and for each token the weight of its word."""
    token_ids: list[int] = []
    token_weights = []
    for word, weight in zip(words, word_weights, strict=True):
        # Unlike SentencePiece, a byte-level tokenizer adds no space before its input.
        needs_space = token_ids and tokenizer.tokenizer_json
        word_ids = tokenizer.encode(f" {word}" if needs_space else word)
        token_ids += word_ids
        token_weights += [weight] * len(word_ids)
    return token_ids, token_weights


def _read_weighted_pairs(
    corpus: Corpus, weights_path: str | None
) -> Iterator[tuple[str, str, list[float]]]:
    """Yield each stripped source and target, with the weights on the same line of the file."""
    lines = read_lines(weights_path, corpus.settings.encoding) if weights_path else repeat("")
    for line_number, pair in enumerate(corpus, 1):
        line = next(lines, None)
        if line is None:
            raise TulkurError(
                f"{weights_path} ends after {line_number - 1} lines, but {corpus.name} has more "
                "pairs"
            )
        try:
            weights = [float(weight) for weight in line.split()]
        except ValueError:
            weights = [math.nan]
        if not all(0 <= weight < MAX_WEIGHT for weight in weights):
            raise TulkurError(
                f"{weights_path}, line {line_number}: expected numbers of 0 or more, such as 0.5"
            )
        if corpus.is_swapped and len(weights) > 1:  # they belong to the words of the other side
            weights = [fmean(weights)]
        yield pair.source.strip(), pair.target.strip(), weights
    if weights_path and any(line.strip() for line in lines):
        raise TulkurError(f"{weights_path} has more lines than {corpus.name} has pairs")


class Shard:
    """A map-style dataset of the examples that `write_examples` wrote to `stem`."""

    def __init__(self, stem: Path) -> None:
        self.records = _map_file(stem.with_suffix(".tokens"))
        self.offsets = _map_file(stem.with_suffix(".index"))
        is_large = len(self.records) > MAX_RESIDENT_BYTES
        self.releases_pages = is_large and hasattr(mmap, "MADV_DONTNEED")
        self.read_count = 0

    def __len__(self) -> int:
        return len(self.offsets) // OFFSET_BYTES - 1

    def __getitem__(self, index: int) -> Example:
        start, end = struct.unpack_from("qq", self.offsets, OFFSET_BYTES * index)
        record = np.frombuffer(self.records[start:end], np.int32)
        self.read_count += 1
        if self.releases_pages and self.read_count % READS_PER_RELEASE == 0:
            # This bounds the resident memory. The pages stay in the system's page cache.
            self.records.madvise(mmap.MADV_DONTNEED)
            self.offsets.madvise(mmap.MADV_DONTNEED)
        source_length, target_length, weight_count = record[:HEADER_LENGTH].tolist()
        source_end = HEADER_LENGTH + source_length
        target_end = source_end + target_length
        weights_end = target_end + weight_count
        return Example(
            record[HEADER_LENGTH:source_end],
            record[source_end:target_end],
            record[target_end:weights_end].view(np.float32),
            record[weights_end:].reshape(-1, 2),
        )

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Unmap both files."""
        self.records.close()
        self.offsets.close()


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
