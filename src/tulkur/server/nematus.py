"""Nematus's protocol, in which sentences are lists of tokens."""

import asyncio
import math
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tulkur.errors import TulkurError
from tulkur.server.service import LanguageCode, Service, call_by_size
from tulkur.server.settings import MAX_BEAM_SIZE
from tulkur.server.translations import RequestGlossary, describe_quality
from tulkur.translation.results import Translation

MAX_ALIGNED_WORDS = 500
FAIL_FAST = Field(fail_fast=True)

BeamSize = Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE)]


class SegmentsRequest(BaseModel):
    """The fields of Nematus's /translate."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    segments: Annotated[list[Annotated[list[str], FAIL_FAST]], FAIL_FAST]
    """Sentences, each a list of tokens."""
    beam_width: BeamSize | None = None
    normalize: Annotated[float, Field(ge=0, le=10)] | None = None
    """true, false, or the power of the length."""
    n_best: BeamSize = 1
    """Above 1, each sentence also gets an n_best list."""
    return_word_probabilities: bool = False
    return_word_alignment: bool = False
    """A row for each target word, with a 1 for the source word that it attends to most."""
    suppress_unk: bool = False
    """true is refused for a model whose search can generate the unknown token."""
    character_level: bool = False
    """true is refused: the model's tokenizer determines the segmentation."""
    source: LanguageCode | None = None
    """Tulkur's extension: with target, selects a model. The default is the first."""
    target: LanguageCode | None = None
    glossary: RequestGlossary = None
    """Tulkur's extension: source terms with their required translations."""


async def translate_segments(service: Service, request: SegmentsRequest) -> dict[str, Any]:
    """Return the response of Nematus's /translate, with one entry for each segment."""
    if request.character_level:
        raise TulkurError("character_level=true is not supported; send each segment as words")
    lines = await call_by_size(len(request.segments), _join_tokens, request.segments)
    options: dict[str, Any] = {
        "beam": request.beam_width,
        "normalize": request.normalize,
        "word_scores": request.return_word_probabilities,
        "alignment": request.return_word_alignment,
        "alternatives": request.n_best - 1,
        "split": False,
    }
    options = {name: value for name, value in options.items() if value is not None}
    with service.reserve_capacity(lines):
        direction = service.models.get_direction(request.source, request.target)
        if request.suppress_unk and direction.translator.engine.model.allows_unknown:
            raise TulkurError(
                f"suppress_unk=true is not supported for the model from {direction.source} to "
                f"{direction.target}, whose search can generate the unknown token"
            )
        n_best_lists = await direction.translate(lines, request.glossary, **options)
    return await asyncio.to_thread(_build_response, request, lines, n_best_lists)


def _join_tokens(segments: list[list[str]]) -> list[str]:
    return [" ".join(" ".join(tokens).split()) for tokens in segments]


def _build_response(
    request: SegmentsRequest, lines: list[str], n_best_lists: list[list[Translation]]
) -> dict[str, Any]:
    data = []
    for line, translations in zip(lines, n_best_lists, strict=True):
        source_word_count = len(line.split())
        entries = [_build_entry(translation, source_word_count) for translation in translations]
        data.append(entries[0] | ({"n_best": entries} if request.n_best > 1 else {}))
    return {"status": "ok", "data": data}


def _build_entry(translation: Translation, source_word_count: int) -> dict[str, Any]:
    words = translation.text.split()
    entry: dict[str, Any] = {"translation": words}
    if translation.word_scores is not None:
        entry["word_probabilities"] = list(map(math.exp, translation.word_scores))
    if translation.links is not None:
        if source_word_count > MAX_ALIGNED_WORDS:
            raise TulkurError(
                f"return_word_alignment allows {MAX_ALIGNED_WORDS} words in a segment, "
                f"got {source_word_count}"
            )
        rows = [[0] * source_word_count for _ in words]
        for source_index, target_index in translation.links:
            rows[target_index][source_index] = 1
        entry["word_alignment"] = rows
    return entry | describe_quality(translation)
