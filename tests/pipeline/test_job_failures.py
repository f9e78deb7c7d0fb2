"""Every job keeps its earlier results through a failure at any file operation."""

import builtins
import errno
import io
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from output_directories import read_results

import tulkur
from tulkur.alignment.corpus import align_files
from tulkur.alignment.settings import AlignmentSettings
from tulkur.correction.train import CorrectorDirectory
from tulkur.filtering.literalness.prune import PruningDirectory
from tulkur.filtering.noise.filter import FilterDirectory
from tulkur.pipeline.distill import DistillingDirectory
from tulkur.pipeline.evaluation import SystemEvaluation
from tulkur.pipeline.steps import BuildDirectory
from tulkur.training.run_directory import TrainingDirectory

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = FIXTURES / "68caa64/run"
TRAINING = {"init": MODEL, "updates": 1, "batch_tokens": 32, "precision": "float32", "threads": 1}
TIMED_FILES = re.compile(r"log\.jsonl|run\.json|checkpoint|comparison|^report\.html")


def run_train(corpus, directory, variant, overwrite):
    options = {"seed": variant * overwrite, "metric": "cross-entropy", **TRAINING}
    tulkur.train(corpus, directory, overwrite=overwrite, **options)


def run_train_corrector(corpus, directory, variant, overwrite):
    options = {"lang": "xx", "speller": "none", "seed": variant * overwrite, **TRAINING}
    options |= {"annotated": corpus, "valid": corpus, "synthetic_share": 0}
    tulkur.train_corrector(directory, overwrite=overwrite, **options)


def run_filter(corpus, directory, variant, overwrite):
    options = {"fast": True, "skip": ["language"], "keep": (0.5, 0.2)[variant], "threads": 1}
    tulkur.filter_corpus(corpus, directory, overwrite=overwrite, **options)


def run_prune(corpus, directory, variant, overwrite):
    tulkur.prune_corpus(corpus, directory, keep=(0.5, 0.2)[variant], overwrite=overwrite, threads=1)


def run_distill(corpus, directory, variant, overwrite):
    options = {"lessons": 0, "seed": variant * overwrite, **TRAINING}
    tulkur.distill(corpus, MODEL, directory, overwrite=overwrite, **options)


def run_build(corpus, directory, variant, overwrite):
    options = {"init": MODEL, "updates": 1, "threads": 1, "overwrite": overwrite}
    options["filter"] = {"skip": ["language"], "keep": (0.9, 0.8)[variant]}
    options["train"] = {"batch_tokens": 32, "precision": "float32", "metric": "cross-entropy"}
    tulkur.build(corpus, directory, **options)


def run_align(corpus, directory, variant, overwrite):
    directory.mkdir(exist_ok=True)
    align_files(
        list(map(str, corpus)),
        str(directory / "links.txt"),
        AlignmentSettings(sample=10 if variant and overwrite else 20, threads=1),
        model=None,
        save=directory / "aligner",
        lexicon=directory / "lexicon.tsv",
        style=("links", "probabilities")[variant],
        overwrite=overwrite,
    )


class Job(NamedTuple):
    run: Callable  # variant 0 gives the earlier results, and variant 1 the new ones
    directory_class: type | None


JOBS = {
    "train": Job(run_train, TrainingDirectory),
    "train-corrector": Job(run_train_corrector, CorrectorDirectory),
    "filter": Job(run_filter, FilterDirectory),
    "prune": Job(run_prune, PruningDirectory),
    "distill": Job(run_distill, DistillingDirectory),
    "build": Job(run_build, BuildDirectory),
    "align": Job(run_align, None),
}


@pytest.fixture(scope="module", autouse=True)
def skip_evaluation():
    """Tuning and scoring write no file, and would take most of each attempt's time."""

    def tune_config(_, config, _seed_paths):
        return replace(
            config, results=dict.fromkeys(("m2", "precision", "recall", "clean_changed"), 1)
        )

    def evaluate_system(name, *_, **__):
        return SystemEvaluation(name, 0, 0, 0, 0), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tulkur.correction.tuning.Tuner.tune_config", tune_config)
        patch.setattr("tulkur.pipeline.distill.evaluate_system", evaluate_system)
        yield


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    for name in ("train.xx", "train.yy"):
        lines = (FIXTURES / "inputs" / name).read_text().splitlines(keepends=True)
        (directory / name).write_text("".join(lines[:20]))
    return [directory / "train.xx", directory / "train.yy"]


@pytest.fixture(scope="module", params=JOBS)
def finished_job(request, corpus, tmp_path_factory):
    """A job, and a directory with its earlier results and a file of the user's."""
    job = JOBS[request.param]
    directory = tmp_path_factory.mktemp("finished") / "out"
    job.run(corpus, directory, 0, False)
    (directory / "source.json").write_text("the user's file")
    return job, directory


def drop_timed_files(results):
    return {name: None if TIMED_FILES.search(name) else data for name, data in results.items()}


