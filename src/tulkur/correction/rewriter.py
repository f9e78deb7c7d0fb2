"""A corrector's sequence-to-sequence models, which rewrite a sentence and score edits to it."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import load_model
from tulkur.correction.candidates import are_conflicting
from tulkur.correction.config import CorrectorConfig, resolve_model_path
from tulkur.text.token_edits import TokenEdit, apply_token_edits, compute_token_edits
from tulkur.text.word_tokenizer import tokenize
from tulkur.translation.rescoring import NBestList, add_feature, select_best_texts
from tulkur.translation.settings import RuntimeSettings
from tulkur.translation.translator import Translator

# Distant edits of a short word, such as an article, usually correct separate errors.
MAX_SHORT_WORD_LENGTH = 4
MAX_SHORT_WORD_MOVE = 3  # tokens


class Rewriter:
    """The ensembles of `config` in both directions. Its paths are relative to `directory`."""

    def __init__(self, config: CorrectorConfig, directory: Path, runtime: RuntimeSettings) -> None:
        def load_models(names: Sequence[str]) -> list[Model]:
            return [load_model(resolve_model_path(directory, name)) for name in names]

        self.config = config
        self.runtime = runtime
        self.right_to_left: Translator | None = None
        if config.right_to_left:
            self.right_to_left = self._create_ensemble(load_models(config.right_to_left))
        models = load_models(config.models)
        language_model = None
        if config.language_model and config.language_model_weight:
            (language_model,) = load_models([config.language_model])
        self.left_to_right = self._create_ensemble(models, language_model)
        self.tokenizer = models[0].target

    @property
    def translators(self) -> list[Translator]:
        """The left-to-right ensemble, and then the right-to-left one if there is one."""
        return list(filter(None, (self.left_to_right, self.right_to_left)))

    def _create_ensemble(
        self, models: list[Model], language_model: Model | None = None
    ) -> Translator:
        weights = [1 / len(models)] * len(models)
        if language_model is not None:
            models = [*models, language_model]
            weights.append(self.config.language_model_weight)
        source_prefix = self.runtime.source_prefix
        if source_prefix is None:  # a corrector has no translation direction to select
            source_prefix = models[0].source_prefix
        return Translator(
            models,
            weights=weights,
            beam=self.config.beam,
            max_length_factor=1.5,
            draft=True,
            split=False,
            protect=False,
            recase=False,
            source_prefix=source_prefix,
            precision=self.runtime.precision,
            device=self.runtime.device,
            threads=self.runtime.threads,
        )

    def generate_n_best_lists(self, sources: list[str]) -> list[NBestList]:
        """Return each source's n-best list, with one log-probability feature per direction."""
        n_best_lists = []
        results = self.left_to_right.stream(sources, warn=False, n_best=self.config.beam)
        for source, hypotheses in zip(sources, results, strict=True):
            texts = [hypothesis.text for hypothesis in hypotheses if not hypothesis.truncated]
            texts = texts or [source]
            n_best_lists.append(NBestList(texts, np.zeros((len(texts), 0))))
        for translator in self.translators:
            n_best_lists = add_feature(n_best_lists, sources, translator)
        return n_best_lists

    def rewrite_sources(self, sources: list[str]) -> list[str]:
        """Return the best output for each source, or the source if that output is truncated."""
        if self.right_to_left:
            n_best_lists = self.generate_n_best_lists(sources)
            return select_best_texts(n_best_lists, self.config.rescoring_weights)
        results = self.left_to_right.stream(sources, warn=False)
        return [
            source if best.truncated else best.text
            for source, (best, *_) in zip(sources, results, strict=True)
        ]

    def compute_gains(
        self,
        sentences: Sequence[list[str]],
        sources: Sequence[str],
        proposed_edits: Sequence[list[TokenEdit]],
        candidate_edits: Sequence[list[TokenEdit]],
    ) -> list[list[float]]:
        """Return the log-probability with each of `candidate_edits`, minus that without it.

        The sentence also has the `proposed_edits` of these models that do not conflict with it.
        """
        comparisons = [
            [_list_compared_pairs(tokens, source, proposed, edit) for edit in edits]
            for tokens, source, proposed, edits in zip(
                sentences, sources, proposed_edits, candidate_edits, strict=True
            )
        ]
        pairs = list(dict.fromkeys(chain.from_iterable(chain.from_iterable(comparisons))))
        scores = (score or 0.0 for score in self.left_to_right.score(pairs))
        log_probs = dict(zip(pairs, scores, strict=True))
        return [
            [log_probs[with_edit] - log_probs[without_edit] for with_edit, without_edit in entries]
            for entries in comparisons
        ]


def _list_compared_pairs(
    tokens: list[str], source: str, proposed_edits: list[TokenEdit], edit: TokenEdit
) -> list[tuple[str, str]]:
    """Return the pairs of `source` and a target with `edit`, and one without it."""
    other_edits = [other for other in proposed_edits if not are_conflicting(other, edit)]
    return [
        (source, " ".join(apply_token_edits(tokens, edits)))
        for edits in (sorted([*other_edits, edit]), other_edits)
    ]


def extract_edits(tokens: list[str], output: str) -> list[TokenEdit]:
    """Return the edits from `tokens` to a model's `output`."""
    # A model that was trained on raw text may attach punctuation to a word.
    source_tokens = set(tokens)
    output_tokens = []
    for word in output.split():
        output_tokens += [word] if word in source_tokens else tokenize(word)
    return _merge_moves(tokens, compute_token_edits(tokens, output_tokens))


def _merge_moves(tokens: list[str], edits: list[TokenEdit]) -> list[TokenEdit]:
    """Merge the two edits of each moved word, since one alone would lose or repeat the word."""
    merged: list[TokenEdit] = []
    for edit in edits:
        for index, earlier in enumerate(merged):
            if _is_move(tokens, earlier, edit):
                parts = [part.shift(-earlier.start) for part in (*merged[index:], edit)]
                new_tokens = apply_token_edits(tokens[earlier.start : edit.end], parts)
                merged[index:] = [TokenEdit(earlier.start, edit.end, new_tokens)]
                break
        else:
            merged.append(edit)
    return merged


def _is_move(tokens: list[str], first: TokenEdit, second: TokenEdit) -> bool:
    """Return whether one of the edits removes a word that the other one adds."""
    first_old, first_new, second_old, second_new = (
        {word.lower() for word in words if word.isalpha()}
        for edit in (first, second)
        for words in (tokens[edit.start : edit.end], edit.tokens)
    )
    moved_words = (first_old - first_new) & (second_new - second_old)
    moved_words |= (first_new - first_old) & (second_old - second_new)
    is_near = second.start - first.end <= MAX_SHORT_WORD_MOVE
    return any(is_near or len(word) > MAX_SHORT_WORD_LENGTH for word in moved_words)
