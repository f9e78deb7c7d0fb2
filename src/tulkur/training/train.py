"""`train`: start a run in an output directory, or resume the one that is there."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from tulkur.checkpoints.digest import list_model_configs
from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import CorpusFiles
from tulkur.metrics.sentence import load_sentence_metric
from tulkur.ops.memory import release_unused_memory
from tulkur.options import TrainingOptions
from tulkur.training.checkpoint import delete_resume_state, read_final_state
from tulkur.training.corpora import open_corpora
from tulkur.training.distributed import DistributedContext
from tulkur.training.initial_model import load_pretrained_model
from tulkur.training.logger import import_summary_writer
from tulkur.training.prepare import compute_fingerprint, prepare_run, read_continued_optimizer
from tulkur.training.run_directory import LOG_FILENAME, MODEL_FILES, TrainingDirectory
from tulkur.training.settings import TrainingSettings, merge_config_file
from tulkur.training.trainer import Trainer
from tulkur.training.validation import MetricFunctions, load_validation_metric
from tulkur.utils.lines import PathLike
from tulkur.utils.manifest import Manifest
from tulkur.utils.run_directory import open_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a finished run."""

    model: Path
    """The output directory, which holds the best model."""
    updates: int
    """The number of updates in the whole run."""
    seconds: float
    """The duration of the whole run, including the time before each resume."""
    validation: dict[str, float]
    """The validation scores of the best model, by metric name."""
    kept_update: int | None = None
    """The update after which the best model was saved. None for a run of an earlier version."""


def train(
    corpus: CorpusFiles,
    out: PathLike,
    *,
    valid: CorpusFiles | None = None,
    corpora: Sequence[CorpusFiles] = (),
    valid_corpora: Sequence[CorpusFiles] = (),
    config: PathLike | None = None,
    start_time: float | None = None,
    **options: Unpack[TrainingOptions],
) -> TrainingResult:
    """Train a model in the directory `out`, or resume the run that is there.

    Args:
        corpus: The training corpus, as one file or a pair of line-aligned files.
        out: The directory for the best model, the log and the checkpoint.
        valid: The validation corpus. By default, pairs are held out from training.
        corpora: Additional training corpora, which may be in other languages.
        valid_corpora: Additional validation corpora, such as one for each language pair.
        config: A TOML or Marian YAML file of options. `options` take precedence.
        start_time: The `time.monotonic()` value at which the time budget started. Default: now.
        **options: The fields of `TrainingSettings`. `metric` and `risk` may also be functions
            that map translations and references to a score.
    """
    budget_start_time = start_time or time.monotonic()
    settings, functions = _parse_options(dict(options), config)
    output_directory = TrainingDirectory(Path(out))
    context = DistributedContext.from_settings(settings)
    if not context.is_main_process:
        return run_worker(output_directory.path, settings)
    functions = _load_metrics(settings, functions, context)
    pretrained_model = _load_pretrained_model(settings)
    validation_files = [valid, *valid_corpora] if valid else valid_corpora
    run_corpora = open_corpora([corpus, *corpora], validation_files, pretrained_model, settings)
    fingerprint = compute_fingerprint(run_corpora, pretrained_model, settings)
    corpus_entries = [*run_corpora.training, *run_corpora.validation]
    input_paths = [
        *(path for entry in corpus_entries for path in entry.corpus.paths),
        *(settings.data_weights or ()),
        *list_model_configs([settings.init, settings.vocabulary, settings.decoder_init]),
        settings.embeddings,
    ]

    def initialize_run(directory: TrainingDirectory) -> Manifest:
        hardware = context.estimate_hardware()
        manifest = prepare_run(directory, run_corpora, pretrained_model, settings, hardware)
        return manifest | {"results": [*directory.list_model_files(), LOG_FILENAME]}

    with open_run(
        output_directory,
        fingerprint,
        inputs=input_paths,
        results=[*MODEL_FILES, LOG_FILENAME],
        overwrite=settings.overwrite,
        initialize=initialize_run,
    ) as run_directory:
        pretrained_model = None  # the run directory has a copy, so free its memory
        if settings.init:
            release_unused_memory(context.device)
        _log_configuration(run_directory.read_manifest(), context)
        is_pending = run_directory is not output_directory
        result = _run_trainer(
            output_directory, is_pending, settings, context, functions, budget_start_time
        )
        if settings.drop_state or settings.init:  # the initial model is only a copy of `init`
            delete_resume_state(run_directory, keep_checkpoint=not settings.drop_state)
    log.info("The best model is in %s", output_directory.path)
    return result


