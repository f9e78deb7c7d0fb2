"""Aligns a corpus from files to files, and resumes an interrupted run.

The links, the lexicon and the saved aligner replace earlier ones together, in one transaction.
Until then they are hidden files beside their targets.
"""

import glob
import hashlib
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Literal

from tulkur.alignment.aligner import ENCODER_OPTIONS, TRAINING_OPTIONS, Aligner, Alignment
from tulkur.alignment.settings import AlignmentSettings
from tulkur.alignment.storage import CONFIG_FILENAME, FILENAMES, TENSORS_FILENAME
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.utils.fingerprint import Fingerprint, hash_files
from tulkur.utils.lines import PathLike, check_output_paths, is_stream, write_text
from tulkur.utils.progress import track_progress
from tulkur.utils.transaction import (
    Move,
    hold_lock,
    recover_transaction,
    remove_path,
    replace_paths,
)

log = logging.getLogger(__name__)
OutputStyle = Literal["links", "probabilities", "json"]
DECODING_OPTIONS = {"symmetrize", "link_threshold", "threads", *ENCODER_OPTIONS}
PENDING_DIRECTORY = ".pending-aligner"  # holds an aligner until it replaces the saved one


def align_files(
    files: list[str],
    output: str,
    settings: AlignmentSettings,
    *,
    model: Path | None,
    save: Path | None,
    lexicon: Path | None,
    style: OutputStyle,
    overwrite: bool,
) -> None:
    """Align the corpus in `files`, and write one line of links for each pair to `output`.

    Args:
        model: The directory of a saved aligner to use. If None, train one on the corpus.
        save: The directory to save the trained aligner in. A matching one there is reused.
        lexicon: The path of a TSV file for the lexical table.
        style: The format of an output line.
        overwrite: Replace a different aligner in `save`.
    """
    if model and save:
        raise TulkurError(
            "--model and --save cannot be combined: the first loads an aligner, and the second "
            "trains one"
        )
    outputs: list[PathLike | None] = [output, lexicon]
    inputs: list[PathLike | None] = [*files, settings.dictionary]
    if settings.encoder:
        from tulkur.checkpoints.model_files import list_model_files

        inputs += list_model_files([settings.encoder])
    if save and (overwrite or not (save / CONFIG_FILENAME).exists()):
        outputs += [save / name for name in FILENAMES]
    elif directory := model or save:
        inputs += [directory / name for name in FILENAMES if (directory / name).exists()]
    check_output_paths(outputs, inputs)
    corpus = Corpus(files, settings)
    if next(iter(corpus), None) is None and (save or corpus.reader.skipped):
        raise TulkurError(
            f"{corpus.name} has no pair with text on both sides{corpus.describe_skipped()}"
        )
    if corpus.is_fast_align and settings.tokenized is None:
        settings = settings.replace(tokenized=True)
    hashes = {"corpus": hash_files(corpus.paths), "dictionary": hash_files([settings.dictionary])}
    fingerprint = Fingerprint.from_settings(settings, DECODING_OPTIONS | {"dictionary"}, hashes)

    with _lock_outputs(outputs, save) as transaction:
        if model:
            aligner = Aligner.load(model, **settings.model_dump(exclude_unset=True))
        elif save:
            aligner = _load_or_fit_aligner(
                corpus, settings, fingerprint, save, overwrite, transaction
            )
        else:
            aligner = Aligner.fit(corpus, **dict(settings))
        encoder = aligner.encoder
        if lexicon:
            with write_text(transaction.stage_file(lexicon)) as file:
                _write_lexicon(aligner, file)
        if is_stream(output):
            transaction.commit()  # first, since the reader may close the pipe early
            with write_text(output) as file:
                shows_progress = encoder is not None and not file.isatty()
                alignments = track_progress(aligner.align(corpus), "Aligning", shows_progress)
                _write_alignments(alignments, style, file)
            return
        decoding_options: list[object] = [settings.symmetrize, settings.link_threshold, style]
        if encoder:
            decoding_options += [
                encoder.digest,
                encoder.layer,
                settings.encoder_prefix,
                settings.precision,
            ]
        model_hash = hash_files([model and model / TENSORS_FILENAME])
        run_hash = _hash_text(json.dumps([fingerprint.to_json(), decoding_options, model_hash]))
        progress_path = _get_hidden_path(Path(output), f"progress-{run_hash}")
        line_count = _truncate_to_complete_lines(progress_path)
        if line_count:
            log.info("Resuming after pair %s.", f"{line_count:,}")
        with progress_path.open("a+", encoding="utf-8", newline="\n") as progress_file:
            alignments = aligner.align(islice(corpus, line_count, None))
            alignments = track_progress(alignments, "Aligning", encoder is not None)
            _write_alignments(alignments, style, progress_file)
            progress_file.seek(0)
            with write_text(transaction.stage_file(output)) as file:
                shutil.copyfileobj(progress_file, file)
        pattern = f"{glob.escape(_get_hidden_path(Path(output), 'progress-').name)}*"
        transaction.commit(removals=list(progress_path.parent.glob(pattern)))


