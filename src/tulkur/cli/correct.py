"""The commands `correct`, `train-corrector`, `confusions` and `noise`."""

from itertools import islice
from pathlib import Path
from random import Random
from typing import Annotated, Literal

from cyclopts import Parameter

from tulkur.cli.options import (
    FLAT,
    MODEL_FLAG,
    Corpora,
    CorpusOption,
    Input,
    Output,
    get_explicit_options,
    list_dictionary_files,
)
from tulkur.correction.settings import (
    ConfusionSettings,
    CorrectedFormat,
    CorrectionSettings,
    CorrectorTrainingSettings,
    Format,
)
from tulkur.settings import count_available_cores
from tulkur.text.settings import NoiseSettings

# With --confusions, word counts only supply an alphabet and words to insert, so a sample will do.
WORD_COUNT_SAMPLE_LINES = 100_000


def correct(
    *,
    model: Annotated[list[str] | None, MODEL_FLAG, Parameter(negative=())] = None,
    input: Input = "-",
    output: Output = "-",
    format: Format = "text",
    input_format: Literal["text"] | CorrectedFormat | None = None,
    encoding: str = "utf-8",
    settings: Annotated[CorrectionSettings | None, FLAT] = None,
) -> None:
    """Correct the grammar and spelling of a text, and leave every other character unchanged.

    Parameters
    ----------
    model
        Corrector directory, from train-corrector. Repeat it for an ensemble.
    input
        Plain text, or a Markdown, HTML, subtitle, DOCX or PPTX file. Default: standard input.
    format
        Output format. diff marks the edits, in color on a terminal. json gives the span, type
        and confidence of each edit.
    input_format
        Input format. Default: detected from the file's suffix.
    encoding
        Encoding of the input. The output is UTF-8, except that a document keeps its encoding.
    """
    from tulkur.checkpoints.model_files import list_model_files
    from tulkur.correction.corrector import Corrector
    from tulkur.correction.files import correct_file
    from tulkur.utils.lines import check_output_paths

    check_output_paths([output], [input, *list_model_files(model)])
    corrector = Corrector(model or (), **get_explicit_options(settings))
    correct_file(corrector, input, output, input_format, format, encoding)


def train_corrector(
    *,
    out: Path,
    text: str | None = None,
    annotated: Corpora = None,
    valid: CorpusOption = None,
    config: Path | None = None,
    settings: Annotated[CorrectorTrainingSettings | None, FLAT] = None,
) -> None:
    """Train a grammar corrector. Running the same command again resumes it.

    Parameters
    ----------
    out
        Output directory for the corrector.
    text
        Clean text to add synthetic errors to, one sentence per line.
    annotated
        Real errors: an M2 file, or a corpus of incorrect and corrected sentences. Repeat it for
        more.
    valid
        Annotated corpus for validation and tuning. Default: held-out sentences.
    config
        TOML file of options named like these flags. Flags override it.
    """
    from tulkur.correction.train import train_corrector as train_model

    options = get_explicit_options(settings)
    train_model(out, text=text, corpora=annotated or (), valid=valid, config=config, **options)


def confusions(
    text: str,
    /,
    *,
    output: Output = "-",
    encoding: str = "utf-8",
    settings: Annotated[ConfusionSettings | None, FLAT] = None,
) -> None:
    """Print each frequent word of a text with the words that it may be confused with.

    Parameters
    ----------
    text
        Clean text, one sentence per line.
    encoding
        Encoding of the text.
    """
    from tulkur.correction.confusions import build_confusion_sets, write_confusions
    from tulkur.correction.plain_text import TokenizedText
    from tulkur.text.noise import count_words
    from tulkur.utils.lines import check_output_paths

    settings = settings or ConfusionSettings()
    check_output_paths([output], [text, *list_dictionary_files(settings.dictionary)])
    clean_text = TokenizedText.from_text_file(text, encoding, settings)
    word_counts = count_words(clean_text.iter_targets())
    confusion_sets = build_confusion_sets(
        word_counts, clean_text.language, settings, count_available_cores()
    )
    write_confusions(confusion_sets, output)


def noise(
    text: str,
    /,
    *,
    confusions: Path | None = None,
    output: Output = "-",
    seed: int = 1,
    pairs: bool = False,
    encoding: str = "utf-8",
    noise_settings: Annotated[NoiseSettings | None, FLAT] = None,
    confusion_settings: Annotated[ConfusionSettings | None, FLAT] = None,
) -> None:
    """Print each line of a clean text as tokens with synthetic errors.

    Parameters
    ----------
    text
        Clean text, one sentence per line.
    confusions
        Confusion sets written by tulkur confusions. Default: generated from the text.
    seed
        Random seed. The same seed gives the same errors.
    pairs
        After each line, print a tab and the clean tokens.
    encoding
        Encoding of the text.
    """
    from tulkur.correction.confusions import build_confusion_sets, read_confusions
    from tulkur.correction.plain_text import TokenizedText
    from tulkur.text.noise import ErrorGenerator, NoiseModel, count_words
    from tulkur.utils.lines import check_output_paths, write_text

    noise_settings = noise_settings or NoiseSettings()
    confusion_settings = confusion_settings or ConfusionSettings()
    dictionary_files = list_dictionary_files(confusion_settings.dictionary)
    check_output_paths([output], [text, confusions, *dictionary_files])
    clean_text = TokenizedText.from_text_file(text, encoding, confusion_settings)
    if confusions:
        word_counts = count_words(islice(clean_text.iter_targets(), WORD_COUNT_SAMPLE_LINES))
        confusion_sets = read_confusions(confusions)
    else:
        word_counts = count_words(clean_text.iter_targets())
        confusion_sets = build_confusion_sets(
            word_counts, clean_text.language, confusion_settings, count_available_cores()
        )
    noise_model = NoiseModel.from_word_counts(word_counts, confusion_sets)
    if noise_settings.habit_rate:
        from tulkur.correction.error_patterns import infer_error_patterns

        noise_model.error_patterns = infer_error_patterns(
            clean_text.iter_targets(), word_counts, clean_text.language
        )
    add_errors = ErrorGenerator(noise_model, noise_settings)
    random_generator = Random(seed)
    with write_text(output) as file:
        for tokens in clean_text.iter_targets():
            noisy_line = add_errors(tokens, random_generator)
            file.write(f"{noisy_line}\t{' '.join(tokens)}\n" if pairs else f"{noisy_line}\n")
