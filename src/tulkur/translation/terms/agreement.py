"""Makes the article and adjective before an enforced term agree with it.

A model writes the article of the noun that it expects, and copies a term after any article. With
the term deleted from the source, it scores the phrase as a language model does.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, islice, product

import numpy as np
import regex

from tulkur.text.masked_spans import MaskedSpan
from tulkur.text.morphology import Morphology, get_morphology
from tulkur.text.sentences import Range
from tulkur.text.term_matching import Term, locate_terms
from tulkur.translation.assembly import get_id_pairs
from tulkur.translation.candidates import Candidate, Request, remask_request
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.segmentation import Segmenter
from tulkur.translation.terms.splicing import replace_text
from tulkur.utils.replacements import Replacement, apply_replacements

MAX_WORD_FORM_COUNT = 7  # enough for a German article or possessive
MAX_LENGTH_DIFFERENCE = 2
MIN_GAIN = 0.5  # nats; of the term and what follows it
MAX_LOSS = 3.0  # nats; of the sentence, given its whole source

_PRECEDING_WORDS = regex.compile(r"(?r)(?<![\w'’-])(?:(?P<word>\p{L}+) ){1,2}[\w-]*")


def inflect_modifiers(
    engine: InferenceEngine,
    segmenter: Segmenter,
    requests: Sequence[Request],
    candidates: Sequence[Candidate],
) -> list[Candidate]:
    """Return each candidate with the best forms of the words before its request's `terms`."""
    tokenizer = engine.model.target
    replacements = _choose_variants(engine, segmenter, requests, candidates)
    edited = {
        index: replace_text(candidates[index], edits, tokenizer)
        for index, edits in enumerate(replacements)
        if edits
    }
    # The judgment of a model that does not know the term is noise, which its source contradicts.
    compared = [
        candidate._replace(request=requests[index])
        for index in edited
        for candidate in (candidates[index], edited[index])
    ]
    score_pairs = batched(engine.score_targets(get_id_pairs(engine, compared))[0], 2, strict=True)
    results = list(candidates)
    for index, (old_scores, new_scores) in zip(edited, score_pairs, strict=True):
        if new_scores.sum() >= old_scores.sum() - MAX_LOSS:
            results[index] = edited[index]
    return results


def _choose_variants(
    engine: InferenceEngine,
    segmenter: Segmenter,
    requests: Sequence[Request],
    candidates: Sequence[Candidate],
) -> list[list[Replacement]]:
    """Return each candidate's edits that the model prefers without the term in its source."""
    morphology = get_morphology(segmenter.target_base_language)
    tokenizer = engine.model.target
    # The index of a candidate, and the variants of one of its phrases.
    choices: list[tuple[int, list[Replacement]]] = []
    pairs = []
    tail_starts = []  # for each pair, the position of the first target token after the modifiers
    for index, (request, candidate) in enumerate(zip(requests, candidates, strict=True)):
        text = candidate.text
        ranges = locate_terms(request.terms, text, morphology.language)
        for term, term_range in zip(request.terms, ranges, strict=True):
            if not term_range or morphology.is_verb(term.targets[0]):
                continue
            variants = list(_iter_variants(text, term_range, ranges, morphology))
            if len(variants) > 1:
                choices.append((index, variants))
                source_ids = _delete_term(request, term, segmenter).segment.ids
                for variant in variants:
                    ids = [
                        *tokenizer.encode_text(apply_replacements(text, [variant])),
                        tokenizer.eos_id,
                    ]
                    tail_starts.append(len(tokenizer.encode_text(text[: variant[0]] + variant[2])))
                    pairs.append((source_ids, ids[: engine.target.max_tokens]))
    token_scores = engine.score_targets(pairs)[0]
    scores = (
        (float(values.sum()), float(values[start:].sum()))
        for values, start in zip(token_scores, tail_starts, strict=True)
    )
    replacements: list[list[Replacement]] = [[] for _ in candidates]
    for index, variants in choices:
        totals, tails = np.array(list(islice(scores, len(variants)))).T
        # Another article must be favored by the term, and not only be more frequent.
        totals[1:][tails[1:] < tails[0] + MIN_GAIN] = -np.inf
        if best := int(totals.argmax()):
            replacements[index].append(variants[best])
    return replacements


def _delete_term(request: Request, term: Term, segmenter: Segmenter) -> Request:
    masked = request.segment.masked.add_spans([MaskedSpan(term.start, term.end, "standalone", "")])
    return remask_request(request, masked, segmenter)


def _iter_variants(
    text: str, term_range: Range, term_ranges: Sequence[Range | None], morphology: Morphology
) -> Iterator[Replacement]:
    """Yield the words before a term as they are, and then in each other combination of forms."""
    start, end = term_range
    previous_end = max(
        (other[1] for other in term_ranges if other and other[1] <= start), default=0
    )
    match = _PRECEDING_WORDS.match(text, 0, start)
    if not match or regex.match(r"[\w-]", text, pos=end):  # only a compound's head has agreement
        return
    spans = []
    word_forms: list[list[str]] = []
    for word_start, word_end in sorted(match.spans("word"), reverse=True):
        forms = _list_modifier_forms(text[word_start:word_end], word_start == 0, morphology)
        if word_start < previous_end or len(forms) == 1:
            break
        spans.append((word_start, word_end))
        word_forms.insert(0, forms)
    for words in product(*word_forms) if spans else ():
        yield spans[-1][0], spans[0][1], " ".join(words)


def _list_modifier_forms(word: str, starts_sentence: bool, morphology: Morphology) -> list[str]:
    """Return `word` and its forms of a similar length, unless it is a verb."""
    lemma = morphology.find_lemmas(word.lower() if starts_sentence else word)[-1]
    if morphology.is_verb(lemma):
        return [word]
    forms = [
        word[0] + form[1:]
        for form in morphology.list_forms(lemma)
        if form[0] == word[0].lower() and abs(len(form) - len(word)) <= MAX_LENGTH_DIFFERENCE
    ]
    if word[0] + word[1:].lower() not in forms:  # the forms are those of a homograph
        return [word]
    return list(dict.fromkeys([word, *forms]))[:MAX_WORD_FORM_COUNT]