def validate_training_settings(settings: TrainingSettings) -> None:
    """Raise the errors that `train` would raise before it reads a corpus."""
    _load_metrics(settings, MetricFunctions(), DistributedContext.from_settings(settings))
    _load_pretrained_model(settings)


def run_worker(output_directory: Path, settings: TrainingSettings) -> TrainingResult:
    """Train as a process of rank 1 or more. Rank 0 prepares the directory and writes to it."""
    logging.getLogger("tulkur").setLevel(logging.ERROR)
    return _run_trainer(
        TrainingDirectory(output_directory),
        is_pending=False,
        settings=settings,
        context=DistributedContext.from_settings(settings),
        functions=MetricFunctions(),
        start_time=time.monotonic(),
    )


def _parse_options(
    options: dict[str, Any], config_path: PathLike | None
) -> tuple[TrainingSettings, MetricFunctions]:
    """Return the settings, and the metrics that were passed as functions.

    Settings must be serializable, so they hold the name of each such function.
    """
    functions = {name: options[name] for name in ("metric", "risk") if callable(options.get(name))}
    for name, function in functions.items():
        options[name] = getattr(function, "__name__", "function")
    options = merge_config_file(options, config_path, TrainingSettings, "train")
    metric_functions = MetricFunctions(functions.get("metric"), functions.get("risk"))
    return TrainingSettings(**options), metric_functions


def _load_metrics(
    settings: TrainingSettings, functions: MetricFunctions, context: DistributedContext
) -> MetricFunctions:
    """Import the validation metric, and check that the risk metric and TensorBoard can load."""
    validation_function = functions.validation or load_validation_metric(settings.metric)
    if functions.risk and context.world_size > 1:
        raise TulkurError("with several processes, --risk must be a name such as module:function")
    if settings.risk:
        load_sentence_metric(functions.risk or settings.risk, "--risk")
    if settings.tensorboard:
        import_summary_writer()
    return MetricFunctions(validation_function, functions.risk)


def _load_pretrained_model(settings: TrainingSettings) -> Model | None:
    if settings.optimizer_state == "continue":
        read_continued_optimizer(settings)  # raises if that is impossible
    return load_pretrained_model(settings)


def _run_trainer(
    output_directory: TrainingDirectory,
    is_pending: bool,
    settings: TrainingSettings,
    context: DistributedContext,
    functions: MetricFunctions,
    start_time: float,
) -> TrainingResult:
    """Train in `output_directory`, or in its pending run if rank 0 passes `is_pending`."""
    with context.join_process_group(output_directory.path, settings):
        # This also waits until rank 0 has prepared the directory.
        (pending_count,) = context.all_reduce_scalars([int(is_pending)])
        run_directory = output_directory.pending_run if pending_count else output_directory
        state = read_final_state(run_directory)
        if state:
            log.info("This run has already finished.")
        else:
            trainer = Trainer(run_directory, settings, context, functions)
            try:
                context.barrier()  # rank 0 writes nothing until every rank has read the checkpoint
                state = trainer.run(start_time)
            finally:
                for shard in trainer.stream.shards:
                    shard.close()  # Windows cannot move or delete a mapped file
    return TrainingResult(
        output_directory.path,
        state.update,
        state.elapsed_seconds,
        state.best_scores,
        state.best_update,
    )


def _log_configuration(manifest: Manifest, context: DistributedContext) -> None:
    shape = "{encoder_layers}+{decoder_layers} layers, width {width}, {target_vocabulary:,} pieces"
    log.info("Network: %s", shape.format(**manifest["network"]))
    hyperparameters = (
        f"{name.replace('_', '-')} {value}"
        for name, value in manifest["recipe"].items()
        if value is not None
    )
    log.info("Recipe: %s", ", ".join(hyperparameters))
    log.info(
        "Device: %d x %s, %d threads, %s",
        context.world_size,
        context.device.type,
        context.threads,
        str(context.dtype).removeprefix("torch."),
    )
