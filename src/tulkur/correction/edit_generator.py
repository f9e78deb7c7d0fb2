"""Generating candidate edits with a corrector's models, and computing the features of each."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tulkur.correction.candidates import Candidate, LineCandidates, describe_edit
from tulkur.correction.config import CorrectorConfig, resolve_model_path
from tulkur.correction.model_inputs import SentenceInput, split_line
from tulkur.correction.rare_words import RareWordGuard
from tulkur.correction.rewriter import Rewriter, extract_edits
from tulkur.correction.spellcheckers import open_hunspell
from tulkur.correction.spelling_corrector import (
    SpellingCorrector,
    SpellingSuggestion,
    read_word_counts,
)
from tulkur.correction.tag_edits import (
    compute_edit_log_odds,
    compute_error_log_odds,
    find_stronger_neighbors,
    propose_edits,
)
from tulkur.correction.trigram_model import TrigramModel
from tulkur.encoding.masked_lm import MaskedLanguageModel
from tulkur.encoding.tagger import TagLogOdds, load_tagger
from tulkur.ops.workers import BaseWorkers
from tulkur.text.edit_tags import TagVocabulary
from tulkur.text.json_tokenizer import JsonTokenizer
from tulkur.text.languages import Language
from tulkur.text.token_edits import TokenEdit, apply_token_edits
from tulkur.translation.settings import RuntimeSettings

MAX_EDIT_TOKENS = 6  # a longer edit usually means that a small model stopped copying its input
MAX_BATCH_SENTENCES = 8192
MAX_TAGGED_SENTENCES = 512  # a tagger's output takes about 100 kB for each
TOKEN_CACHE_SIZE = 1 << 16
# Large log-odds are unreliable, so each model's score also has a feature that saturates.
SATURATION_NATS = 3.0
MAX_JUDGE_GAIN = 12.0
MAX_TYPO_LOG_ODDS = 6.0
MIN_RIVAL_LOG_ODDS_DROP = 2.0

type _TaggerResults = list[tuple[TagLogOdds, TagVocabulary]]  # of each tagger, for one sentence


class _Sentence(NamedTuple):
    """A model input, and the distinct edits that were proposed for it so far."""

    tokens: list[str]
    words: list[str]  # each token after spell-check preprocessing, which may add a space
    candidates: list[tuple[TokenEdit, dict[str, float]]]
    rivals: dict[int, list[TokenEdit]]  # by index into `candidates`

    @property
    def edits(self) -> list[TokenEdit]:
        return [edit for edit, _ in self.candidates]


class EditGenerator:
    """Proposes edits with the models of `config`, and lets every model score each of them.

    Paths in `config` are relative to `directory`. An instance serves one thread at a time.
    """

    def __init__(self, config: CorrectorConfig, directory: Path, runtime: RuntimeSettings) -> None:
        self.config = config
        self.directory = directory
        self.rewriter = Rewriter(config, directory, runtime) if config.models else None
        self.taggers = [
            load_tagger(resolve_model_path(directory, name), runtime) for name in config.taggers
        ]
        self.judge = None
        if config.judge:
            self.judge = MaskedLanguageModel(resolve_model_path(directory, config.judge), runtime)
        self.trigrams = TrigramModel.load(directory / config.trigrams) if config.trigrams else None
        self.rare_word_guard = RareWordGuard(
            self.rewriter.tokenizer
            if self.rewriter
            else JsonTokenizer(self.taggers[0].tokenizer.to_str().encode())
        )
        self._suggest_spellings = self._load_spelling_corrector()

    def list_workers(self) -> list[BaseWorkers[Any]]:
        """Return the workers of all models."""
        translators = self.rewriter.translators if self.rewriter else []
        return [
            *(translator.engine.workers for translator in translators),
            *(encoder.workers for encoder in (*self.taggers, self.judge) if encoder),
        ]

    def _load_spelling_corrector(self) -> Callable[[str], list[SpellingSuggestion]]:
        if not self.config.dictionary:
            return lambda _: []
        word_counts = Counter[str]()
        if self.config.word_counts:
            word_counts = read_word_counts(self.directory / self.config.word_counts)
        spellchecker = open_hunspell(self.directory / self.config.dictionary)
        return lru_cache(TOKEN_CACHE_SIZE)(
            SpellingCorrector(spellchecker, word_counts).suggest_spellings
        )

    def _correct_spelling(self, token: str) -> SpellingSuggestion | None:
        """Return the likeliest intended spelling, or None if `token` is probably not a typo."""
        return next((entry for entry in self._suggest_spellings(token) if entry.log_odds > 0), None)

    def generate_candidates(self, lines: Sequence[str], tokenized: bool) -> list[LineCandidates]:
        """Split `lines` into sentences, and return the candidate edits of each line."""
        language = Language(self.config.language).base
        results = []
        inputs: list[tuple[LineCandidates, SentenceInput]] = []
        for line in lines:
            token_spans, sentences = split_line(
                line, language, tokenized, self.rare_word_guard.cannot_copy
            )
            candidates = LineCandidates(line, token_spans, [], [])
            results.append(candidates)
            inputs += [(candidates, sentence) for sentence in sentences]
        if self.config.checks_language:
            inputs = list(_skip_other_languages(inputs, language))
        pending_inputs = (
            (candidates, sentence) for candidates, sentence in inputs if sentence.editable_words
        )
        batch_size = MAX_TAGGED_SENTENCES if self.taggers else MAX_BATCH_SENTENCES
        for batch in batched(pending_inputs, batch_size, strict=False):
            batch_edits = self._generate_edits([sentence.tokens for _, sentence in batch])
            for (candidates, sentence), edits in zip(batch, batch_edits, strict=True):
                candidates.edits_by_sentence.append(
                    [
                        Candidate(
                            sentence.map_edit_to_line(edit),
                            features,
                            list(map(sentence.map_edit_to_line, rivals)),
                        )
                        for edit, features, rivals in edits
                        if sentence.allows_edit(edit)
                    ]
                )
        return results

    def correct_spelling(self, tokens: Sequence[str]) -> list[str]:
        """Return each token as the models read it, after spell-check preprocessing."""
        return [
            suggestion.text if (suggestion := self._correct_spelling(token)) else token
            for token in tokens
        ]

    def _generate_edits(self, token_lists: Sequence[list[str]]) -> list[list[Candidate]]:
        """Return the candidate edits of each token list."""
        sentences = [
            _Sentence(tokens, self.correct_spelling(tokens), [], {}) for tokens in token_lists
        ]
        sources = [" ".join(sentence.words) for sentence in sentences]
        rewriter_edits = []
        if self.rewriter:
            outputs = self.rewriter.rewrite_sources(sources)
            for sentence, output in zip(sentences, outputs, strict=True):
                edits = extract_edits(sentence.tokens, output)
                self._add_candidates(
                    sentence, (edit for edit in edits if not self._garbles_word(sentence, edit))
                )
                rewriter_edits.append(sentence.edits)
        if self.taggers:
            for sentence in sentences:
                self._add_spelling_candidates(sentence)
            self._run_taggers(sentences)
            self._find_rivals(sentences)
        if self.rewriter:
            all_edits = [sentence.edits for sentence in sentences]
            gains = self.rewriter.compute_gains(token_lists, sources, rewriter_edits, all_edits)
            for sentence, sentence_gains in zip(sentences, gains, strict=True):
                for (edit, features), gain in zip(sentence.candidates, sentence_gains, strict=True):
                    # It never reads a misspelled token, so it overrates the edit of one.
                    gain = min([gain, *self._list_spelling_log_odds(sentence.tokens, edit)])
                    features |= _describe_score("rewriter", gain)
        if self.judge:
            _run_judge("judge", self.judge, sentences)
        if self.trigrams:
            _run_judge("trigrams", self.trigrams, sentences)
        return [
            [
                Candidate(edit, features, sentence.rivals.get(index, ()))
                for index, (edit, features) in enumerate(sentence.candidates)
            ]
            for sentence in sentences
        ]

    def _add_spelling_candidates(self, sentence: _Sentence) -> None:
        """Add the spellchecker's edits. Only a judge can tell when a less probable one is right."""
        for index, token in enumerate(sentence.tokens):
            suggestions = self._suggest_spellings(token)
            for text, log_odds in suggestions:
                is_alternative = text != sentence.words[index]
                if is_alternative and not self.judge:
                    continue
                features = {"spelling_only": log_odds, "typo": min(log_odds, MAX_TYPO_LOG_ODDS)}
                if is_alternative:  # it trails the best suggestion by as much as without the limit
                    excess = max(suggestions[0].log_odds - MAX_TYPO_LOG_ODDS, 0)
                    features |= {"spelling_alternative": 1.0, "typo": log_odds - excess}
                edit = TokenEdit(index, index + 1, text.split())
                self._add_candidates(sentence, [edit])
                for other_edit, other_features in sentence.candidates:
                    if other_edit == edit:
                        other_features |= features

    def _tag_sentences(self, word_lists: Sequence[list[str]]) -> Iterator[_TaggerResults]:
        vocabularies = [tagger.vocabulary for tagger in self.taggers]
        outputs = [tagger.compute_log_odds(word_lists) for tagger in self.taggers]
        for sentence_outputs in zip(*outputs, strict=True):
            yield list(zip(sentence_outputs, vocabularies, strict=True))

    def _run_taggers(self, sentences: Sequence[_Sentence]) -> None:
        """Add the taggers' edits, and their mean log-odds for all but the spellchecker's edits."""
        all_results = self._tag_sentences([sentence.words for sentence in sentences])
        for sentence, results in zip(sentences, all_results, strict=True):
            tag_edits = [
                edit._replace(tokens=" ".join(edit.tokens).split())
                for result in results
                for edit in propose_edits(*result)
            ]
            self._add_candidates(sentence, tag_edits)
            for edit, features in sentence.candidates:
                if "spelling_only" not in features or edit in tag_edits:
                    features |= _describe_tagger_scores(results, edit)

    def _find_rivals(self, sentences: Sequence[_Sentence]) -> None:
        """Record each edit that the taggers reject once a stronger edit nearby is applied.

        Words are tagged independently, so `many letter` could become `a letters` otherwise.
        """
        word_lists = []
        checks = []
        for sentence in sentences:
            log_odds = [features.get("tagger", 0.0) for _, features in sentence.candidates]
            for index, neighbor in find_stronger_neighbors(sentence.edits, log_odds):
                edit, features = sentence.candidates[index]
                if "tagger" in features:
                    words = apply_token_edits(sentence.words, [neighbor])
                    offset = len(words) - len(sentence.words) if neighbor < edit else 0
                    word_lists.append(words)
                    checks.append((sentence, index, neighbor, edit.shift(offset), log_odds[index]))
        for (sentence, index, neighbor, shifted_edit, old_log_odds), results in zip(
            checks, self._tag_sentences(word_lists), strict=True
        ):
            new_log_odds = _describe_tagger_scores(results, shifted_edit)["tagger"]
            if new_log_odds < min(0, old_log_odds - MIN_RIVAL_LOG_ODDS_DROP):
                sentence.rivals.setdefault(index, []).append(neighbor)

    def _add_candidates(self, sentence: _Sentence, edits: Iterable[TokenEdit]) -> None:
        for edit in edits:
            if edit not in sentence.edits and is_safe_edit(sentence.tokens, edit):
                features = describe_edit(sentence.tokens, edit)
                if log_odds := self._list_spelling_log_odds(sentence.tokens, edit):
                    features["misspelled_word"] = 1.0
                    features["typo"] = min(*log_odds, MAX_TYPO_LOG_ODDS)
                sentence.candidates.append((edit, features))

    def _list_spelling_log_odds(self, tokens: list[str], edit: TokenEdit) -> list[float]:
        """Return the spellchecker's log-odds for each misspelled token that `edit` replaces."""
        suggestions = filter(None, map(self._correct_spelling, tokens[edit.start : edit.end]))
        return [suggestion.log_odds for suggestion in suggestions]

    def _garbles_word(self, sentence: _Sentence, edit: TokenEdit) -> bool:
        """Return whether `edit` miscopies a rare word, which the spellchecker did not replace."""
        old_tokens = sentence.tokens[edit.start : edit.end]
        kept_tokens = [token for token in old_tokens if not self._correct_spelling(token)]
        return self.rare_word_guard.garbles_rare_word(kept_tokens, edit.tokens)


