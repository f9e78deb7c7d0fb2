"""Reads and writes an aligner's directory: `aligner.json` and `aligner.safetensors`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tulkur.alignment.counts import Links, Statistics, build_table, get_entries
from tulkur.alignment.encoding import LEVEL_COUNT
from tulkur.alignment.hmm import JUMP_BUCKET_COUNT
from tulkur.errors import TulkurError
from tulkur.utils.files import atomic_write
from tulkur.utils.fingerprint import migrate_fingerprint
from tulkur.utils.manifest import Manifest, read_manifest, write_manifest
from tulkur.utils.transaction import (
    Move,
    hold_lock,
    open_staging_directory,
    recover_transaction,
    replace_paths,
)

FORMAT = "tulkur-aligner"
VERSION = 2  # version 1 had prose keys under `identity`
CONFIG_FILENAME = "aligner.json"
TENSORS_FILENAME = "aligner.safetensors"
FILENAMES = (TENSORS_FILENAME, CONFIG_FILENAME)


class AlignerState(NamedTuple):
    """Everything that a trained aligner stores."""

    statistics: Statistics
    pair_hashes: np.ndarray  # int64 [training pairs]
    links: Links  # each training pair's contribution to `statistics`
    vocabularies: list[list[str]]  # the source and the target words, for the lexicon
    metadata: dict[str, Any]  # "tokenized", and the "fingerprint" of the run that saved it


def write_state(state: AlignerState, directory: Path) -> None:
    """Save an aligner. An existing one in `directory` is replaced in a transaction."""
    journal_path = directory / ".aligner-transaction.json"
    if not (directory / CONFIG_FILENAME).exists() and not journal_path.exists():
        _write_files(state, directory)
        return
    with hold_lock(directory / ".aligner-lock", directory):
        recover_transaction(journal_path, [directory])
        with open_staging_directory(directory / ".partial-aligner", journal_path) as staging_path:
            _write_files(state, staging_path)
            moves = [Move(staging_path / name, directory / name) for name in FILENAMES]
            replace_paths(moves, [], journal_path)


def _write_files(state: AlignerState, directory: Path) -> None:
    """Write the manifest last: its presence shows that the tensors are complete."""
    statistics = state.statistics
    tensors = {
        "tokens": statistics.token_counts,
        "frequent": statistics.frequent_keys,
        "jumps": statistics.jump_probabilities,
        "starts": state.links.starts,
        "cells": state.links.cells,
        "fingerprints": state.pair_hashes,
    }
    for level, table in enumerate(statistics.tables):
        tensors[f"level-{level}"] = get_entries(table)
    directory.mkdir(parents=True, exist_ok=True)
    with atomic_write(directory / TENSORS_FILENAME) as partial_path:
        partial_path.write_bytes(save(tensors))
    fields = {"facts": state.metadata, "words": state.vocabularies}
    write_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION, fields, indent=None)


def _migrate_v1(manifest: Manifest) -> Manifest:
    if identity := manifest["facts"].pop("identity", None):
        manifest["facts"]["fingerprint"] = migrate_fingerprint(identity)
    return manifest


def read_state(directory: Path) -> AlignerState:
    """Load an aligner of any format version.

    Raises:
        TulkurError: If a file is missing or corrupt.
    """
    try:
        manifest = read_manifest(directory / CONFIG_FILENAME, FORMAT, VERSION, {1: _migrate_v1})
        tensors = load_file(directory / TENSORS_FILENAME)
        _check_shapes(tensors)
        statistics = Statistics(
            tables=tuple(build_table(tensors[f"level-{level}"]) for level in range(LEVEL_COUNT)),
            token_counts=tensors["tokens"],
            frequent_keys=tensors["frequent"],
            jump_probabilities=tensors["jumps"],
        )
        return AlignerState(
            statistics=statistics,
            pair_hashes=tensors["fingerprints"],
            links=Links(tensors["starts"], tensors["cells"]),
            vocabularies=manifest["words"],
            metadata=manifest["facts"],
        )
    except (OSError, ValueError, KeyError, SafetensorError, TulkurError) as error:
        raise TulkurError(
            f"cannot load the aligner {directory}: {error}. "
            "Expected a directory written by `tulkur align` or `Aligner.save`."
        ) from error


def _check_shapes(tensors: dict[str, np.ndarray]) -> None:
    """Raise `ValueError` for inconsistent shapes, since the kernels do not check bounds."""
    expected_shapes = {
        "jumps": (2, tensors["frequent"].shape[1] + 1, JUMP_BUCKET_COUNT),
        "starts": (len(tensors["fingerprints"]) + 1,),
        "cells": (int(tensors["starts"][-1]), 3),
    }
    for name, expected in expected_shapes.items():
        actual = tensors[name].shape
        if actual != expected:
            raise ValueError(
                f"{TENSORS_FILENAME}: tensor {name} has shape {actual}, expected {expected}"
            )
