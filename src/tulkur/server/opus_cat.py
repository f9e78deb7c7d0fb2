"""The protocol of OPUS-CAT's engine, which its plugins for Trados, memoQ and OmegaT use.

Trados sends each tag as a marker word, and replaces the markers of a translation with the tags in
their source order. memoQ sends plain text. Without markers, both position their tags by alignment.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tulkur.formats.inline_markup import DocumentContext, InlineCode, Part, split_parts
from tulkur.server.fragments import Fragment
from tulkur.server.registry import Direction, ModelRegistry
from tulkur.server.service import Service, call_by_size
from tulkur.server.settings import MAX_LANGUAGE_CODE_LENGTH
from tulkur.server.translations import (
    RequestGlossary,
    describe_quality,
    select_direction,
    translate_texts,
)
from tulkur.translation.results import Translation

SPACE_SYMBOL = "▁"
_MARKER = re.compile(r" ?\b(PLACEHOLDER|TAGPAIRSTART|TAGPAIREND)\b ?")
_TOKEN = re.compile(r"(\s*+)([^\W_]++|\S)")


class ModelRequest(BaseModel):
    """The fields that select a model. As in OPUS-CAT, their names ignore case."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    srcLangCode: str = Field("", max_length=MAX_LANGUAGE_CODE_LENGTH)
    """A code such as en, en-US or eng. Without it, any language matches."""
    trgLangCode: str = Field("", max_length=MAX_LANGUAGE_CODE_LENGTH)
    modelTag: str = ""
    """Has no effect, since the server has one model for each language pair."""
    tokenCode: str = ""
    """The API key."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_names(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        names = {name.lower(): name for name in cls.model_fields}
        return {names.get(name.lower(), name): value for name, value in fields.items()}

    def select_direction(self, models: ModelRegistry) -> Direction | None:
        """Return the direction, or None if the source is in the target language."""
        if self.srcLangCode and self.trgLangCode:
            return select_direction(models, self.srcLangCode, self.trgLangCode)
        return models.get_direction(self.srcLangCode or None, self.trgLangCode or None)


class TranslateRequest(ModelRequest):
    """The fields of OPUS-CAT's TranslateJson."""

    input: str = ""
    """The text. The words PLACEHOLDER, TAGPAIRSTART and TAGPAIREND stand for tags."""
    glossary: RequestGlossary = None
    """Tulkur's extension: source terms with their required translations, as a JSON object."""


class _Tokens(NamedTuple):
    texts: list[str]  # a leading space is `SPACE_SYMBOL`
    word_starts: list[int]  # the index of the first token of each whitespace-separated word

    def get_word_range(self, word_index: int) -> range:
        """Return the indices of a word's tokens."""
        is_last = word_index + 1 == len(self.word_starts)
        stop = len(self.texts) if is_last else self.word_starts[word_index + 1]
        return range(self.word_starts[word_index], stop)


def list_language_pairs(models: ModelRegistry) -> list[str]:
    """Return each pair as `en-de`. Trados splits it at the hyphen, and uses no variants."""
    pairs = (f"{direction.source.base}-{direction.target.base}" for direction in models.directions)
    return list(dict.fromkeys(pairs))


def describe_model_status(models: ModelRegistry, request: ModelRequest) -> str:
    """Return the sentence that Trados shows in the plugin's settings."""
    source = request.srcLangCode or None
    target = request.trgLangCode or None
    if direction := models.find_direction(source, target):
        return (
            f"Tulkur translates {direction.source} to {direction.target} "
            f"with the model {direction.model_name}."
        )
    return f"Tulkur has no model from {source} to {target}."


async def translate_input(service: Service, request: TranslateRequest) -> dict[str, Any]:
    """Return the response of TranslateJson: the translation, with its markers or its alignment."""
    source = request.input
    with service.reserve_capacity([source]):
        direction = request.select_direction(service.models)
        if _MARKER.search(source):
            ((best, *_),) = await translate_texts(
                direction, [source], request.glossary, lambda text, *_: _parse_markers(text)
            )
            if _MARKER.search(best.text):
                return {"translation": best.text} | describe_quality(best)
            source = _MARKER.sub("", source)
        ((best, *_),) = await translate_texts(direction, [source], request.glossary, alignment=True)
    alignment = await call_by_size(len(source), _describe_alignment, source, best)
    return {"translation": best.text} | alignment | describe_quality(best)