def _run_judge(
    name: str, judge: MaskedLanguageModel | TrigramModel, sentences: Sequence[_Sentence]
) -> None:
    """Add a language model's gain as the feature `name`. The context has the corrected spelling."""
    pairs = []
    for tokens, words, candidates, _ in sentences:
        for edit, _ in candidates:
            original_words = [
                *words[: edit.start],
                *tokens[edit.start : edit.end],
                *words[edit.end :],
            ]
            pairs.append((original_words, apply_token_edits(words, [edit])))
    all_gains = iter(judge.compute_gains(pairs))
    for sentence in sentences:
        gains = [(edit[:2], next(all_gains)) for edit in sentence.edits]
        for (span, gain), (_, features) in zip(gains, sentence.candidates, strict=True):
            features |= _describe_score(name, max(-MAX_JUDGE_GAIN, min(gain, MAX_JUDGE_GAIN)))
            best_gain = max(other_gain for other_span, other_gain in gains if other_span == span)
            features[f"{name}_deficit"] = min(best_gain - gain, MAX_JUDGE_GAIN)


def _describe_tagger_scores(results: _TaggerResults, edit: TokenEdit) -> dict[str, float]:
    log_odds = fmean(compute_edit_log_odds(*result, edit) for result in results)
    # This is far above `log_odds` if other corrections compete with `edit`.
    error_log_odds = fmean(compute_error_log_odds(*result, edit.start) for result in results)
    return _describe_score("tagger", log_odds) | {"tagger_error": error_log_odds}


