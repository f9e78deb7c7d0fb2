"""`Corrector`: corrects raw text, and preserves every character outside the edits."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Unpack, overload

from tulkur.correction.calibration import compute_confidence
from tulkur.correction.candidates import LineCandidates
from tulkur.correction.config import CONFIG_FILENAME, CorrectorConfig
from tulkur.correction.edit_generator import EditGenerator
from tulkur.correction.edit_types import EditClassifier
from tulkur.correction.edits import Correction, DocumentCorrection, Edit, convert_to_character_edits
from tulkur.correction.line_edits import split_edits_by_line
from tulkur.correction.settings import CorrectedFormat, CorrectionSettings
from tulkur.correction.wrapping import group_wrapped_lines, rechunk_at_sentence_ends
from tulkur.errors import TulkurError
from tulkur.options import CorrectionOptions
from tulkur.text.languages import Language
from tulkur.utils.iterators import iter_chunks, iter_live_chunks
from tulkur.utils.lines import PathLike

log = logging.getLogger(__name__)
CHUNK_SIZE = 2048  # texts or lines that a stream reads ahead
LINGER_SECONDS = 0.05  # a piped line waits this long for the rest of its sentence


class Corrector:
    """Corrects grammar and spelling. It may be called from several threads.

    Args:
        model: An output directory of `train_corrector`, or one or more models that rewrite a
            sentence.
        **options: The fields of `CorrectionSettings`.
    """

    def __init__(
        self, model: PathLike | Sequence[PathLike], **options: Unpack[CorrectionOptions]
    ) -> None:
        self.settings = CorrectionSettings(**options)
        models = [model] if isinstance(model, str | os.PathLike) else model
        self._model_names = [os.fspath(name) for name in models]
        if not self._model_names:
            raise TulkurError("-m is required: a corrector, or models that rewrite a sentence")
        directory = Path()
        config = CorrectorConfig.from_models(self._model_names)
        if len(self._model_names) == 1 and Path(self._model_names[0], CONFIG_FILENAME).exists():
            directory = Path(self._model_names[0])
            config = CorrectorConfig.load(directory)
        config = replace(config, beam=self.settings.beam or config.beam)
        if config.checks_language:
            from tulkur.text.language_id import preload_identifier

            preload_identifier()
        self._edit_generator = EditGenerator(config, directory, self.settings)
        self.margin = config.margin if self.settings.margin is None else self.settings.margin
        self.language = config.language
        self._classifier = EditClassifier(config.language)
        self._has_warned_of_language = False
        self._lock = Lock()

    def __repr__(self) -> str:
        model = self._model_names[0] if len(self._model_names) == 1 else self._model_names
        options = self.settings.model_dump(exclude_unset=True)
        arguments = [repr(model), *(f"{name}={value!r}" for name, value in options.items())]
        return f"Corrector({', '.join(arguments)})"

    def move_to_gpu(self) -> None:
        """Move the models to the GPU now, if `device` is auto and one is usable."""
        for workers in self._edit_generator.list_workers():
            workers.move_to_gpu()

    @overload
    def correct(self, text: str, *, margin: float | None = None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def correct(self, text: Iterable[str], *, margin: float | None = None) -> list[str]: ...
    def correct(self, text: str | Iterable[str], *, margin: float | None = None) -> str | list[str]:
        """Return the corrected text, or a list of them for an iterable of texts."""
        if isinstance(text, str):
            return self.correct([text], margin=margin)[0]
        return [correction.text for correction in self.stream(text, margin=margin)]

    def edits(self, text: str, *, margin: float | None = None) -> list[Edit]:
        """Return the edits of `text`, each with its offsets, replacement, type and confidence."""
        return next(self.stream([text], margin=margin)).edits

    def stream(
        self, texts: Iterable[str], *, margin: float | None = None, live: bool = False
    ) -> Iterator[Correction]:
        """Yield the correction of each of `texts`, in order and in bounded memory.

        Args:
            margin: Overrides the corrector's minimum gain for an edit.
            live: Correct the texts that have arrived, without waiting for a full chunk.
        """
        chunks = iter_live_chunks(texts, CHUNK_SIZE) if live else iter_chunks(texts, CHUNK_SIZE)
        for chunk in chunks:
            corrections = iter(self._correct_lines([text.split("\n") for text in chunk], margin))
            for text in chunk:
                yield _merge_lines(text, islice(corrections, text.count("\n") + 1))

    def stream_lines(
        self, lines: Iterable[str], *, margin: float | None = None, live: bool = False
    ) -> Iterator[Correction]:
        """Like `stream`, for the consecutive lines of one text, which a sentence may span."""
        chunks = iter_chunks(lines, CHUNK_SIZE)
        if live:
            chunks = iter_live_chunks(lines, CHUNK_SIZE, LINGER_SECONDS)
        for chunk in rechunk_at_sentence_ends(chunks, CHUNK_SIZE if live else 0):
            yield from self._correct_lines([chunk], margin)

    def correct_document(
        self, content: str | bytes, format: CorrectedFormat, *, margin: float | None = None
    ) -> DocumentCorrection:
        """Correct only the prose of a document. `content` is bytes for DOCX and PPTX."""
        from tulkur.correction.documents import correct_document

        language = self.language if self._edit_generator.config.checks_language else None
        return correct_document(content, format, language, partial(self.stream, margin=margin))

    def _correct_lines(self, texts: Sequence[list[str]], margin: float | None) -> list[Correction]:
        """Return a correction for each line of each text."""
        tokenized = self.settings.tokenized
        groups: list[tuple[list[str], str]] = []  # lines, and the model's input for them
        for lines in texts:
            if tokenized or len(lines) == 1:
                groups += [([line], line) for line in lines]
            else:
                for indices, text in group_wrapped_lines(lines):
                    groups.append((lines[indices.start : indices.stop], text))
        corrections: list[Correction] = []
        with self._lock:  # a spellchecker is not thread-safe
            results = self._edit_generator.generate_candidates(
                [text for _, text in groups], tokenized
            )
            for (lines, _), candidates in zip(groups, results, strict=True):
                corrections += self._select_edits(lines, candidates, margin)
                self._warn_of_other_language(candidates)
        return corrections

    def _select_edits(
        self, lines: list[str], candidates: LineCandidates, margin: float | None
    ) -> Iterator[Correction]:
        """Yield the correction of each of the `lines` that `candidates` joins.

        It has the edits whose gain exceeds `margin`, except those that span a line break.
        """
        config = self._edit_generator.config
        min_gain = self.margin if margin is None else margin
        edits = [scored for scored in candidates.compute_gains(config) if scored.gain > min_gain]
        all_tokens = [candidates.text[start:end] for start, end in candidates.token_spans]
        skipped_indices = set(candidates.skipped_token_indices)
        for line, indices, spans, line_edits in split_edits_by_line(
            lines, candidates.token_spans, edits
        ):
            tokens = [line[start:end] for start, end in spans]
            correction = Correction(line, [], tokens, [], not skipped_indices.isdisjoint(indices))
            confident_edits = (
                (scored.edit, compute_confidence(scored.own_gain, config.confidence_curve))
                for scored in line_edits
            )
            for token_edit, edit in convert_to_character_edits(
                line, spans, confident_edits, self.settings.tokenized
            ):
                described_edit = self._classifier.describe_edit(
                    edit, token_edit.shift(indices.start), all_tokens
                )
                correction.edits.append(described_edit)
                correction.token_edits.append(token_edit)
            yield correction

    def _warn_of_other_language(self, candidates: LineCandidates) -> None:
        if candidates.skipped_token_indices and not self._has_warned_of_language:
            self._has_warned_of_language = True
            name = Language(self.language).english_name
            log.warning("Text in another language than %s is left unchanged.", name)


def _merge_lines(text: str, line_corrections: Iterable[Correction]) -> Correction:
    """Combine the corrections of the lines of `text`, with offsets into the whole text."""
    merged = Correction(text, [], [], [])
    offset = 0
    for line in line_corrections:
        token_offset = len(merged.tokens)
        merged.edits.extend(edit.shift(offset) for edit in line.edits)
        merged.token_edits.extend(edit.shift(token_offset) for edit in line.token_edits)
        if line.has_other_language:
            merged = merged._replace(has_other_language=True)
        merged.tokens.extend(line.tokens)
        offset += len(line.original) + 1
    return merged
