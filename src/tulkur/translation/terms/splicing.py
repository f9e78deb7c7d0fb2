"""Puts a term in place of the words with which the model translated it."""

import re
from collections.abc import Sequence

import numpy as np

from tulkur.text.masked_text import MaskedText
from tulkur.text.morphology import Morphology, get_morphology
from tulkur.text.sentences import Range
from tulkur.text.term_matching import Term, capitalize_term, locate_terms
from tulkur.text.tokenizer import Tokenizer
from tulkur.translation.candidates import Candidate
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.restoration import align_candidates, create_prefix_input
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.word_alignment import WordAlignment, Words
from tulkur.utils.replacements import Replacement, apply_replacements

MAX_ENDING_LENGTH = 3
_CLAUSE_END = re.compile(r"[,.:;!?](?!\S)| (?:und|oder) \w+ Sie |$")


def splice_terms(
    engine: InferenceEngine,
    segmenter: Segmenter,
    candidates: Sequence[Candidate],
    term_lists: Sequence[Sequence[Term]],
) -> list[Candidate]:
    """Return each candidate with its missing terms in place of their aligned words.

    Other words do not change, so an article may disagree. A term is left out if no word is free.
    """
    morphology = get_morphology(segmenter.target_base_language)
    word_ranges = [
        {
            index: word_range
            for index, term in enumerate(terms)
            if (word_range := _get_word_range(candidate.request.segment.masked, term))
        }
        for candidate, terms in zip(candidates, term_lists, strict=True)
    ]
    alignments = align_candidates(
        engine,
        segmenter,
        candidates,
        [list(ranges.values()) for ranges in word_ranges],
        [candidate.text for candidate in candidates],
    )
    results = []
    for candidate, terms, ranges, alignment in zip(
        candidates, term_lists, word_ranges, alignments, strict=True
    ):
        text = candidate.text
        term_ranges = locate_terms(terms, text, morphology.language)
        placeholders = candidate.request.segment.masked.find_placeholders(text)
        used_ranges = [
            *filter(None, term_ranges),
            *((start, end) for _, start, end in placeholders),
        ]
        replacements: list[Replacement] = []
        for index, word_range in ranges.items():
            if not term_ranges[index] and (
                aligned := _find_aligned_range(alignment, word_range, used_ranges)
            ):
                start, end = aligned
                form = _choose_form(terms[index].targets[0], text[start:end], morphology)
                if start == 0 and text[0].isupper():
                    form = capitalize_term(form)
                target = terms[index].targets[0]
                if start == 0 and starts_with_unseparated_verb(
                    form + text[end:], target, morphology
                ):
                    replacements += _separate_verb(text, end, target, morphology)
                else:
                    replacements.append((start, end, form))
                used_ranges.append(aligned)
        results.append(replace_text(candidate, replacements, engine.model.target))
    return results


def replace_text(
    candidate: Candidate, replacements: Sequence[Replacement], tokenizer: Tokenizer
) -> Candidate:
    """Return `candidate` with the edited text and its ids. Its scores, flags and prefix stay."""
    request = candidate.request
    prefix_length = 0
    if request.target_prefix:
        prefix_length = len(create_prefix_input(request.target_prefix, request.segment.masked)[0])
    if any(start < prefix_length for start, _, _ in replacements):
        return candidate
    text = apply_replacements(candidate.text, replacements)
    hypothesis = candidate.hypothesis._replace(ids=tokenizer.encode_text(text))
    return candidate._replace(text=text, hypothesis=hypothesis)


def starts_with_unseparated_verb(text: str, verb: str, morphology: Morphology) -> bool:
    """Return whether `text` starts as `Anlegen Sie` does, where German has `Legen Sie ... an`."""
    is_imperative = text.startswith(f"{capitalize_term(verb)} Sie ")
    return is_imperative and morphology.split_particle(verb) is not None


def _separate_verb(text: str, end: int, verb: str, morphology: Morphology) -> list[Replacement]:
    """Return edits that put the base of `verb` in `text[:end]`, and its particle last."""
    parts = morphology.split_particle(verb)
    clause_end = _CLAUSE_END.search(text, end)
    assert parts and clause_end
    particle, base = parts
    offset = clause_end.start()
    return [(0, end, capitalize_term(base)), (offset, offset, f" {particle}")]


def _get_word_range(masked: MaskedText, term: Term) -> Range | None:
    """Return the indices of the term's words in `masked.plain`, if it has any."""
    start, end = (len(Words(masked.truncate(offset).plain)) for offset in (term.start, term.end))
    return (start, end) if start < end <= len(Words(masked.plain)) else None


def _find_aligned_range(
    alignment: WordAlignment, word_range: Range, used_ranges: Sequence[Range]
) -> Range | None:
    """Return the characters that translate these source words, outside of `used_ranges`."""
    words = alignment.target
    scores = alignment.score_ranges(*word_range)
    for index, (start, end) in enumerate(zip(words.starts, words.ends, strict=True)):
        if any(start < used_end and used_start < end for used_start, used_end in used_ranges):
            scores[: index + 1, index + 1 :] = -np.inf
    first, stop = np.unravel_index(scores.argmax(), scores.shape)
    return (words.starts[first], words.ends[stop - 1]) if scores[first, stop] > -np.inf else None


def _choose_form(target: str, replaced_text: str, morphology: Morphology) -> str:
    """Return the form of `target` that ends like the inflected word that it replaces."""
    replaced_word = replaced_text.rpartition(" ")[2]
    if " " in target or len(morphology.find_lemmas(replaced_word)) == 1:
        return target
    for length in range(MAX_ENDING_LENGTH, 0, -1):
        for form in morphology.list_forms(target):
            if form.endswith(replaced_word[-length:]):
                return form
    return target
