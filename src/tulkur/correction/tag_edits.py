"""The edits that edit taggers propose, and their log-odds for any edit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tulkur.correction.candidates import are_conflicting
from tulkur.encoding.tagger import TagLogOdds
from tulkur.text.edit_tags import TagVocabulary
from tulkur.text.tag_conversion import convert_edit_to_tags, convert_tag_to_edit
from tulkur.text.token_edits import TokenEdit

MIN_TAG_PROBABILITY = 0.18  # of a proposed tag; less probable ones hardly raise the recall
# `UNKNOWN` stands for many corrections, so a particular one is less probable by this many nats.
UNKNOWN_TAG_PENALTY = 2.0
CASE_OPERATIONS = ("capitalize", "lowercase")
MAX_NEIGHBOR_DISTANCE = 2  # tokens between two edits that could repair the same error


def propose_edits(output: TagLogOdds, vocabulary: TagVocabulary) -> Iterator[TokenEdit]:
    """Yield the edits of each word's most probable tags. They may overlap.

    A change of case is merged with an edit that directly precedes it and causes it, as in
    `, he` to `. He`, so that neither is applied alone.
    """
    words, log_odds = output
    min_log_odds = output.compute_log_normalizers() + math.log(MIN_TAG_PROBABILITY)
    edits_by_word: list[list[tuple[TokenEdit, bool]]] = [[] for _ in log_odds]
    indices, tag_ids = np.nonzero(log_odds > min_log_odds[:, None])
    order = np.argsort(-log_odds[indices, tag_ids], kind="stable")
    for index, tag_id in zip(indices[order].tolist(), tag_ids[order].tolist(), strict=True):
        tag = vocabulary.tags[tag_id]
        edit = convert_tag_to_edit(words, index, tag)
        if edit:
            changes_case = tag.operation in CASE_OPERATIONS and not tag.inserted_text
            edits_by_word[index].append((edit, changes_case))
    for index, edits in enumerate(edits_by_word):
        next_edits = edits_by_word[index + 1] if index + 1 < len(words) else []
        case_edit = next((edit for edit, changes_case in next_edits if changes_case), None)
        for edit, _ in edits:
            if case_edit and edit.end == case_edit.start and _moves_sentence_start(words, edit):
                if (case_edit, True) in next_edits:
                    next_edits.remove((case_edit, True))
                yield TokenEdit(edit.start, case_edit.end, edit.tokens + case_edit.tokens)
            else:
                yield edit


def _moves_sentence_start(words: Sequence[str], edit: TokenEdit) -> bool:
    """Return whether `edit` changes whether the word after it starts a sentence."""

    def ends_sentence(preceding_words: Sequence[str]) -> bool:
        return not preceding_words or preceding_words[-1] in (".", "!", "?")

    return ends_sentence(words[: edit.end]) != ends_sentence([*words[: edit.start], *edit.tokens])


def compute_edit_log_odds(output: TagLogOdds, vocabulary: TagVocabulary, edit: TokenEdit) -> float:
    """Return the log-probability of the tags that make `edit`, minus that of keeping its words."""
    total = 0.0
    for index, tag in convert_edit_to_tags(output.words, edit):
        for tag_id in vocabulary.find_ids(tag):
            total += float(output.values[index, tag_id])
            if tag_id == vocabulary.unknown_id:
                total -= UNKNOWN_TAG_PENALTY
    return total


def compute_error_log_odds(output: TagLogOdds, vocabulary: TagVocabulary, index: int) -> float:
    """Return the log-odds that the word `index` needs any edit."""
    return float(np.logaddexp.reduce(np.delete(output.values[index], vocabulary.keep_id)))


def find_stronger_neighbors(
    edits: Sequence[TokenEdit], log_odds: Sequence[float]
) -> Iterator[tuple[int, TokenEdit]]:
    """Yield the index of an edit with each stronger edit that is near it, and does not overlap."""
    order = sorted(range(len(edits)), key=lambda index: -log_odds[index])
    for rank, index in enumerate(order):
        edit = edits[index]
        for other in (edits[other_index] for other_index in order[:rank]):
            distance = max(edit.start, other.start) - min(edit.end, other.end)
            if distance <= MAX_NEIGHBOR_DISTANCE and not are_conflicting(edit, other):
                yield index, other
