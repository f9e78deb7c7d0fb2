"""The output directory of a resumable job, and `open_run`, the protocol that every job follows.

Results are at the top of the directory, and what resuming needs is in a state subdirectory, with
the manifest `run.json`. A run that replaces another works in `STATE/pending/`, which has the same
layout, and takes the other's place in one transaction when it is complete.
"""

import glob
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from tulkur.errors import TulkurError
from tulkur.utils.fingerprint import Fingerprint, StoredFingerprint, migrate_fingerprint
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import Manifest, read_manifest, write_manifest
from tulkur.utils.transaction import (
    Move,
    hold_lock,
    open_staging_directory,
    recover_transaction,
    remove_path,
    replace_paths,
)

log = logging.getLogger(__name__)


class RunDirectory:
    """A subclass declares one job's stored format.

    A run owns, and so may delete, only the top-level files that its manifest lists as `results`,
    and the entries of its subdirectories that `OWNED_NAMES` matches.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 2  # version 1 had prose keys under `identity`, and no `results`
    STATE_DIRECTORY: ClassVar[str]
    OWNED_NAMES: ClassVar[dict[str, str]]
    """For each subdirectory, a regular expression for the entries that the job writes in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = path / self.STATE_DIRECTORY
        self.manifest_path = self.state_directory / "run.json"
        self.marker_path = self.state_directory / self.FORMAT
        self.journal_path = self.state_directory / "transaction.json"

    @property
    def pending_run(self) -> Self:
        """The run that will replace this one. It need not exist."""
        return type(self)(self.state_directory / "pending")

    def read_manifest(self) -> Manifest:
        """Return the run's manifest, migrated to the current format version."""
        return read_manifest(self.manifest_path, self.FORMAT, self.VERSION, {1: self.migrate_v1})

    def read_manifest_or_empty(self) -> Manifest:
        """Return no fields for a manifest that is missing or unreadable."""
        try:
            return self.read_manifest()
        except TulkurError:
            return {}

    def write_manifest(self, manifest: Manifest) -> None:
        """Replace the run's manifest, adding the format name and version."""
        write_manifest(self.manifest_path, self.FORMAT, self.VERSION, manifest)

    def update_manifest(self, **fields: Any) -> None:
        """Set `fields` in the manifest. The file is rewritten only if a value changes."""
        manifest = self.read_manifest()
        if manifest | fields != manifest:
            self.write_manifest(manifest | fields)

    def migrate_v1(self, manifest: Manifest) -> Manifest:
        """Convert a version 1 manifest to version 2."""
        fingerprint = self.migrate_v1_fingerprint(manifest.pop("identity"))
        return manifest | {"fingerprint": fingerprint, "results": self.list_v1_results()}

    def migrate_v1_fingerprint(self, identity: dict[str, Any]) -> StoredFingerprint:
        """Convert the `identity` of a version 1 manifest to a fingerprint."""
        return migrate_fingerprint(identity)

    def list_v1_results(self) -> list[str]:
        """In version 1, the marker file listed the results."""
        names = self.marker_path.read_text("utf-8").splitlines()
        return [name for name in names if name not in self.OWNED_NAMES]

    def list_result_paths(self) -> list[Path]:
        """Return the manifest's result paths, ignoring names outside this directory."""
        names = self.read_manifest_or_empty().get("results", [])
        return [self.path / name for name in names if name == Path(name).name and name != ".."]

    def list_owned_paths(self) -> list[Path]:
        """Return the existing paths that this run wrote."""
        paths = [self.manifest_path, *self.list_result_paths()]
        for name, pattern in self.OWNED_NAMES.items():
            entries = sorted((self.path / name).glob("*"))
            paths += [path for path in entries if re.fullmatch(pattern, path.name)]
        return [path for path in paths if os.path.lexists(path)]

    def create_subdirectory(self, name: str) -> Path:
        """Create a subdirectory with a marker file, which tells it from one of the user's."""
        path = self.path / name
        path.mkdir(parents=True, exist_ok=True)
        if not (path / self.FORMAT).exists():
            (path / self.FORMAT).touch()
        return path

    @contextmanager
    def lock(self, inputs: Iterable[PathLike | None], results: Collection[str]) -> Iterator[None]:
        """Exclude other runs, and clean up after a killed one.

        Raises:
            TulkurError: If another run is active, if one of `inputs` or a subdirectory of the
                user's is where the job writes, or if the block raises `OSError`.
        """
        self._check_paths(inputs, results)
        try:
            self.create_subdirectory(self.STATE_DIRECTORY)
            with hold_lock(self.state_directory / "lock", self.path):
                self.pending_run._recover()
                self._recover()
                yield
        except OSError as error:
            raise TulkurError(
                f"the run in {self.path} failed: {error}. Earlier results and checkpoints are "
                "intact. Remove the cause, and run the same command again."
            ) from error

    def _check_paths(self, inputs: Iterable[PathLike | None], results: Collection[str]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise TulkurError(f"{self.path} is a file; --out names a directory")
        subdirectories = [self.path / name for name in {self.STATE_DIRECTORY, *self.OWNED_NAMES}]
        outputs = [*subdirectories, *(self.path / name for name in results)]
        resolved_outputs = {path.resolve() for path in [*outputs, *self.list_result_paths()]}
        for input_path in filter(None, inputs):
            resolved_input = Path(input_path).resolve()
            if resolved_outputs & {resolved_input, *resolved_input.parents}:
                raise TulkurError(
                    f"the input {input_path} would be overwritten; choose another --out"
                )
        for path in subdirectories:
            if path.is_file() or (any(path.glob("*")) and not (path / self.FORMAT).exists()):
                raise TulkurError(f"{path} is not from a Tulkur run; choose another --out")

    def _recover(self) -> None:
        recover_transaction(self.journal_path, [self.path, self.state_directory])
        partial_paths = list(self.state_directory.glob(".partial-*"))
        for path in self.list_result_paths():
            partial_paths += self.path.glob(f".partial-*-{glob.escape(path.name)}")
        for path in partial_paths:
            remove_path(path)

    def check_results(self, names: Iterable[str], overwrite: bool) -> None:
        """Refuse to replace a file that this run did not write.

        `overwrite` allows it only if no manifest tells the run's files from the user's.
        """
        owned_paths = self.list_result_paths()
        for path in (self.path / name for name in names):
            if path.is_dir() or (owned_paths and path not in owned_paths and os.path.lexists(path)):
                raise TulkurError(
                    f"{path} is not from a Tulkur run; move it, or choose another --out"
                )
            if not owned_paths and not overwrite and os.path.lexists(path):
                raise TulkurError(f"{path} exists. Choose another --out, or add --overwrite.")

    @contextmanager
    def stage_results(self) -> Iterator[Path]:
        """Yield an empty directory, whose files replace all of this run's results on success."""
        staging_path = self.state_directory / ".partial-results"
        with open_staging_directory(staging_path, self.journal_path):
            yield staging_path
            names = sorted(path.name for path in staging_path.iterdir())
            self.check_results(names, overwrite=False)
            moves = [Move(staging_path / name, self.path / name) for name in names]
            manifest = self.read_manifest()
            if sorted(manifest["results"]) != names:
                new_manifest_path = staging_path / self.manifest_path.name
                manifest["results"] = names
                write_manifest(new_manifest_path, self.FORMAT, self.VERSION, manifest)
                moves.append(Move(new_manifest_path, self.manifest_path))
            replace_paths(moves, self.list_result_paths(), self.journal_path)

    def replace_with(self, new_run: Self) -> None:
        """Move `new_run` here and delete this run, in one transaction."""
        results = [path.name for path in new_run.list_result_paths()]
        self.check_results(results, overwrite=True)
        new_paths = new_run.list_owned_paths()
        moves = [Move(path, self.path / path.relative_to(new_run.path)) for path in new_paths]
        for name in self.OWNED_NAMES:
            if (new_run.path / name).exists():
                self.create_subdirectory(name)
        removals = [*self.list_owned_paths(), *(self.path / name for name in results)]
        replace_paths(moves, removals, self.journal_path)
        shutil.rmtree(new_run.path, ignore_errors=True)

    def matches(self, fingerprint: Fingerprint) -> bool:
        """Return whether the directory holds a run whose stored fingerprint is unchanged."""
        stored = self.read_manifest_or_empty().get("fingerprint")
        return stored is not None and not fingerprint.find_changes(stored)


@contextmanager
def open_run[Run: RunDirectory](
    output: Run,
    fingerprint: Fingerprint,
    *,
    inputs: Iterable[PathLike | None],
    results: Collection[str],
    overwrite: bool,
    initialize: Callable[[Run], Manifest],
) -> Iterator[Run]:
    """Lock `output`, and yield the run to work in: the one to resume, or a new one.

    That is `output` itself, unless the run replaces an earlier one. Then it is the pending run,
    which replaces `output` when the block succeeds, and which the same command resumes otherwise.

    Args:
        inputs: Files and model directories that the job reads.
        results: Names of the top-level files that the job writes.
        initialize: Validates the inputs and prepares a new run, in a temporary directory. It
            returns the job's fields of the manifest, which may include a longer list of `results`.

    Raises:
        TulkurError: If `output` holds a different run, and `overwrite` is false.
    """
    with output.lock(inputs, results):
        run = _find_resumable_run(output, fingerprint, overwrite)
        if run:
            stored = run.read_manifest()["fingerprint"]
            run.update_manifest(fingerprint=fingerprint.merge_with_stored(stored))
        else:
            run = _create_run(output, fingerprint, results, overwrite, initialize)
        if run is not output:
            log.info("Working in %s; %s is replaced when this run ends.", run.path, output.path)
        elif output.pending_run.manifest_path.exists():
            log.info("%s holds an unfinished --overwrite run.", output.pending_run.path)
        yield run
        if run is output:
            run.update_manifest(resume_on_overwrite=False)
        else:
            output.replace_with(run)


def _find_resumable_run[Run: RunDirectory](
    output: Run, fingerprint: Fingerprint, overwrite: bool
) -> Run | None:
    may_resume_output = not overwrite or output.read_manifest_or_empty().get("resume_on_overwrite")
    if may_resume_output and output.matches(fingerprint):
        return output
    pending_run = output.pending_run
    if pending_run.matches(fingerprint):
        log.info("Resuming the run in %s. Delete that directory to restart it.", pending_run.path)
        return pending_run
    if output.manifest_path.exists() and not overwrite:
        changes = fingerprint.find_changes(output.read_manifest()["fingerprint"])
        raise TulkurError(
            f"{output.path} holds a different run: {'; '.join(changes.values())}. Repeat its "
            "command to resume it, choose another --out, or replace it with --overwrite."
        )
    return None


def _create_run[Run: RunDirectory](
    output: Run,
    fingerprint: Fingerprint,
    results: Collection[str],
    overwrite: bool,
    initialize: Callable[[Run], Manifest],
) -> Run:
    output.check_results(results, overwrite)
    earlier_results = [
        path for path in output.list_owned_paths() if path.parent != output.state_directory
    ]
    if earlier_results and not overwrite:  # whose manifest was deleted
        raise TulkurError(f"{earlier_results[0]} exists. Choose another --out, or add --overwrite.")
    staging_path = output.state_directory / ".partial-run"
    with open_staging_directory(staging_path, output.journal_path):
        new_run = type(output)(staging_path)
        new_run.create_subdirectory(new_run.STATE_DIRECTORY)
        manifest = {"results": sorted(results), **initialize(new_run)}
        output.check_results(manifest["results"], overwrite)
        new_paths = [output.manifest_path, *(output.path / name for name in manifest["results"])]
        has_earlier_run = bool(earlier_results) or any(map(os.path.lexists, new_paths))
        # The command that started a run resumes it, even if that command has --overwrite.
        manifest["resume_on_overwrite"] = overwrite and not has_earlier_run
        new_run.write_manifest({"fingerprint": fingerprint.to_json()} | manifest)
        if not has_earlier_run:
            output.replace_with(new_run)
            return output
        pending_run = output.pending_run
        replace_paths([Move(staging_path, pending_run.path)], [], output.journal_path)
        return pending_run
