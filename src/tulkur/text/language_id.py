"""Language identification with py3langid's model. A line is rejected only on strong evidence."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from threading import Lock, Thread
from typing import Any, NamedTuple

import numpy as np

from tulkur.errors import TulkurError
from tulkur.text.languages import Language
from tulkur.utils.jit import jit_function

log = logging.getLogger(__name__)
# The log-probability by which another language must lead, per square root of the line's bytes.
MARGIN = 1.5
RELATED_LANGUAGE_MARGIN = 4.0
MIN_LINE_BYTES = 20  # without names and the words that both sides contain
BATCH_SIZE = 4096
RELATED_LANGUAGE_GROUPS = """bs hr sr sl; cs sk; da no nn sv; is fo; es gl an ext oc ca; pt gl;
it vec lij; id ms; af nl; bg mk; ru be uk; ar arz ary; zh wuu yue; xh zu; lv ltg; tr az crh;
fr wa gcr gcf; en pcm; hi mr ne"""
_LOAD_LOCK = Lock()
_IDENTIFIER_CODES = {"nb": "no", "iw": "he", "fil": "tl"}
_WORD_PUNCTUATION = ",.;:!?()"
Pairs = Sequence[Sequence[Any]]


class NgramModel(NamedTuple):
    """An automaton that matches byte n-grams, and naive Bayes weights for those n-grams."""

    transitions: np.ndarray  # [rows * 256]: the next state for a row and a byte
    state_rows: np.ndarray  # [states]: the row of `transitions`
    state_features: np.ndarray  # [states]: the matched n-gram, or -1
    weights: np.ndarray  # float32 [features, languages]
    priors: np.ndarray  # [languages]


class Identifier(NamedTuple):
    """The model, and the language code of each of its classes."""

    model: NgramModel
    codes: list[str]


def preload_identifier() -> None:
    """Load the model in the background. That takes a second, mostly without holding the GIL."""
    Thread(target=load_identifier, daemon=True).start()


def load_identifier() -> Identifier:
    """Return the identifier, which is loaded once per process."""
    with _LOAD_LOCK:
        return _read_identifier()


@cache
def _read_identifier() -> Identifier:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    library_model = LanguageIdentifier.from_model_file(MODEL_FILE)
    model = NgramModel(
        transitions=np.asarray(library_model.tk_nextmove),
        state_rows=np.asarray(library_model.tk_row),
        state_features=np.asarray(library_model.tk_output),
        weights=library_model.nb_ptc.astype(np.float32),
        priors=library_model.nb_pc,
    )
    return Identifier(model, library_model.nb_classes)


@jit_function
def _score_lines(text_bytes: np.ndarray, line_ends: np.ndarray, model: NgramModel) -> np.ndarray:
    """Return py3langid's scores, [lines, languages]. Its Python code is ten times slower."""
    scores = np.empty((len(line_ends), len(model.priors)), np.float32)
    feature_counts = np.zeros(len(model.weights), np.int32)
    line_features = np.empty(len(text_bytes), np.int64)
    for line_index, end in enumerate(line_ends):
        state = np.int64(0)
        distinct_count = 0
        start = line_ends[line_index - 1] if line_index else 0
        for offset in range(start, end):
            row = np.int64(model.state_rows[state])
            state = np.int64(model.transitions[row * 256 + text_bytes[offset]])
            feature = model.state_features[state]
            if feature >= 0:
                line_features[distinct_count] = feature
                distinct_count += 1 if feature_counts[feature] == 0 else 0
                feature_counts[feature] += 1
        line_scores = scores[line_index]
        line_scores[:] = model.priors
        for feature in line_features[:distinct_count]:
            log_count = np.log1p(np.float32(feature_counts[feature]))
            weights = model.weights[feature]
            feature_counts[feature] = 0
            for language in range(len(line_scores)):
                line_scores[language] += log_count * weights[language]
    return scores


