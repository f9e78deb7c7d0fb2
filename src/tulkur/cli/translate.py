"""The commands `translate`, `score` and `rescore`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from tulkur.cli.options import (
    FLAT,
    CorpusFiles,
    Input,
    Models,
    Output,
    get_explicit_options,
    list_model_inputs,
)
from tulkur.errors import TulkurError
from tulkur.settings import MULTIPLE_VALUES
from tulkur.text.settings import CorpusSettings, DocumentFormat, DocumentSettings
from tulkur.translation.remote.settings import (
    RemoteSettings,
    build_local_model_error,
    is_remote_address,
)
from tulkur.translation.settings import DecodingSettings, ModelSettings, RuntimeSettings

if TYPE_CHECKING:
    from tulkur.translation.translator import Translator

log = logging.getLogger(__name__)


def translate(
    *,
    model: Models = None,
    input: Input = "-",
    output: Output = "-",
    target_prefix: str | None = None,
    format: Literal["text"] | DocumentFormat | None = None,
    encoding: str | None = None,
    model_settings: Annotated[ModelSettings | None, FLAT] = None,
    decoding_settings: Annotated[DecodingSettings | None, FLAT] = None,
    document_settings: Annotated[DocumentSettings | None, FLAT] = None,
    remote_settings: Annotated[RemoteSettings | None, FLAT] = None,
) -> None:
    """Translate text line by line, or the text in a document, a resource file or a directory.

    Parameters
    ----------
    input
        Input file or directory. Default: standard input, where each line is translated as it
        arrives. For a directory, --output is one too, and only what changed is translated.
    target_prefix
        File with, for each input line, the words that its translation must start with.
    format
        Input format. text gives one output line per input line. paragraphs is plain text with
        paragraphs wrapped over several lines. Default: detected from the file's suffix. For a
        directory, it selects the files of that format.
    encoding
        Encoding of an input that is not UTF-8 and declares no encoding.
    """
    from tulkur.formats.document import detect_format
    from tulkur.translation.translator import Translator
    from tulkur.utils.lines import check_output_paths

    model_inputs = list_model_inputs(model, model_settings)
    prompt_path = remote_settings.remote_prompt if remote_settings else None
    check_output_paths([output], [input, target_prefix, prompt_path, *model_inputs])
    is_directory = input != "-" and Path(input).is_dir()
    if is_directory:
        from tulkur.translation.directories import check_directories

        check_directories(input, output)
    else:
        format = format or detect_format(input) or "text"
    is_plain_text = format == "text" and not is_directory
    document_options = get_explicit_options(document_settings)
    if is_plain_text and any(document_options.values()):
        raise TulkurError(
            "--retranslate, --review and --review-below require a PO or XLIFF file; see --format"
        )
    options = get_explicit_options(model_settings, decoding_settings, remote_settings)
    options.setdefault("glossary_encoding", encoding)
    translator = Translator(model or (), **options)
    if is_plain_text:
        with translator.open_resumable(output) as translator:
            _translate_lines(translator, input, output, target_prefix, encoding or "utf-8")
        return
    decoding = translator.decoding
    if decoding.n_best or decoding.alignment or decoding.word_scores or target_prefix:
        raise TulkurError(
            "document translation does not support --n-best, --alignment, --word-scores or "
            "--target-prefix; --format text reads the file line by line"
        )
    if not is_directory:
        assert format != "text"
        translator.translate_file(input, output, format, encoding, **document_options)
        return
    result = translator.translate_directory(input, output, format, encoding, **document_options)
    if result.failed:
        raise TulkurError(f"{len(result.failed)} of the files in {input} could not be translated")
    if not (result.translated or result.unchanged or result.kept):
        raise TulkurError(f"{input} has no file to translate")


def _translate_lines(
    translator: Translator,
    input_path: str,
    output_path: str,
    prefix_path: str | None,
    encoding: str,
) -> None:
    from tulkur.utils.lines import is_stream, read_lines, write_text
    from tulkur.utils.progress import track_progress

    is_live = is_stream(input_path)
    prefixes = read_lines(prefix_path, encoding) if prefix_path else None
    results = translator.stream(read_lines(input_path, encoding), prefixes=prefixes, live=is_live)
    results = track_progress(results, "Translating", output_path != "-")
    with write_text(output_path) as file:
        for line_index, translations in enumerate(results):
            if translator.decoding.n_best:
                file.writelines(f"{result.as_n_best(line_index)}\n" for result in translations)
            else:
                file.write(f"{translations[0].as_line()}\n")
            if is_live:
                file.flush()


def _require_local_models(models: list[str] | None, command_name: str) -> None:
    if any(map(is_remote_address, models or ())):
        raise build_local_model_error(command_name)


def score(
    files: CorpusFiles,
    /,
    *,
    model: Models = None,
    output: Output = "-",
    per_token: bool = False,
    corpus_settings: Annotated[CorpusSettings | None, FLAT] = None,
    model_settings: Annotated[ModelSettings | None, FLAT] = None,
) -> None:
    """Print log P(target | source) for each pair, and a blank line for a blank pair.

    A language model scores a plain text file, or the target side of a corpus.

    Parameters
    ----------
    per_token
        Print the log-probability of each token instead of their sum. The end token's is last.
    """
    from tulkur.formats.corpus import Corpus
    from tulkur.translation.translator import Translator
    from tulkur.utils.lines import check_output_paths, write_text
    from tulkur.utils.progress import track_progress

    _require_local_models(model, "score")
    check_output_paths([output], [*files, *list_model_inputs(model, model_settings)])
    translator = Translator(model or (), **get_explicit_options(model_settings))
    corpus = Corpus(files, corpus_settings, text="target" if translator.is_language_model else None)
    pairs = iter(corpus)
    with write_text(output) as file:
        for scores in track_progress(translator.token_scores(pairs), "Scoring", output != "-"):
            values = scores if per_token or not scores else [sum(scores)]
            file.write(" ".join(f"{value:.6f}" for value in values) + "\n")


def rescore(
    source: str,
    nbest: str,
    /,
    *,
    model: Models = None,
    output: Output = "-",
    weights: Annotated[list[float] | None, MULTIPLE_VALUES] = None,
    best: bool = False,
    ref: Annotated[list[str] | None, Parameter(negative=())] = None,
    metric: Literal["bleu", "chrf", "m2", "gleu"] = "bleu",
    encoding: str = "utf-8",
    runtime_settings: Annotated[RuntimeSettings | None, FLAT] = None,
) -> None:
    """Add each model's log-probability to n-best lists as a feature, and rerank the lists.

    Parameters
    ----------
    source
        Source text, one line per n-best list.
    nbest
        The n-best lists, as written by translate --n-best.
    weights
        One weight per feature of the lists, followed by one per model. Default: 1 for each.
    best
        Print only the text of the best translation of each source.
    ref
        Reference file to tune the weights on. The weights are printed to standard error.
    metric
        Metric that tuning with --ref maximizes.
    encoding
        Encoding of the input files.
    """
    from tulkur.checkpoints.model_files import list_model_files
    from tulkur.metrics.evaluate import create_metric
    from tulkur.metrics.settings import EvaluationSettings
    from tulkur.translation import rescoring
    from tulkur.translation.translator import Translator
    from tulkur.utils.lines import check_output_paths, get_display_name, read_lines, write_text

    _require_local_models(model, "rescore")
    check_output_paths([output], [source, nbest, *(ref or ()), *list_model_files(model)])
    if ref and weights:
        raise TulkurError("give --weights, or --ref to tune them, not both")
    sources = list(read_lines(source, encoding))
    n_best_lists = list(rescoring.read_n_best(read_lines(nbest, encoding), get_display_name(nbest)))
    if len(n_best_lists) != len(sources) or not n_best_lists:
        raise TulkurError(
            f"{source} has {len(sources)} lines, but {nbest} has {len(n_best_lists)} lists"
        )
    options = get_explicit_options(runtime_settings)
    for name in model or ():
        n_best_lists = rescoring.add_feature(n_best_lists, sources, Translator(name, **options))
    if ref:
        scorer = create_metric(metric, ref, sources, EvaluationSettings(encoding=encoding), [])
        weights = rescoring.tune_weights(n_best_lists, scorer)
        log.info("--weights %s", " ".join(f"{weight:g}" for weight in weights))
    with write_text(output) as file:
        for sentence_id, n_best in enumerate(n_best_lists):
            ranked = n_best.rank_candidates(weights or [1.0] * n_best.features.shape[1])
            lines = [ranked[0].text] if best else [entry.as_n_best(sentence_id) for entry in ranked]
            file.writelines(f"{line}\n" for line in lines)
