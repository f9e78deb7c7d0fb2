"""Finds duplicate pairs in a corpus of any size, by partitioning their hashes into bucket files."""

import math
import mmap
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tulkur.filtering.noise.rules import PASSED, REASON_CODES
from tulkur.filtering.noise.score_store import RecordFile
from tulkur.utils.files import atomic_write

PAIRS_PER_BUCKET = 2_000_000
HASH_ENTRY = np.dtype([("letter_hash", "u8"), ("text_hash", "u8"), ("pair_index", "i8")])


def _find_first_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the first occurrence of each value in `hashes`."""
    _, first_indices = np.unique(hashes, return_index=True)
    is_first = np.zeros(len(hashes), bool)
    is_first[first_indices] = True
    return is_first


def _create_mapped_file(path: Path, size: int) -> mmap.mmap:
    """Fill `path` with `size` zeros and map it. Windows cannot rename it until that is closed."""
    with path.open("w+b") as file:
        # In a sparse file, a full disk would end the process with SIGBUS instead of an OSError.
        for start in range(0, size, PAIRS_PER_BUCKET):
            file.write(bytes(min(PAIRS_PER_BUCKET, size - start)))
        file.flush()
        return mmap.mmap(file.fileno(), size)


def _append_to_buckets(entries: np.ndarray, bucket_count: np.uint64, directory: Path) -> None:
    """Append each entry to the file of its letter hash, preserving the order within a file."""
    entries = entries[np.argsort(entries["letter_hash"] % bucket_count, kind="stable")]
    buckets = entries["letter_hash"] % bucket_count
    bucket_ends = buckets.searchsorted(np.arange(1, bucket_count, dtype="u8"))
    for bucket, bucket_entries in enumerate(np.split(entries, bucket_ends)):
        with (directory / str(bucket)).open("ab") as file:
            bucket_entries.tofile(file)


def write_reason_codes(rule_records: RecordFile, path: Path, keep_duplicates: bool) -> None:
    """Write one byte per pair: the code of the rule that it fails, or else of being a duplicate."""
    pair_count = len(rule_records)
    bucket_count = np.uint64(math.ceil(pair_count / PAIRS_PER_BUCKET))
    with (
        atomic_write(path) as partial_path,
        _create_mapped_file(partial_path, pair_count) as mapping,
        TemporaryDirectory(prefix=".partial-", dir=path.parent) as bucket_directory,
    ):

        def set_codes(pair_indices: np.ndarray | slice, codes: np.ndarray | int) -> None:
            np.frombuffer(mapping, np.uint8)[pair_indices] = codes  # a live view blocks closing

        def mark_duplicates(entries: np.ndarray) -> np.ndarray:
            """Set the codes of the duplicates, and return the first entry of each text hash."""
            has_new_letters = _find_first_occurrences(entries["letter_hash"])
            set_codes(entries["pair_index"][~has_new_letters], REASON_CODES["near duplicate"])
            has_new_text = _find_first_occurrences(entries["text_hash"])
            set_codes(entries["pair_index"][~has_new_text], REASON_CODES["duplicate"])
            return np.asarray(entries[has_new_text])

        for start in range(0, pair_count, PAIRS_PER_BUCKET):
            records = rule_records.read(start, PAIRS_PER_BUCKET)
            set_codes(slice(start, start + len(records)), records["reason_code"])
            if keep_duplicates:
                continue
            indices = np.flatnonzero(records["reason_code"] == PASSED)
            entries = np.rec.fromarrays(
                [records["letter_hash"][indices], records["text_hash"][indices], start + indices],
                HASH_ENTRY,
            )
            # Deduplicated here too, so that a million copies of one pair do not fill a bucket.
            _append_to_buckets(mark_duplicates(entries), bucket_count, Path(bucket_directory))
        for bucket_path in Path(bucket_directory).iterdir():
            mark_duplicates(np.fromfile(bucket_path, HASH_ENTRY))
        mapping.flush()