def score_languages(lines: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return scores [lines, languages] and the UTF-8 byte count of each line [lines].

    A score is a log-probability divided by the square root of the byte count, so that margins are
    comparable across line lengths.
    """
    encoded_lines = [line.encode(errors="replace") for line in lines]
    byte_counts = np.array(list(map(len, encoded_lines)), np.int64)
    text_bytes = np.frombuffer(b"".join(encoded_lines), np.uint8)
    scores = _score_lines(text_bytes, byte_counts.cumsum(), load_identifier().model)
    return scores / np.sqrt(np.maximum(byte_counts, 1))[:, None], byte_counts


def get_identifier_code(language: str) -> str:
    """Return the identifier's code for a language tag."""
    code = Language(language).base
    return _IDENTIFIER_CODES.get(code, code)


def _get_related_languages(language: str) -> set[str]:
    groups = (group.split() for group in RELATED_LANGUAGE_GROUPS.split(";"))
    return {code for group in groups if language in group for code in group}


def _detect_majority_language(lines: Sequence[str]) -> str | None:
    """Return the language of most lines, or None if there is no clear majority."""
    codes = load_identifier().codes
    scores, byte_counts = score_languages(lines)
    votes = Counter(codes[index] for index in scores[byte_counts >= MIN_LINE_BYTES].argmax(axis=1))
    top_code = max(votes, key=votes.__getitem__, default="")
    vote_count = sum(votes[code] for code in _get_related_languages(top_code) | {top_code})
    return top_code if vote_count >= max(5, 0.6 * votes.total()) else None


def _detect_side_languages(pairs: Pairs) -> list[str | None]:
    return [_detect_majority_language([pair[side] for pair in pairs]) for side in (0, 1)]


def resolve_languages(
    noisy_sample: Pairs, clean_sample: Pairs, declared_languages: Sequence[str] | None
) -> list[str | None]:
    """Return the identifier's code for the source and the target, or None if it cannot check one.

    Without `declared_languages`, they are detected in `clean_sample`, or else in `noisy_sample`.

    Raises:
        TulkurError: If the sides of a sample are swapped, or a side is in another language.
    """
    noisy_codes = _detect_side_languages(noisy_sample)
    clean_codes = _detect_side_languages(clean_sample)
    codes = [clean or noisy for clean, noisy in zip(clean_codes, noisy_codes, strict=True)]
    if declared_languages:
        codes = [get_identifier_code(language) for language in declared_languages]
    for name, detected_codes in (("the corpus", noisy_codes), ("the clean corpus", clean_codes)):
        if all(codes) and detected_codes == codes[::-1] != codes:
            source_code, target_code = codes
            raise TulkurError(
                f"the sides of {name} look like {target_code} and {source_code}, where "
                f"{source_code} and {target_code} are expected. Swap them, or check --langs."
            )
    for side, code in enumerate(codes):
        lines = [pair[side] for pair in clean_sample or noisy_sample]
        if code and code not in load_identifier().codes:
            log.warning("The language identifier does not support %s, so it is not checked.", code)
            codes[side] = None
        elif code and len(lines) > 20 and _detect_other_language(lines, code).mean() > 0.9:
            side_name = ("source", "target")[side]
            raise TulkurError(
                f"over 90% of the sampled {side_name} lines are not in the language {code}. "
                "Check --langs, or add --skip language."
            )
    return codes


def _detect_other_language(lines: Sequence[str], language: str) -> np.ndarray:
    """Return bool [lines]: whether another language leads `language` by more than its margin."""
    scores, byte_counts = score_languages(lines)
    codes = np.array(load_identifier().codes)
    is_related = np.isin(codes, list(_get_related_languages(language)))
    margins = np.where(is_related, RELATED_LANGUAGE_MARGIN, MARGIN)
    expected_scores = scores[:, codes == language].max(axis=1)
    has_better_language = (scores - margins).max(axis=1) > expected_scores
    return np.asarray(has_better_language & (byte_counts >= MIN_LINE_BYTES))


def _remove_names(text: str, other_side: str, language: str) -> str:
    """Remove names, addresses and quoted titles, which are no evidence of a text's language."""
    other_words = {word.strip(_WORD_PUNCTUATION) for word in other_side.split()}
    words = [word for word in text.split() if word.strip(_WORD_PUNCTUATION) not in other_words]
    common_words = [word for word in words if language == "de" or not word[0].isupper()]
    return " ".join(common_words if 2 * len(common_words) >= len(words) else words).lower()


def detect_wrong_language(pairs: Pairs, languages: Sequence[str | None]) -> np.ndarray:
    """Return bool [pairs]: whether a side is clearly not in its language. None skips a side.

    A line that fails is checked again without its names, and counts only if it fails both times.
    """
    is_wrong = np.zeros(len(pairs), bool)
    for side, language in enumerate(languages):
        if not language:
            continue
        for start in range(0, len(pairs), BATCH_SIZE):
            lines = [pair[side] for pair in pairs[start : start + BATCH_SIZE]]
            suspect_indices = start + np.flatnonzero(_detect_other_language(lines, language))
            lines_without_names = [
                _remove_names(pairs[index][side], pairs[index][1 - side], language)
                for index in suspect_indices.tolist()
            ]
            is_wrong[suspect_indices[_detect_other_language(lines_without_names, language)]] = True
    return is_wrong
