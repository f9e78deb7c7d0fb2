"""Candidate edits, the features that describe them, and their gains."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tulkur.correction.config import CorrectorConfig
from tulkur.correction.model_inputs import SentenceInput
from tulkur.text.placeholders import find_spans
from tulkur.text.token_edits import TokenEdit
from tulkur.text.word_tokenizer import TokenSpan
from tulkur.utils.replacements import apply_replacements

STEM_LENGTH = 3
MAX_COOCCURRENCE_GAIN = 3.0  # the maximum gain of one edit that counts for the others

type Features = Mapping[str, float]
"""Values by name, where a missing one is 0. The names are stored in `corrector.json`."""


class Candidate(NamedTuple):
    """An edit that a model or the spellchecker proposes."""

    edit: TokenEdit
    features: Features
    rivals: Sequence[TokenEdit] = ()  # nearby edits that repair the same error

    def conflicts_with(self, other: Candidate) -> bool:
        """Return whether at most one of the two edits may be applied."""
        are_rivals = other.edit in self.rivals or self.edit in other.rivals
        return are_rivals or are_conflicting(self.edit, other.edit)


class ScoredEdit(NamedTuple):
    """An edit, and the gain that is compared with the margin."""

    edit: TokenEdit
    gain: float
    own_gain: float  # without the share of the other edits; the confidence follows from it


class LineCandidates(NamedTuple):
    """A line and all of its candidate edits, before the margin is applied."""

    text: str
    token_spans: list[TokenSpan]
    edits_by_sentence: list[list[Candidate]]  # with indices into `token_spans`
    skipped_token_indices: list[int]  # of the sentences in another language

    def get_sentence_text(self, sentence: SentenceInput) -> str:
        """Return the text by which the language of one of the line's sentences is identified.

        A few protected words, such as foreign names, are left out.
        """
        if len(words := sentence.editable_words) > len(sentence.protected_indices):
            return " ".join(words)
        start, _ = self.token_spans[sentence.line_indices[0]]
        _, end = self.token_spans[sentence.line_indices[-1]]
        text = self.text[start:end]
        return apply_replacements(text, ((span.start, span.end, " ") for span in find_spans(text)))

    def compute_gains(self, config: CorrectorConfig) -> list[ScoredEdit]:
        """Return the result of `score_candidates` for all sentences."""
        return [
            scored for edits in self.edits_by_sentence for scored in score_candidates(edits, config)
        ]


def score_candidates(candidates: Sequence[Candidate], config: CorrectorConfig) -> list[ScoredEdit]:
    """Return one sentence's edits in order. Of those that conflict, only the best is kept.

    A gain is the weighted sum of the features. Errors co-occur, so an edit with a positive gain
    also gets `cooccurrence_weight` times the positive gains of the other edits.
    """
    weights = config.feature_weights
    gains = [
        sum(weights.get(name, 0) * value for name, value in candidate.features.items())
        for candidate in candidates
    ]
    selected_indices: list[int] = []
    for index in sorted(range(len(gains)), key=lambda index: -gains[index]):
        if not any(
            candidates[index].conflicts_with(candidates[other]) for other in selected_indices
        ):
            selected_indices.append(index)
    selected = sorted((candidates[index].edit, gains[index]) for index in selected_indices)
    contributions = [
        config.cooccurrence_weight * min(max(gain, 0), MAX_COOCCURRENCE_GAIN)
        for _, gain in selected
    ]
    total = sum(contributions)
    return [
        ScoredEdit(edit, gain + (total - contribution) if gain > 0 else gain, gain)
        for (edit, gain), contribution in zip(selected, contributions, strict=True)
    ]


def are_conflicting(first: TokenEdit, second: TokenEdit) -> bool:
    """Return whether two edits overlap, or are adjacent and could repair the same error.

    An insertion and its neighbor are such alternatives, as in `a cat` and `cats`.
    """
    shared_length = min(first.end, second.end) - max(first.start, second.start)
    has_insertion = first.start == first.end or second.start == second.end
    return shared_length > 0 or (shared_length == 0 and has_insertion)


def describe_edit(tokens: Sequence[str], edit: TokenEdit) -> dict[str, float]:
    """Return the features that depend only on the text of `edit`."""
    old_tokens = tokens[edit.start : edit.end]
    new_tokens = edit.tokens
    is_one_word = len(old_tokens) == len(new_tokens) == 1
    old_text = "".join(old_tokens).lower()
    new_text = "".join(new_tokens).lower()
    is_punctuation = not any(map(str.isalnum, old_text + new_text))
    conditions = {
        "any_edit": True,
        "same_stem": is_one_word and old_text[:STEM_LENGTH] == new_text[:STEM_LENGTH],
        "case_or_spacing": old_text == new_text,
        "punctuation": is_punctuation,
        "punctuation_insertion": is_punctuation and not old_tokens,
        "word_insertion": not is_punctuation and not old_tokens,
        "word_deletion": not is_punctuation and not new_tokens,
        "several_words": max(len(old_tokens), len(new_tokens)) > 1,
        "capitalized_word": edit.start > 0 and any(token[0].isupper() for token in old_tokens),
    }
    return {name: 1.0 for name, is_true in conditions.items() if is_true}
