"""Lexically constrained decoding with dynamic beam allocation (Post and Vilar 2018).

A constraint is any inflected form of a term, as a word or as the head of a compound, so the model
chooses the form and the words that agree with it. Hypotheses are grouped into banks by their
progress, and the banks share the beam (Hu et al. 2019). Otherwise those that have paid for a term
would lose to those that have not.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice, product, zip_longest
from typing import NamedTuple

import numpy as np

from tulkur.ops.interface import Floats, Ints
from tulkur.search.guidance import GuidedStep
from tulkur.text.morphology import MIN_PART_LENGTH, Morphology
from tulkur.text.term_matching import Term, capitalize_term
from tulkur.text.tokenizer import Tokenizer

MAX_FORM_COUNT = 256  # of one term
MAX_UNINFLECTED_LENGTH = 3  # a word of a phrase that is this short is a function word
PROPOSALS_PER_HYPOTHESIS = 2
MIN_RELATIVE_ATTENTION = 0.6  # on a term, against the token of the text that has the most
_ANCHOR = "a-"  # text after it is tokenized as it is inside a word

type TokenTrie = dict[int, TokenTrie]


class TermTries(NamedTuple):
    """The token ids of a term's forms, by what precedes them."""

    capitalized: TokenTrie
    after_space: TokenTrie
    after_punctuation: TokenTrie  # or after a character of a script without spaces
    in_compound: TokenTrie
    verb_bases: frozenset[str]  # the forms of a separable verb that its particle follows
    particle: TokenTrie


class TermEncoder:
    """Builds and caches the tries of terms for one vocabulary and language."""

    def __init__(self, tokenizer: Tokenizer, morphology: Morphology) -> None:
        self.tokenizer = tokenizer
        self.morphology = morphology
        self.encode = lru_cache(4096)(self._encode)

    def can_spell(self, target: str) -> bool:
        """Return whether the vocabulary has the tokens for `target`."""
        return not self.tokenizer.has_unknown_tokens(target)

    def _encode(self, target: str) -> TermTries:
        """Return the tries of `target`. They lack the forms that the vocabulary cannot spell."""
        morphology = self.morphology
        forms = list(self._iter_phrase_forms(target))
        verb_bases: list[str] = []
        particles = []
        if parts := morphology.split_particle(target):
            particle, base = parts
            particles.append(particle)
            verb_bases += morphology.list_forms(base)
        spellings = [*forms, *verb_bases]
        capitalized = list(map(capitalize_term, spellings))
        if morphology.capitalizes_nouns:  # an infinitive can be a noun
            spellings.append(capitalized[0])
        compound_heads = []
        if morphology.has_compounds and morphology.language and not morphology.is_verb(target):
            compound_heads = [form[0].lower() + form[1:] for form in forms]
        return TermTries(
            self._build_trie(capitalized),
            self._build_trie(spellings),
            self._build_trie(spellings, _ANCHOR),
            self._build_trie(compound_heads, _ANCHOR),
            frozenset(verb_bases),
            self._build_trie(particles),
        )

    def _iter_phrase_forms(self, target: str) -> Iterator[str]:
        words = target.split(" ")
        max_word_form_count = math.ceil(MAX_FORM_COUNT ** (1 / len(words)))
        word_forms: list[tuple[str, ...]] = []
        for word in words:
            if len(words) > 1 and len(word) <= MAX_UNINFLECTED_LENGTH:
                word_forms.append((word,))
                continue
            forms = self.morphology.list_forms(word)
            if len(words) > 1 and len(forms) == 1:  # an adjective that agrees with its noun
                forms += self.morphology.list_forms(self.morphology.find_lemmas(word)[-1])[1:]
            word_forms.append(forms[:max_word_form_count])
        return map(" ".join, islice(product(*word_forms), MAX_FORM_COUNT))

    def _build_trie(self, texts: Sequence[str], anchor: str = "") -> TokenTrie:
        tokenizer = self.tokenizer
        anchor_ids = tokenizer.encode_text(anchor) if anchor else []
        trie: TokenTrie = {}
        for text in dict.fromkeys(texts):
            ids = tokenizer.encode_text(anchor + text)
            if ids[: len(anchor_ids)] != anchor_ids or tokenizer.unk_id in ids[len(anchor_ids) :]:
                continue
            node = trie
            for token in ids[len(anchor_ids) :]:
                node = node.setdefault(token, {})
        return trie


class _Cursor(NamedTuple):
    """A node in the trie of a missing term. Its tokens advance that term."""

    node: TokenTrie
    depth: int
    first_target: str | None = None  # the term that its tokens start; None inside a term


class _Progress(NamedTuple):
    """How far a hypothesis is with its terms."""

    missing_count: int
    partial_length: int  # tokens of a missing term that the hypothesis ends with
    has_verb_base: bool  # of a separable verb whose particle is still missing
    cursors: list[_Cursor]