def _describe_score(name: str, score: float) -> dict[str, float]:
    return {name: score, f"{name}_saturated": SATURATION_NATS * math.tanh(score / SATURATION_NATS)}


def _skip_other_languages(
    inputs: Sequence[tuple[LineCandidates, SentenceInput]], language: str
) -> Iterator[tuple[LineCandidates, SentenceInput]]:
    """Yield the inputs that may be in `language`, and record the others in their candidates."""
    texts = [candidates.get_sentence_text(sentence) for candidates, sentence in inputs]
    is_other_language = find_other_languages(texts, language)
    for (candidates, sentence), is_skipped in zip(inputs, is_other_language, strict=True):
        if is_skipped:
            candidates.skipped_token_indices.extend(sentence.line_indices)
        else:
            yield candidates, sentence


def find_other_languages(texts: Sequence[str], language: str) -> list[bool]:
    """Return whether each text is clearly not in `language`, which the identifier may not know."""
    from tulkur.text import language_id

    code = language_id.get_identifier_code(language)
    if code not in language_id.load_identifier().codes:
        return [False] * len(texts)
    return language_id.detect_wrong_language([(text, "") for text in texts], [code]).tolist()


def is_safe_edit(tokens: list[str], edit: TokenEdit) -> bool:
    """Return false if `edit` changes nothing, is over-long, or has a replacement character.

    It must not change digits either, since a corrector cannot know that a number is wrong.
    """
    old_tokens = tokens[edit.start : edit.end]
    return (
        old_tokens != edit.tokens
        and max(len(old_tokens), len(edit.tokens)) <= MAX_EDIT_TOKENS
        and "\ufffd" not in "".join(edit.tokens)
        and _list_digits(edit.tokens) == _list_digits(old_tokens)
    )


def _list_digits(tokens: list[str]) -> list[str]:
    return [character for token in tokens for character in token if character.isdigit()]
