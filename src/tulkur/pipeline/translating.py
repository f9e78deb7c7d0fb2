"""Translating text into synthetic training pairs, for distillation and back-translation."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Unpack

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import write_pairs
from tulkur.options import TextDecodingOptions, TranslatorOptions
from tulkur.translation.results import Translation
from tulkur.translation.translator import Translator
from tulkur.utils.iterators import iter_chunks
from tulkur.utils.lines import read_lines, write_text
from tulkur.utils.progress import track_progress

log = logging.getLogger(__name__)
CHUNK_SIZE = 20_000  # the maximum number of sentences that a local model translates again
# A remote model's answer with one of these flags is most likely no translation of its source.
UNUSABLE_ANSWER_FLAGS = frozenset({"refused", "language", "commentary", "copied", "length"})


def create_translator(
    models: list[Model],
    langs: Sequence[str] | None,
    are_langs_explicit: bool,
    **options: Unpack[TranslatorOptions],
) -> Translator:
    """Create a translator from the first language of `langs` to the second.

    Languages that come from a file's header, and not from the user, are used only for a model that
    needs them, because another model may use other language codes.
    """
    if langs and (are_langs_explicit or models[0].prompt_format.needs_languages):
        options["source_language"], options["target_language"] = langs
    return Translator(models, **options)


def create_remote_translator(
    address: str, langs: Sequence[str] | None, **options: Unpack[TranslatorOptions]
) -> Translator:
    """Connect to the server at `address`, to translate the first of `langs` into the second."""
    if not langs:
        raise TulkurError("a remote model requires the corpus's languages, as in --langs en de")
    options["source_language"], options["target_language"] = langs
    return Translator(address, **options)


def write_synthetic_pairs(
    path: Path,
    lines: Iterable[str],
    translator: Translator,
    *,
    swap_sides: bool = False,
    **options: Unpack[TextDecodingOptions],
) -> None:
    """Write each line and its translation to the JSON Lines file `path`, unless that exists.

    Truncated translations and unusable answers are dropped. Each chunk, and each answer of a remote
    model, is saved beside `path` until all are done, so an interrupted call resumes. With
    `swap_sides`, the translation is the source of the pair.
    """
    if not path.exists():
        chunk_paths = []
        if not translator.is_remote:
            lines = track_progress(lines, "Translating")
        for index, chunk in enumerate(iter_chunks(lines, CHUNK_SIZE)):
            chunk_path = path.with_stem(f"{path.stem}-{index}")
            chunk_paths.append(chunk_path)
            if not chunk_path.exists():
                with translator.open_resumable(chunk_path) as resumable:
                    results = resumable.stream(chunk, warn=False, **options)
                    # A remote chunk may take hours, so it has its own progress bar.
                    results = track_progress(results, "Translating", translator.is_remote)
                    pairs = _iter_usable_pairs(chunk, results, translator.is_remote)
                    write_pairs(chunk_path, (pair[::-1] if swap_sides else pair for pair in pairs))
        with write_text(path) as file:
            for chunk_path in chunk_paths:
                file.writelines(f"{line}\n" for line in read_lines(chunk_path))
    for chunk_path in path.parent.glob(f"{path.stem}-*"):
        chunk_path.unlink()


def _iter_usable_pairs(
    lines: Sequence[str], results: Iterable[list[Translation]], is_remote: bool
) -> Iterator[tuple[str, str]]:
    """Yield each line with its best translation, and log how many remote answers were dropped."""
    dropped_count = 0
    for line, (best, *_) in zip(lines, results, strict=True):
        if best.truncated or (is_remote and not UNUSABLE_ANSWER_FLAGS.isdisjoint(best.flags)):
            dropped_count += 1
        else:
            yield line, best.text
    if is_remote and dropped_count:
        log.warning("Dropped %d of %d answers that failed a check.", dropped_count, len(lines))