class TermGuide:
    """A `Guide` that makes the translation of one sentence contain its terms."""

    def __init__(
        self,
        encoder: TermEncoder,
        find_missing_terms: Callable[[str], list[Term]],
        beam_size: int,
        starts_with_capital: bool,
        source_positions: Mapping[str, list[int]] | None = None,
        text_positions: slice = slice(None),
    ) -> None:
        """Create a guide.

        Args:
            find_missing_terms: Maps the text of a hypothesis to the terms that it lacks.
            starts_with_capital: Whether a term that starts the sentence gets a capital.
            source_positions: The source tokens of each term, by its first translation. With them,
                a term is forced only where the model attends to it.
            text_positions: The source tokens that are neither the prompt nor the end token.
        """
        self.needs_attention = source_positions is not None
        self._source_positions = source_positions
        self._text_positions = text_positions
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._find_missing_terms = find_missing_terms
        self._beam_size = beam_size
        self._starts_with_capital = starts_with_capital
        self._progress_cache: dict[tuple[int, ...], _Progress] = {}

    def propose_tokens(self, tokens: Ints) -> list[int]:
        """Return the tokens that start or continue a missing term after `tokens` [rows, length]."""
        progresses = map(self._get_progress, map(tuple, tokens.tolist()))
        nodes = {id(node): node for progress in progresses for node, *_ in progress.cursors}
        return list(chain(*nodes.values()))

    def rescore(self, step: GuidedStep) -> tuple[Ints, Floats]:
        """Keep the scores of the candidates that get a slot in the beam, and mask all others."""
        prefixes = list(map(tuple, step.tokens.tolist()))
        self._progress_cache = {prefix: self._get_progress(prefix) for prefix in prefixes}
        # Finished hypotheses leave the beam. A single row may be the start of the search.
        capacity = len(prefixes) if len(prefixes) > 1 else self._beam_size
        totals = step.cumulative_log_probs[:, None] + step.scores
        banks = defaultdict(list)
        for row, column in self._list_candidates(step, prefixes, totals, capacity):
            progress = self._get_progress((*prefixes[row], int(step.ids[row, column])))
            bank = (progress.missing_count, not progress.has_verb_base, -progress.partial_length)
            banks[bank].append((row, column))
        stripes = zip_longest(*(banks[bank] for bank in sorted(banks)))
        survivors = list(islice(filter(None, chain(*stripes)), capacity))
        if not survivors:  # every hypothesis ends without its terms
            return step.ids, step.scores
        scores = np.full_like(step.scores, -np.inf)
        for row, column in survivors:
            scores[row, column] = step.scores[row, column]
        return step.ids, scores

    def _list_candidates(
        self, step: GuidedStep, prefixes: list[tuple[int, ...]], totals: np.ndarray, capacity: int
    ) -> list[tuple[int, int]]:
        """Return rows and columns, best first: the best of all, of each row, and for each term."""
        eos_id = self._tokenizer.eos_id
        ranked = []
        candidates: set[tuple[int, int]] = set()
        for row, columns in enumerate((-step.scores).argsort(axis=1, kind="stable").tolist()):
            progress = self._get_progress(prefixes[row])
            ids = step.ids[row].tolist()
            columns = columns[: np.isfinite(step.scores[row]).sum()]
            if progress.missing_count:
                # It would have to append the term to a complete sentence.
                if not columns or ids[columns[0]] == eos_id:
                    continue
                columns = [column for column in columns if ids[column] != eos_id]
            ranked += [(row, column) for column in columns[:capacity]]
            candidates.update((row, column) for column in columns[:1])
            for node, _, target in progress.cursors:
                if target is None or self._attends_to_term(step, row, target):
                    advancing = ((row, column) for column in columns if ids[column] in node)
                    candidates.update(islice(advancing, PROPOSALS_PER_HYPOTHESIS))
        candidates.update(sorted(ranked, key=lambda position: -totals[position])[:capacity])
        return sorted(candidates, key=lambda position: (-totals[position], position))

    def _attends_to_term(self, step: GuidedStep, row: int, target: str) -> bool:
        if self._source_positions is None or step.attention is None:
            return True
        weights = step.attention[row]
        term_weight = weights[self._source_positions[target]].sum()
        return term_weight >= MIN_RELATIVE_ATTENTION * weights[self._text_positions].max(initial=0)

    def _get_progress(self, ids: tuple[int, ...]) -> _Progress:
        if ids not in self._progress_cache:
            self._progress_cache[ids] = self._compute_progress(ids)
        return self._progress_cache[ids]

    def _compute_progress(self, ids: tuple[int, ...]) -> _Progress:
        text = self._tokenizer.decode(ids[:-1] if ids[-1:] == (self._tokenizer.eos_id,) else ids)
        missing_terms = self._find_missing_terms(text)
        cursors = []
        parent = self._progress_cache.get(ids[:-1]) if ids else None
        if parent and parent.missing_count <= len(missing_terms):
            cursors = [
                _Cursor(child, depth + 1)
                for node, depth, _ in parent.cursors
                if (child := node.get(ids[-1]))
            ]
        partial_length = max((cursor.depth for cursor in cursors), default=0)
        has_verb_base = False
        needs_capital = self._starts_with_capital and not any(map(str.isalnum, text))
        word_end = text[-MIN_PART_LENGTH:]
        # Inside a term, another start would only spend the beam on stutters.
        targets = () if cursors else (term.targets[0] for term in missing_terms)
        for target in dict.fromkeys(targets):
            tries = self._encoder.encode(target)
            cursors.append(
                _Cursor(
                    tries.capitalized if needs_capital else tries.after_space,
                    0,
                    target,
                )
            )
            if text and not (text[-1].islower() or text[-1].isupper()):
                cursors.append(_Cursor(tries.after_punctuation, 0, target))
            elif len(word_end) == MIN_PART_LENGTH and word_end.isalpha():
                cursors.append(_Cursor(tries.in_compound, 0, target))
            if tries.verb_bases and not tries.verb_bases.isdisjoint(text.lower().split()):
                has_verb_base = True
                cursors.append(_Cursor(tries.particle, 0))
        return _Progress(len(missing_terms), partial_length, has_verb_base, cursors)