def _parse_markers(text: str) -> Fragment:
    """The fragment's result is empty if its tags change their order, which markers cannot show."""

    def make_code(match: re.Match[str]) -> InlineCode:
        raw = f"{match[1]}:{match.start()}"  # the offset tells equal markers apart
        if match[1] == "PLACEHOLDER":
            return InlineCode(raw, "standalone")
        return InlineCode(raw, "open" if match[1] == "TAGPAIRSTART" else "close")

    def rewrite(context: DocumentContext) -> str:
        translated_parts = context.translate_parts(parts) or parts
        for marker in ("PLACEHOLDER", "TAGPAIRSTART"):
            if _select_codes(translated_parts, marker) != _select_codes(parts, marker):
                return ""
        return _join_with_markers(translated_parts)

    parts = split_parts(text, _MARKER, make_code)
    parts = [_convert_to_word(parts, index) for index in range(len(parts))]
    return Fragment(rewrite)


def _convert_to_word(parts: Sequence[Part], index: int) -> Part:
    """Return the part at `index`. A placeholder that touches no word becomes a word itself."""
    part = parts[index]
    if isinstance(part, str) or part.role != "standalone":
        return part
    before = parts[index - 1] if index else ""
    after = parts[index + 1] if index + 1 < len(parts) else ""
    touches_word = isinstance(before, str) and before[-1:].isalnum()
    touches_word |= isinstance(after, str) and after[:1].isalnum()
    return part if touches_word else part._replace(role="word")


def _select_codes(parts: Sequence[Part], marker: str) -> list[Part]:
    return [part for part in parts if isinstance(part, InlineCode) and part.raw.startswith(marker)]


def _join_with_markers(parts: Sequence[Part]) -> str:
    """The plugin finds a marker only at word boundaries, and drops a space inside a tag pair."""
    pieces = [""]
    follows_marker = False
    for part in filter(None, parts):
        is_marker = isinstance(part, InlineCode)
        piece = part if isinstance(part, str) else part.raw.partition(":")[0]
        if (is_marker or follows_marker) and re.fullmatch(r"\w\w", pieces[-1][-1:] + piece[0]):
            pieces.append(" ")
        pieces.append(piece)
        follows_marker = is_marker
    return "".join(pieces)


def _tokenize(text: str) -> _Tokens:
    """Split punctuation from words, so that a tag can go between them."""
    tokens = _Tokens([], [])
    for match in _TOKEN.finditer(text.rstrip()):
        if match[1] or not tokens.texts:
            tokens.word_starts.append(len(tokens.texts))
        tokens.texts.append(match[0].replace(" ", SPACE_SYMBOL))
    return tokens


def _link_tokens(source: _Tokens, target: _Tokens, translation: Translation) -> list[int]:
    """Return a target index for each source token, and last the target's end for the source's."""
    links = {len(source.texts): len(target.texts)}
    for source_word, target_word in translation.links or ():
        source_indices = source.get_word_range(source_word)
        target_indices = target.get_word_range(target_word)
        for source_index, target_index in zip(source_indices, target_indices, strict=False):
            is_copy = source.texts[source_index] == target.texts[target_index]
            if is_copy or source_index not in links:
                links[source_index] = target_index
    links[0] = 0  # a tag that starts the source also starts the translation
    linked_indices = sorted(links)
    positions = []
    for index in range(len(source.texts) + 1):
        next_index = linked_indices[bisect_left(linked_indices, index)]
        positions.append(max(0, links[next_index] - (next_index - index)))
    return positions


def _describe_alignment(source: str, translation: Translation) -> dict[str, Any]:
    """Return the tokens of both sides, and a link for each source token and for the source's end.

    A plugin inserts the tag that precedes a source token before that token's link. It consumes a
    token even for the empty text before a first tag or between two tags, so an empty token precedes
    each real one.
    """
    source_tokens = _tokenize(source)
    target_tokens = _tokenize(translation.text)
    links = [
        link for link in _link_tokens(source_tokens, target_tokens, translation) for _ in range(2)
    ]
    padded_tokens = [token for text in source_tokens.texts for token in ("", text)]
    return {
        "SegmentedSourceSentence": [*padded_tokens, ""],
        "SegmentedTranslation": target_tokens.texts,
        "SegmentedAlignmentSourceToTarget": {
            str(index): [link] for index, link in enumerate(links)
        },
        "AlignmentString": " ".join(
            f"{index}-{link}" for index, link in enumerate(links[: len(padded_tokens)])
        ),
    }
