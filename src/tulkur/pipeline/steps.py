"""A build's directory, in which a step runs again only if its fingerprint has changed.

A step that would replace earlier work runs in the pending directory, and so do the steps after it.
They replace the earlier steps together with the report, in one transaction at the end of the build.
"""

import logging
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tulkur.pipeline.step_results import StepResult
from tulkur.utils.fingerprint import Fingerprint, migrate_fingerprint
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import Manifest, write_manifest
from tulkur.utils.run_directory import RunDirectory
from tulkur.utils.transaction import Move, open_staging_directory, remove_path, replace_paths

log = logging.getLogger(__name__)
STEP_NAMES = ("filtered", "data", "backward", "back-translated", "model", "student", "evaluation")
PREVIOUS_DIRECTORY = "previous"
REPORT_FILENAME = "report.html"
StepRecord = dict[str, Any]  # "fingerprint" and, once the step has finished, "result" and "seconds"


class FinishedStep(NamedTuple):
    """A step that this build has run, or has found up to date."""

    result: StepResult
    seconds: float


class BuildDirectory(RunDirectory):
    """The output directory of `build`, with one subdirectory and one record for each step."""

    FORMAT = "tulkur-build"
    STATE_DIRECTORY = "building"
    OWNED_NAMES = dict.fromkeys([*STEP_NAMES, PREVIOUS_DIRECTORY], ".*")

    def migrate_v1(self, manifest: Manifest) -> Manifest:
        """Convert the fingerprint of each step, which version 1 stored under `facts`."""
        for record in manifest["steps"].values():
            record["fingerprint"] = migrate_fingerprint(
                record.pop("facts"), path_options={"--data-weights": "data_weights"}
            )
        return manifest | {"results": [REPORT_FILENAME]}

    def read_records(self) -> dict[str, StepRecord]:
        """Return the records of the steps whose directories exist."""
        records = self.read_manifest_or_empty().get("steps", {})
        return {
            name: record
            for name, record in records.items()
            if (self.path / name / self.FORMAT).exists()
        }

    def write_record(self, name: str, record: StepRecord | None) -> None:
        """Store the record of one step. None deletes it."""
        self.create_subdirectory(self.STATE_DIRECTORY)
        manifest: Manifest = {
            "results": [REPORT_FILENAME],
            "steps": {},
        } | self.read_manifest_or_empty()
        steps = dict(manifest["steps"])
        steps.pop(name, None)
        if record:
            steps[name] = record
        if steps != manifest["steps"]:
            self.write_manifest(manifest | {"steps": steps})

    def has_work(self, name: str) -> bool:
        """Return whether a step's directory holds more than empty marker files."""
        return any(path.is_file() and path.stat().st_size for path in (self.path / name).rglob("*"))


