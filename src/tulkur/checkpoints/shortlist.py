"""Lexical shortlists, in Marian's text and binary formats."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tulkur.checkpoints.binary_reader import BinaryReader, compute_decompression_limit
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.parsing import open_model_file
from tulkur.errors import TulkurError
from tulkur.ops.interface import Ints, compute_offsets
from tulkur.utils.lines import read_lines, write_text

SHORTLIST_FILENAME = "shortlist.s2t"
MAGIC = (0xF11A48D5013417F5).to_bytes(8, "little")


class Shortlist(NamedTuple):
    """The target tokens that each source token allows, in compressed sparse row form."""

    starts: Ints  # [source vocabulary + 1], offsets into `entries`
    entries: Ints
    always: Ints  # the target tokens that every sentence allows
    size: int  # of the target vocabulary


def _build_shortlist(row_lengths: Ints, target_ids: Ints, first: int, model: Model) -> Shortlist:
    """Build a shortlist in which source id i has the next `row_lengths[i]` of `target_ids`.

    As in Marian, the `first` lowest ids are always allowed, and so is copying a token.
    """
    config = model.config
    is_allowed = np.ones(config.target_vocabulary, bool)
    is_allowed[model.suppressed_token_ids] = False
    starts = np.pad(compute_offsets(row_lengths), (0, config.source_vocabulary), "edge")
    starts = starts[: config.source_vocabulary + 1]
    if model.source == model.target:
        copied_ids = np.arange(model.source.size)
        target_ids = np.insert(target_ids, starts[copied_ids + 1], copied_ids)
        starts = starts + np.minimum(np.arange(len(starts)), len(copied_ids))
    is_kept = is_allowed[target_ids]
    always_allowed = {*range(min(first, config.target_vocabulary)), model.target.eos_id}
    if config.step_token is not None:
        always_allowed.add(config.step_token)
    return Shortlist(
        compute_offsets(is_kept)[starts],
        target_ids[is_kept].astype(np.int32),
        np.array([token for token in sorted(always_allowed) if is_allowed[token]], np.int32),
        config.target_vocabulary,
    )


def read_shortlist(path: Path, model: Model, first: int, best: int) -> Shortlist:
    """Read a shortlist that allows the `first` lowest ids and each token's `best` translations.

    A binary file has its own values for `first` and `best`.
    """
    if not path.is_file():
        raise TulkurError(f"the shortlist {path} does not exist")
    with open_model_file(path, ValueError) as file:
        is_binary = file.read(len(MAGIC)) == MAGIC
        if not is_binary and ".bin" in path.suffixes[-2:]:
            raise ValueError("it does not start as a binary shortlist does")
    if is_binary:
        return _read_binary(path, model)
    source_ids = {token: index for index, token in enumerate(model.source.tokens)}
    target_ids = {token: index for index, token in enumerate(model.target.tokens)}
    probabilities: defaultdict[int, dict[int, float]] = defaultdict(dict)
    entry_count = 0
    for target, source, probability in _iter_text_entries(path):
        if "NULL" in (source, target):
            continue
        entry_count += 1
        if source in source_ids and target in target_ids:
            probabilities[source_ids[source]][target_ids[target]] = probability
    if 2 * sum(map(len, probabilities.values())) <= entry_count:
        raise TulkurError(
            f"{path} is not for this model's vocabulary. Its lines are a target piece, a source "
            "piece and a probability; tulkur shortlist makes one."
        )
    translations = []
    for source_id in range(model.config.source_vocabulary):
        row = probabilities.get(source_id, {})
        # `tulkur shortlist` lists the most frequent tokens under EOS, which every source has.
        limit = max(first, best) if source_id == model.source.eos_id else best
        translations.append(sorted(row, key=row.__getitem__, reverse=True)[:limit])
    row_lengths = np.fromiter(map(len, translations), np.int32)
    return _build_shortlist(row_lengths, np.fromiter(chain(*translations), np.int32), first, model)


def _iter_text_entries(path: Path) -> Iterator[tuple[str, str, float]]:
    for line_number, line in enumerate(read_lines(path), 1):
        fields = [field for field in line.replace("\t", " ").split(" ") if field]
        if not fields:
            continue
        try:
            target, source, probability_text = fields
            probability = float(probability_text)
        except ValueError:
            probability = math.nan
        if math.isnan(probability):
            raise TulkurError(
                f"{path}, line {line_number}: expected target, source and probability"
            )
        yield target, source, probability


def _read_binary(path: Path, model: Model) -> Shortlist:
    with open_model_file(path, ValueError) as file:
        reader = BinaryReader(file, compute_decompression_limit(path.stat().st_size))
        header = reader.read_array("<u8", [6]).tolist()
        _magic, _checksum, first, _best, offset_count, entry_count = header
        starts = reader.read_array("<i8", [offset_count])
        target_ids = reader.read_array("<u4", [entry_count])
        reader.check_end()
        row_lengths = np.diff(starts)
        if not len(starts) or starts[0] or starts[-1] != entry_count or np.any(row_lengths < 0):
            raise ValueError(f"its offsets do not ascend from 0 to {entry_count}")
    if len(row_lengths) != model.source.size or target_ids.max(initial=0) >= model.target.size:
        raise TulkurError(f"{path} is not for this model's vocabulary")
    return _build_shortlist(row_lengths.astype(np.int32), target_ids, first, model)


def write_shortlist(entries: Iterable[tuple[str, str, float]], path: Path | str) -> None:
    """Write (target token, source token, probability) entries in Marian's text format."""
    with write_text(path) as file:
        for target, source, probability in entries:
            if len(f"{target} {source}".split()) == 2:
                file.write(f"{target} {source} {probability:.6g}\n")
