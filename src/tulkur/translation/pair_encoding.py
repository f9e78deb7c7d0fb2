"""The token ids of sentence pairs for scoring, without sentence splitting."""

from collections.abc import Iterable, Sequence

from tulkur.errors import TulkurError
from tulkur.text.placeholders import mask_pair
from tulkur.translation.codec import InputFormatError, strip_factors
from tulkur.translation.segmentation import Segmenter


def encode_pairs(
    segmenter: Segmenter, pairs: Iterable[Sequence[str]]
) -> list[tuple[list[int], list[int]]]:
    """Return the source and target ids of each pair, with EOS, tokenized on all threads."""
    sources = []
    targets = []
    for source, target, *_ in pairs:
        source, prefix, target = _prepare_pair(segmenter, source, target)
        sources.append((source, prefix))
        targets.append(target)
    target_tokenizer = segmenter.model.target
    source_id_lists = segmenter.encode_batch(sources)
    target_id_lists = target_tokenizer.encode_batch(targets, segmenter.thread_count)
    return [
        (source_ids, [*target_ids, target_tokenizer.eos_id])
        for source_ids, target_ids in zip(source_id_lists, target_id_lists, strict=True)
    ]


def _prepare_pair(segmenter: Segmenter, source: str, target: str) -> tuple[str, str, str]:
    """Return the source, its prefix and the target, as the tokenizers must read them."""
    model = segmenter.model
    config = model.config
    line = target if config.is_language_model else source
    source, prefix = segmenter.prompt.split_line(line, require_direction=False)
    if segmenter.protects and model.source.placeholder_style == "native":  # as it was trained
        source, target = mask_pair(source, target, "native")
    source = "" if config.is_language_model else source
    try:  # only to report a missing source or factor
        strip_factors(source, config.sources, len(model.factors))
    except InputFormatError as error:
        raise TulkurError(f"the source {source[:40]!r} is {error}") from None
    return source.strip() if config.sources == 1 else source, prefix, target.strip()