class BuildStepRunner:
    """Runs the steps of one build, and commits their results to `output`."""

    def __init__(self, output: BuildDirectory, overwrite: bool) -> None:
        self.output = output
        self.pending = output.pending_run
        self.overwrite = overwrite
        self.finished_steps: dict[str, FinishedStep] = {}
        self.rerun_steps: list[str] = []  # those that were not up to date
        self.pending_steps: list[str] = []
        self._records: dict[str, StepRecord] = {}

    def get_directory(self, name: str) -> Path:
        """Return the current directory of a step that has started."""
        run = self.pending if name in self.pending_steps else self.output
        return run.path / name

    def get_result[Result: StepResult](self, name: str, result_class: type[Result]) -> Result:
        """Return the result of a finished step."""
        return result_class.model_validate(self._records[name]["result"])

    def run_step[Result: StepResult](
        self,
        name: str,
        fingerprint: Fingerprint,
        function: Callable[[Path], Result],
        result_class: type[Result],
        selection_keys: Collection[str] = (),
    ) -> Result:
        """Return the stored result of a step, or call `function` with the step's directory.

        `function` resumes what an interrupted call left there. If only `selection_keys` have
        changed, it finds the subdirectories of the earlier call too.
        """
        stored = None if self.overwrite else self.output.read_records().get(name)
        changes = fingerprint.find_changes(stored["fingerprint"]) if stored else {}
        if stored and not changes:
            run = self.output
            record = stored
        else:
            run = self._choose_run(name)
            is_reusable = stored is not None and changes.keys() <= set(selection_keys)
            record = self._open_step(run, name, fingerprint, selection_keys, is_reusable)
        directory = run.path / name
        if run is self.pending:
            self.pending_steps.append(name)
        if "result" in record and run is self.output:
            log.info("%s: up to date", name)
        else:
            self.rerun_steps.append(name)
            reason = "; ".join(changes.values()) or ("resuming" if record else "starting")
            log.info("%s: %s (in %s)", name, reason, directory)
        record = record | {"fingerprint": fingerprint.to_json()}
        if "result" not in record:
            run.write_record(name, record)
            start_time = time.monotonic()
            record["result"] = function(run.create_subdirectory(name)).model_dump()
            record["seconds"] = time.monotonic() - start_time
            run.write_record(name, record)
        self._records[name] = record
        result = self.get_result(name, result_class)
        self.finished_steps[name] = FinishedStep(result, record["seconds"])
        return result

    def _choose_run(self, name: str) -> BuildDirectory:
        if self.pending_steps or self.output.has_work(name) or name in self.pending.read_records():
            return self.pending
        return self.output

    def _open_step(
        self,
        run: BuildDirectory,
        name: str,
        fingerprint: Fingerprint,
        selection_keys: Collection[str],
        is_output_reusable: bool,
    ) -> StepRecord:
        """Return the step's record in `run` if it matches. Otherwise reset its directory."""
        if record := run.read_records().get(name):
            changes = fingerprint.find_changes(record["fingerprint"])
            if not changes and run is self.pending:
                return record
            if changes and changes.keys() <= set(selection_keys):
                return {}
        run.write_record(name, None)
        if run is self.pending:
            remove_path(run.path / name)
        directory = run.create_subdirectory(name)
        if is_output_reusable and run is self.pending:
            for path in (self.output.path / name).iterdir():
                if path.is_dir():
                    shutil.copytree(path, directory / path.name)
        return {}

    def commit(self, write_report: Callable[[Path], None]) -> None:
        """Move the pending steps and a new report into the output directory."""
        output = self.output
        old_records = output.read_records()
        moves = []  # all old directories are moved out before the first new one is moved in
        for name in self.pending_steps:
            previous_path = output.path / PREVIOUS_DIRECTORY / name
            is_unfinished = name in old_records and "result" not in old_records[name]
            if output.has_work(name) and not (is_unfinished and previous_path.exists()):
                output.create_subdirectory(PREVIOUS_DIRECTORY)
                moves.append(Move(output.path / name, previous_path))
        moves += [Move(self.get_directory(name), output.path / name) for name in self.pending_steps]
        staging_path = output.state_directory / ".partial-results"
        with open_staging_directory(staging_path, output.journal_path):
            write_report(staging_path / REPORT_FILENAME)
            manifest = {"results": [REPORT_FILENAME], "steps": old_records | self._records}
            write_manifest(staging_path / "run.json", output.FORMAT, output.VERSION, manifest)
            moves.append(Move(staging_path / REPORT_FILENAME, output.path / REPORT_FILENAME))
            moves.append(Move(staging_path / "run.json", output.manifest_path))
            replace_paths(moves, [], output.journal_path)
        if self.pending_steps:
            shutil.rmtree(self.pending.path, ignore_errors=True)


@contextmanager
def open_build(
    output: BuildDirectory, inputs: Iterable[PathLike | None], overwrite: bool
) -> Iterator[BuildStepRunner]:
    """Lock `output` and yield its runner. This is `open_run` with a fingerprint for each step."""
    with output.lock(inputs, [REPORT_FILENAME]):
        output.check_results([REPORT_FILENAME], overwrite or output.manifest_path.exists())
        if not output.manifest_path.exists():
            manifest = {"results": [REPORT_FILENAME], "steps": {}, "resume_on_overwrite": overwrite}
            output.write_manifest(manifest)
        manifest = output.read_manifest_or_empty() if overwrite else output.read_manifest()
        yield BuildStepRunner(output, overwrite and not manifest.get("resume_on_overwrite"))
