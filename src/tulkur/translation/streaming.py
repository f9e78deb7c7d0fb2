"""Translates a stream of lines, or scores a stream of pairs, in chunks of bounded size."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, cast

from tulkur.errors import TulkurError
from tulkur.translation.checks import describe_flags
from tulkur.translation.engine import EngineCoroutine, InferenceEngine
from tulkur.translation.results import Translation
from tulkur.translation.settings import DecodingSettings
from tulkur.utils.iterators import count_pair_characters, iter_chunks, iter_live_chunks, ordered_map

if TYPE_CHECKING:
    from tulkur.translation.remote.engine import RemoteEngine
    from tulkur.translation.translator import Translator

log = logging.getLogger(__name__)
MAX_WARNINGS = 10
CONCURRENT_CHUNKS = 2
LIVE_REMOTE_CHUNK_FACTOR = 16


def stream_translations(
    translator: Translator,
    lines: Iterable[str],
    prefixes: Iterable[str] | None,
    settings: DecodingSettings,
    chunk_size: int,
    is_live: bool,
) -> Iterator[list[Translation]]:
    """Yield each line's translations. See `Translator.stream` for the arguments."""
    engine = translator.engine
    chunk_size = max(1, chunk_size // max(settings.n_best or 1, settings.mbr or 1))
    if translator.is_remote and is_live:  # one chunk at a time has to keep the server busy
        chunk_size *= LIVE_REMOTE_CHUNK_FACTOR
    pending_prefixes = iter(prefixes or ())
    line_count = 0

    def iter_jobs() -> Iterator[EngineCoroutine[list[list[Translation]]]]:
        nonlocal line_count
        for chunk in (iter_live_chunks if is_live else iter_chunks)(lines, chunk_size):
            chunk_prefixes = list(islice(pending_prefixes, len(chunk)))
            if prefixes is not None and len(chunk_prefixes) < len(chunk):
                line_number = line_count + len(chunk_prefixes) + 1
                raise TulkurError(f"line {line_number} has no target prefix; give a blank one")
            yield translator.pipeline.translate(chunk, settings, chunk_prefixes, line_count)
            line_count += len(chunk)

    results: Iterator[list[list[Translation]]]
    if is_live:
        results = map(engine.run, iter_jobs())
    elif translator.is_remote:
        results = cast("RemoteEngine", engine).run_concurrently(iter_jobs())
    elif engine.workers.may_use_gpu:
        # While the GPU searches one chunk, another thread prepares the text of the next.
        results = ordered_map(engine.run, iter_jobs(), CONCURRENT_CHUNKS)
    else:
        results = map(engine.run, iter_jobs())
    yield from chain.from_iterable(results)
    if any(map(str.strip, pending_prefixes)):
        raise TulkurError(f"there are more target prefixes than the {line_count} lines")


def log_flagged_lines(results: Iterable[list[Translation]]) -> Iterator[list[Translation]]:
    """Yield `results`, and log the first lines whose best translation has flags."""
    line_count = 0
    flagged_count = 0
    for line_count, translations in enumerate(results, 1):
        if translations[0].flags:
            flagged_count += 1
            if flagged_count <= MAX_WARNINGS:
                log.warning("line %d: %s", line_count, describe_flags(translations[0].flags))
        yield translations
    if flagged_count > MAX_WARNINGS:
        log.warning("%d of %d lines need review", flagged_count, line_count)


def stream_token_scores(
    engine: InferenceEngine,
    encode_pairs: Callable[[Iterable[Sequence[str]]], list[tuple[list[int], list[int]]]],
    pairs: Iterable[Sequence[str]],
    chunk_size: int,
) -> Iterator[list[float]]:
    """Yield the log-probabilities of each pair's target tokens, or none for a blank pair.

    Raises:
        TulkurError: If a side has more tokens than the model takes.
    """
    max_tokens = engine.target.max_tokens
    first_number = 1
    for chunk in iter_chunks(pairs, chunk_size, count_pair_characters):
        numbers = range(first_number, first_number + len(chunk))
        first_number = numbers.stop
        text_pairs = {
            number: pair
            for number, pair in zip(numbers, chunk, strict=True)
            if pair[0].strip() or pair[1].strip()
        }
        encoded = encode_pairs(text_pairs.values())
        for number, id_pair in zip(text_pairs, encoded, strict=True):
            if (token_count := max(map(len, id_pair))) > max_tokens:
                raise TulkurError(
                    f"pair {number} has a side of {token_count} tokens, and the limit is "
                    f"{max_tokens}. Split it into sentences."
                )
        scores = iter(engine.score_targets(encoded)[0])
        yield from (next(scores).tolist() if number in text_pairs else [] for number in numbers)