def restore_directory(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


@contextmanager
def intercept_file_operations(directory, callback):
    """Call `callback(operation, path)` before each operation that writes below `directory`."""
    latest_path = [""]

    def wrap(operation, function, is_write=lambda *_, **__: True):
        def wrapper(path, *arguments, **keywords):
            if operation == "fsync":
                callback(operation, latest_path[0])
            elif not isinstance(path, int) and is_write(*arguments, **keywords):
                is_relative = keywords.get("dir_fd") is not None  # as in shutil.rmtree
                if is_relative or os.fspath(path).startswith(str(directory)):
                    latest_path[0] = os.fspath(path)
                    callback(operation, latest_path[0])
            return function(path, *arguments, **keywords)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)  # only to save time
        for name in ("replace", "rename", "unlink", "mkdir", "rmdir", "truncate", "fsync", "chmod"):
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        patch.setattr(
            os, "open", wrap("create", os.open, lambda flags, *_, **__: flags & os.O_CREAT)
        )
        wrapped_open = wrap("open", io.open, lambda mode="r", *_, **__: set(mode) & set("wax+"))
        patch.setattr(io, "open", wrapped_open)
        patch.setattr(builtins, "open", wrapped_open)
        yield


class FailureInjector:
    """Fails each operation once, over repeated attempts.

    A job survives most failures of cleanup operations, so one attempt may get several of those.
    Any other failure is the attempt's last.
    """

    def __init__(self):
        self.failed_operations = set()

    def start_attempt(self):
        self.occurrences = Counter()
        self.has_failed = False
        self.is_armed = True

    def __call__(self, operation, path):
        if operation == "mkdir" and Path(path).is_dir():
            return
        path = re.sub(r"partial-[0-9a-z_]{8}\b|probe.*", "", path)  # drop random names
        self.occurrences[operation, path] += 1
        key = (operation, path, self.occurrences[operation, path])
        if self.is_armed and key not in self.failed_operations:
            self.failed_operations.add(key)
            self.has_failed = True
            self.is_armed = operation in ("unlink", "rmdir", "chmod")
            raise OSError(errno.ENOSPC, "No space left on device", path)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_failure_at_each_file_operation_keeps_the_earlier_results(
    finished_job, corpus, tmp_path, overwrite
):
    """Each attempt repeats the command, so this also tests resuming after every failure."""
    job, finished_directory = finished_job
    directory = tmp_path / "out"
    restore_directory(finished_directory, directory)
    earlier_results = read_results(directory)
    job.run(corpus, directory, 1, overwrite)
    expected_results = drop_timed_files(read_results(directory))
    assert expected_results["source.json"] == b"the user's file"
    if overwrite:
        assert expected_results != drop_timed_files(earlier_results)

    restore_directory(finished_directory, directory)
    injector = FailureInjector()
    while True:
        injector.start_attempt()
        try:
            with intercept_file_operations(directory, injector):
                job.run(corpus, directory, 1, overwrite)
        except (tulkur.TulkurError, OSError) as error:
            assert "No space left" in str(error)
            assert read_results(directory) == earlier_results, error
            continue
        assert drop_timed_files(read_results(directory)) == expected_results
        if not injector.has_failed:
            break
        restore_directory(finished_directory, directory)  # the job survived this failure
    assert len(injector.failed_operations) > (20 if overwrite else 2)


def test_a_run_owns_all_that_it_writes(finished_job):
    """An entry that `OWNED_NAMES` lacks would be lost or left stale by a replacement."""
    job, directory = finished_job
    if job.directory_class in (None, BuildDirectory):
        pytest.skip("it replaces named files or whole directories")
    owned_paths = set(job.directory_class(directory).list_owned_paths())
    paths = [directory / name for name in read_results(directory)]
    unowned_paths = [path for path in paths if not owned_paths & {path, *path.parents}]
    assert unowned_paths == [directory / "source.json"]


def test_a_kill_during_the_replacement_is_rolled_back(finished_job, corpus, tmp_path):
    """A copy of the directory before each rename of the replacement stands for a kill there."""
    job, finished_directory = finished_job
    directory = tmp_path / "out"
    restore_directory(finished_directory, directory)
    earlier_results = read_results(directory)
    copies = []

    def copy_directory(operation, _):
        journals = [*directory.glob("*/transaction.json"), *directory.glob(".*.journal.json")]
        if operation == "replace" and journals:
            copies.append(shutil.copytree(directory, tmp_path / f"copy-{len(copies)}"))

    with intercept_file_operations(directory, copy_directory):
        job.run(corpus, directory, 1, True)
    new_results = read_results(directory)
    assert len(copies) > 5
    for copy in copies:
        results = read_results(copy).items()
        moved_results = {name: data for name, data in results if not name.startswith("previous/")}
        assert moved_results.items() <= earlier_results.items() or results <= new_results.items()
        if job.directory_class:
            with job.directory_class(copy).lock([], []):
                assert read_results(copy) == earlier_results
        else:
            job.run(corpus, copy, 0, False)
            assert read_results(copy) == earlier_results
    job.run(corpus, copies[-2], 1, True)
    assert drop_timed_files(read_results(copies[-2])) == drop_timed_files(new_results)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_no_open_or_mapped_file_is_renamed_or_deleted(finished_job, corpus, tmp_path):
    """Windows refuses both, also for a directory that holds such a file."""
    job, finished_directory = finished_job
    directory = tmp_path / "out"
    restore_directory(finished_directory, directory)
    violations = []
    checked_paths = []

    def check_path(operation, path):
        if operation not in ("replace", "rename", "unlink") or re.search("lock$|probe", path):
            return
        busy_paths = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                busy_paths.append(str(link.readlink()))
        checked_paths.append(path)
        violations.extend(busy for busy in busy_paths if f"{busy}/".startswith(f"{path}/"))

    with intercept_file_operations(directory, check_path):
        job.run(corpus, directory, 1, True)
    assert checked_paths and violations == []
    assert list(directory.rglob(".*")) == []