class _OutputTransaction:
    """Collects new files, and moves them to their targets together."""

    def __init__(self, journal_path: Path | None) -> None:
        self.journal_path = journal_path  # None if every output is a stream
        self.moves: list[Move] = []
        self.staged_paths: list[Path] = []

    def stage_file(self, target: PathLike) -> PathLike:
        """Return the path to write in place of `target`. It has the same suffix."""
        if is_stream(target):
            return target
        staged_path = _get_hidden_path(Path(target), f"new{Path(target).resolve().suffix}")
        self.moves.append(Move(staged_path, Path(target).resolve()))
        self.staged_paths.append(staged_path)
        return staged_path

    def commit(self, removals: Sequence[Path] = ()) -> None:
        """Move the staged files to their targets and delete `removals`, in one transaction."""
        if self.journal_path and self.moves:
            replace_paths(self.moves, removals, self.journal_path)


@contextmanager
def _lock_outputs(
    outputs: Sequence[PathLike | None], aligner_directory: Path | None
) -> Iterator[_OutputTransaction]:
    """Exclude other runs from `outputs`, and undo a replacement that a kill interrupted."""
    targets = [Path(path) for path in outputs if path and not is_stream(path)]
    if aligner_directory:
        aligner_directory.mkdir(parents=True, exist_ok=True)
    for path in filter(None, outputs):
        if Path(path).is_dir():
            raise TulkurError(f"cannot write {path}: it is a directory")
        if not Path(path).parent.is_dir():
            raise TulkurError(f"cannot write {path}: its directory does not exist")
    journal_path = _get_hidden_path(targets[0], "journal.json") if targets else None
    transaction = _OutputTransaction(journal_path)
    with ExitStack() as stack:
        for target in targets:
            stack.enter_context(hold_lock(_get_hidden_path(target, "lock"), target))
        if journal_path:
            directories = [target.resolve().parent for target in targets]
            recover_transaction(journal_path, [*directories, *filter(None, [aligner_directory])])
        try:
            yield transaction
        finally:
            with suppress(OSError):
                if journal_path and not journal_path.exists():  # otherwise a rollback needs them
                    for path in transaction.staged_paths:
                        remove_path(path)
                if aligner_directory:
                    (aligner_directory / PENDING_DIRECTORY).rmdir()  # only if it is empty


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def _get_hidden_path(target: Path, suffix: str) -> Path:
    """Return a path beside `target` that is the same for every spelling of it."""
    target = target.resolve()
    return target.with_name(f".{target.name[:30]}.{_hash_text(target.name)}.{suffix}")


def _load_or_fit_aligner(
    corpus: Corpus,
    settings: AlignmentSettings,
    fingerprint: Fingerprint,
    directory: Path,
    overwrite: bool,
    transaction: _OutputTransaction,
) -> Aligner:
    """Return the aligner for `--save directory`. One that replaces another joins `transaction`."""

    def load_and_compare(path: Path) -> tuple[Aligner, list[str]]:
        aligner = Aligner.load(path, **settings.model_dump(exclude=set(TRAINING_OPTIONS)))
        stored = aligner.state.metadata.get("fingerprint", {"options": {}, "inputs": {}})
        return aligner, list(fingerprint.find_changes(stored).values())

    if (directory / CONFIG_FILENAME).exists():
        if not overwrite:
            aligner, changes = load_and_compare(directory)
            if changes:
                raise TulkurError(
                    f"{directory} contains a different aligner: {'; '.join(changes)}. "
                    "Load it with --model, or replace it with --overwrite."
                )
            return aligner
        pending_directory = directory / PENDING_DIRECTORY
        transaction.moves += [
            Move(pending_directory / name, directory / name) for name in FILENAMES
        ]
        with suppress(TulkurError):  # the pending aligner is missing or incomplete
            aligner, changes = load_and_compare(pending_directory)
            if not changes:
                return aligner
        remove_path(pending_directory)
        directory = pending_directory
    aligner = Aligner.fit(corpus, **dict(settings))
    aligner.state.metadata["fingerprint"] = fingerprint.to_json()
    aligner.save(directory)
    return aligner


def _write_lexicon(aligner: Aligner, file: IO[str]) -> None:
    file.write("source\ttarget\ttarget_given_source\tsource_given_target\tlinks\n")
    for source, target, *values in aligner.lexicon():
        if source[0].isalnum() and target[0].isalnum():  # a spreadsheet interprets = and "
            file.write("\t".join([source, target, *(f"{value:.4g}" for value in values)]) + "\n")


def _write_alignments(alignments: Iterable[Alignment], style: OutputStyle, file: IO[str]) -> None:
    for alignment in alignments:
        file.write(f"{_format_alignment(alignment, style)}\n")


def _format_alignment(alignment: Alignment, style: OutputStyle) -> str:
    if style == "links":
        return str(alignment)
    probabilities = [round(probability, 3) for probability in alignment.probabilities]
    if style == "json":
        record = alignment._asdict() | {"probabilities": probabilities}
        return json.dumps(record, ensure_ascii=False)
    links = zip(alignment.links, probabilities, strict=True)
    return " ".join(f"{i}-{j}:{probability}" for (i, j), probability in links)


def _truncate_to_complete_lines(path: Path) -> int:
    """Create `path` or drop its unterminated last line. Return the number of lines."""
    line_count = 0
    size = 0
    with path.open("ab+") as file:
        file.seek(0)
        for line in file:
            if line.endswith(b"\n"):
                line_count += 1
                size += len(line)
        file.truncate(size)
    return line_count
