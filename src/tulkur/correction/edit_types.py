"""The type of an edit, and a message that explains it."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rapidfuzz.distance import OSA, Prefix

from tulkur.correction.edits import Edit, EditType
from tulkur.metrics.errant import load_errant_annotator
from tulkur.text.languages import Language
from tulkur.text.lemmas import Lemmatizer, find_simplemma_language
from tulkur.text.token_edits import TokenEdit, apply_token_edits

MIN_SPELLING_SIMILARITY = 0.5
MIN_STEM_LENGTH = 3
MAX_ENDING_LENGTH = 3
ERRANT_CONTEXT_TOKENS = 20  # on each side of an edit, so that the cost of a long line is linear


class EditClassifier:
    """Assigns a type to the edits of one language."""

    def __init__(self, language: str) -> None:
        self.language = language

    @cached_property
    def _dictionary_language(self) -> str | None:
        return find_simplemma_language(self.language)

    @cached_property
    def _lemmatizer(self) -> Lemmatizer:
        return Lemmatizer(self.language)

    @cached_property
    def _errant_annotator(self) -> Any:
        return load_errant_annotator() if Language(self.language).base == "en" else None

    def describe_edit(self, edit: Edit, token_edit: TokenEdit, tokens: Sequence[str]) -> Edit:
        """Return `edit` with its types and message. `token_edit` is the same edit of `tokens`."""
        edit_type = self.classify(tokens[token_edit.start : token_edit.end], token_edit.tokens)
        return edit._replace(
            type=edit_type,
            message=_format_message(edit_type, edit.original.strip(), edit.replacement.strip()),
            errant_type=self._classify_with_errant(token_edit, tokens),
        )

    def classify(self, old_tokens: Sequence[str], new_tokens: Sequence[str]) -> EditType:
        """Return the type of replacing `old_tokens` by `new_tokens`."""
        old_words = _list_words(old_tokens)
        new_words = _list_words(new_tokens)
        if _keep_alphanumeric(old_tokens) == _keep_alphanumeric(new_tokens):
            is_spacing = "".join(old_tokens) == "".join(new_tokens) and old_words != new_words
            return "spelling" if is_spacing else "punctuation"
        if old_words == new_words:
            has_same_punctuation = _list_punctuation(old_tokens) == _list_punctuation(new_tokens)
            return "case" if has_same_punctuation else "punctuation"
        if sorted(old_words) == sorted(new_words):
            return "word order"
        if Counter(old_words) < Counter(new_words):
            return "missing word"
        if Counter(old_words) > Counter(new_words):
            return "unnecessary word"
        if len(old_words) == len(new_words) == 1 and self._are_forms(old_words[0], new_words[0]):
            return "word form"
        similarity = OSA.normalized_similarity("".join(old_words), "".join(new_words))
        is_misspelled = not all(map(self._is_known_word, old_words))
        if similarity == 1 or (is_misspelled and similarity >= MIN_SPELLING_SIMILARITY):
            return "spelling"
        return "word choice"

    def _are_forms(self, old_word: str, new_word: str) -> bool:
        """Return whether two words share a lemma, or a stem with short endings."""
        if self._dictionary_language:
            if not self._is_known_word(old_word):
                return False
            if self._lemmatizer.lemmatize(old_word) == self._lemmatizer.lemmatize(new_word):
                return True
        return have_same_stem(old_word, new_word)

    def _is_known_word(self, word: str) -> bool:
        """Return whether the dictionary has `word`. Without a dictionary, no word is known."""
        if not self._dictionary_language:
            return False
        import simplemma

        return simplemma.is_known(word, self._dictionary_language)

    def _classify_with_errant(self, edit: TokenEdit, tokens: Sequence[str]) -> str | None:
        """Return ERRANT's type, such as R:VERB:SVA, or None where ERRANT is not available."""
        annotator = self._errant_annotator
        if not annotator:
            return None
        context_start = max(0, edit.start - ERRANT_CONTEXT_TOKENS)
        context = tokens[context_start : edit.end + ERRANT_CONTEXT_TOKENS]
        source = ["_".join(token.split()) for token in context]
        start = edit.start - context_start
        end = edit.end - context_start
        target = apply_token_edits(source, [TokenEdit(start, end, edit.tokens)])
        parsed_sides = (annotator.parse(" ".join(side)) for side in (source, target))
        offsets = [start, end, start, start + len(edit.tokens)]
        return str(annotator.import_edit(*parsed_sides, offsets).type)


def have_same_stem(first_word: str, second_word: str) -> bool:
    """Return whether two words differ only in short endings."""
    stem_length = Prefix.similarity(first_word, second_word)
    ending_length = max(len(first_word), len(second_word)) - stem_length
    return stem_length >= MIN_STEM_LENGTH and ending_length <= MAX_ENDING_LENGTH


def summarize_edit_types(counts: Counter[EditType]) -> str:
    """Return a line such as "3 edits: 2 spelling, 1 case"."""
    total = f"{counts.total()} {'edit' if counts.total() == 1 else 'edits'}"
    by_type = ", ".join(f"{count} {edit_type}" for edit_type, count in counts.most_common())
    return f"{total}: {by_type}" if counts else total


def _list_words(tokens: Sequence[str]) -> list[str]:
    return [token.lower() for token in tokens if any(map(str.isalnum, token))]


def _list_punctuation(tokens: Sequence[str]) -> list[str]:
    return [token for token in tokens if not any(map(str.isalnum, token))]


def _keep_alphanumeric(tokens: Sequence[str]) -> str:
    return "".join(filter(str.isalnum, "".join(tokens)))


def _format_message(edit_type: EditType, original: str, replacement: str) -> str:
    if not original:
        action = f"insert “{replacement}”"
    elif not replacement:
        action = f"remove “{original}”"
    else:
        action = f"replace “{original}” with “{replacement}”"
    return f"{edit_type.capitalize()}: {action}."
