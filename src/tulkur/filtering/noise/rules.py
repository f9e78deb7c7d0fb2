"""The first stage: rules that need no model. Each leaves uncertain pairs to the later stages."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import median
from typing import Any

import numpy as np
import regex
from xxhash import xxh3_64_intdigest

from tulkur.filtering.noise.surface import compare_numbers, extract_letters
from tulkur.formats.reader import MALFORMED
from tulkur.text.placeholders import find_spans
from tulkur.text.words import split_words
from tulkur.utils.lines import UNDECODABLE

REJECTION_REASONS = (
    *("", "empty", "does not decode", "too long", "broken encoding", "no words"),
    *("untranslated copy", "length ratio", "markup", "wrong script", "numbers differ"),
    *("in a test set", "duplicate", "near duplicate", "wrong language", "repetition"),
    "malformed",
)
"""Their indices are stored, so new reasons go at the end."""
REASON_CODES = {reason: code for code, reason in enumerate(REJECTION_REASONS)}
PASSED = REASON_CODES[""]
RULE_RECORD = np.dtype(
    [("reason_code", "u1"), ("word_counts", "u4", 2), ("text_hash", "u8"), ("letter_hash", "u8")]
)
"""The layout of screened.bin. The hashes are 0 for a rejected pair."""

MAX_CHARACTERS_PER_WORD = 12  # times `max_words`, the limit on a side's characters
MAX_LENGTH_RATIO = 3.0
LENGTH_RATIO_SLACK = 15  # characters added to both lengths, so that short lines pass
SCRIPTS = """Latin Cyrillic Greek Arabic Hebrew Armenian Georgian Ethiopic Thaana Tibetan Devanagari
Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Thai Lao Khmer Myanmar Han
Hiragana Katakana Hangul""".split()
# UTF-8 decoded as Latin-1 or cp1252, the replacement character, and control characters.
_MOJIBAKE = re.compile(
    "[\ufffd\x00-\x08\x0e-\x1b\x80-\x84\x86-\x9f]|[ÂÃ][\xa1-\xbf€‚ƒ„†‡ˆ‰Š‹Œ˜™š›œžŸ](?<![A-Z]Ã.)"
    "|â€|ï»¿|(?:[ÐÑÎØÙ][\xa0-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ]){2}"
)
_SIDE_SEPARATOR = re.compile(r"\t|\|\|\|")
_TAG = re.compile(r"<(/?[a-zA-Z][\w:.-]{0,80})(?:\s[^<>]{0,2000})?/?>")
# Text with a character of these Unicode blocks is counted with `split_words`. They differ from
# `text.scripts.UNSPACED_SCRIPTS`: they include Tibetan and Bopomofo, and exclude half-width kana.
_SEGMENTED_BLOCKS = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
Rule = Callable[[str, str, str, str], bool]
"""Takes the source, the target and the letters of each. Returns whether the pair is rejected."""


def hash_text(text: str) -> int:
    """Return a 64-bit hash of `text` that is the same in every process."""
    return xxh3_64_intdigest(text.encode(errors="replace"))


def hash_sentences(corpora: Iterable[Iterable[Sequence[str]]]) -> set[int]:
    """Return the hash of each sentence's letters.

    A file that was read as plain text may hold pairs, so the sides of each line are hashed too.
    """
    texts = (text for corpus in corpora for pair in corpus for text in {*pair[:2]})
    parts = (part for text in texts for part in {text, *_SIDE_SEPARATOR.split(text)})
    return {hash_text(letters) for letters in map(extract_letters, parts) if letters}


def _count_words(text: str) -> int:
    if not text.isascii() and _SEGMENTED_BLOCKS.search(text):
        return len(split_words(text))
    return len(text.split())


def _compute_word_overlap(source: str, target: str) -> float:
    """Return the fraction of target words that also occur in the source."""
    source_words = set(source.split())
    target_words = target.split()
    return len([word for word in target_words if word in source_words]) / len(target_words)


def _compute_repeated_fraction(text: str) -> float:
    """Return the fraction of words in the longest run of a phrase that occurs 3 times or more."""
    words = text.split()
    if len(words) - len(set(words)) < max(4, len(words) / 4):
        return 0.0
    max_run_length = 0
    for period in range(1, min(7, len(words) // 3 + 1)):
        word_pairs = zip(words, words[period:], strict=False)
        matches = "".join(["1" if word == later_word else "0" for word, later_word in word_pairs])
        run_length = max(map(len, matches.split("0")))
        if run_length >= max(4, 2 * period):
            max_run_length = max(max_run_length, run_length)
    return max_run_length / len(words)


def _compile_rare_script_pattern(texts: Iterable[str]) -> regex.Pattern[str]:
    """Return a pattern for the scripts that each make up under 5% of the letters in `texts`."""
    letter_counts = Counter("".join(map(extract_letters, texts)))
    alphabet = "".join(letter_counts)
    rare_scripts = ""
    for name in SCRIPTS:
        script = rf"\p{{{name}}}"
        script_count = sum(letter_counts[letter] for letter in regex.findall(script, alphabet))
        if 20 * script_count < letter_counts.total():
            rare_scripts += script
    return regex.compile(f"[{rare_scripts}]" if rare_scripts else "(?!)")


class Rules:
    """The rule-based checks. The typical length ratio, overlap and scripts come from `sample`."""

    def __init__(
        self,
        sample: Sequence[Sequence[str]],
        max_words: int,
        test_sentence_hashes: Collection[int],
        skipped_checks: Collection[str],
    ) -> None:
        self.length_ratio = median(
            [len(target) / len(source) for source, target, *_ in sample] or [1.0]
        )
        # Related languages share many words.
        self.word_overlap = median([_compute_word_overlap(*pair[:2]) for pair in sample] or [1.0])
        self.rare_script_patterns = [
            _compile_rare_script_pattern(pair[side] for pair in sample) for side in (0, 1)
        ]
        self.max_words = max_words
        self.test_sentence_hashes = test_sentence_hashes
        checks: dict[str, tuple[str, Rule]] = {
            "encoding": ("broken encoding", self._has_mojibake),
            "words": ("no words", self._has_no_words),
            "copies": ("untranslated copy", self._is_copy),
            "ratio": ("length ratio", self._has_length_mismatch),
            "repetition": ("repetition", self._has_repetition),
            "markup": ("markup", self._has_tag_mismatch),
            "script": ("wrong script", self._has_wrong_script),
            "numbers": ("numbers differ", self._has_number_mismatch),
        }
        self.active_rules = [
            (REASON_CODES[reason], rule)
            for name, (reason, rule) in checks.items()
            if name not in skipped_checks
        ]
        if test_sentence_hashes:
            self.active_rules.append((REASON_CODES["in a test set"], self._is_in_test_set))

    def check_pairs(self, pairs: Sequence[Sequence[Any]]) -> np.ndarray:
        """Return a `RULE_RECORD` for each pair, with the reason of the first rule that it fails."""
        records = [self._check_pair(pair[0].strip(), pair[1].strip()) for pair in pairs]
        return np.array(records, RULE_RECORD)

    def is_usable(self, source: str, target: str) -> bool:
        """Return whether a pair of the clean corpus meets the minimum for training."""
        if not source or not target or UNDECODABLE in source + target or source == target:
            return False
        return max(len(source), len(target)) / MAX_CHARACTERS_PER_WORD <= self.max_words

    def _check_pair(self, source: str, target: str) -> tuple[int, tuple[int, int], int, int]:
        word_counts = (_count_words(source), _count_words(target))
        if not source or not target:
            return REASON_CODES["empty"], word_counts, 0, 0
        if MALFORMED in source:
            return REASON_CODES["malformed"], word_counts, 0, 0
        if UNDECODABLE in source or UNDECODABLE in target:
            return REASON_CODES["does not decode"], word_counts, 0, 0
        character_count = max(len(source), len(target))
        if max(*word_counts, character_count / MAX_CHARACTERS_PER_WORD) > self.max_words:
            return REASON_CODES["too long"], word_counts, 0, 0
        source_letters = extract_letters(source)
        target_letters = extract_letters(target)
        for reason_code, rule in self.active_rules:
            if rule(source, target, source_letters, target_letters):
                return reason_code, word_counts, 0, 0
        text_hash = hash_text(f"{source}\t{target}")
        letter_hash = hash_text(f"{source_letters}\t{target_letters}")
        return PASSED, word_counts, text_hash, letter_hash

    def _has_mojibake(self, source: str, target: str, *_: str) -> bool:
        return bool(_MOJIBAKE.search(source) or _MOJIBAKE.search(target))

    def _has_no_words(
        self, source: str, target: str, source_letters: str, target_letters: str
    ) -> bool:
        """Return whether a side has no letters outside tags, URLs and placeholders."""
        for text in (source, target):
            if "<" in text or "://" in text or "{" in text or "@" in text or "www." in text:
                for start, end, _ in reversed(find_spans(text)):
                    text = text[:start] + text[end:]
                if not extract_letters(text):
                    return True
        return not source_letters or not target_letters

    def _is_copy(self, source: str, target: str, source_letters: str, target_letters: str) -> bool:
        """Return whether all or much of the target is copied from the source.

        Capitalized words do not count, because names and titles are copied correctly.
        """
        if source_letters == target_letters:
            return True
        source_words = set(source.split())
        target_words = target.split()
        if len(target_words) < 8 or len(source_words.intersection(target_words)) < 5:
            return False
        copied_words = [word for word in target_words if word in source_words and word.islower()]
        is_lowercased = source.islower() and target.islower()  # so names count too
        max_fraction = (0.6 if is_lowercased else 0.3) + 2 * self.word_overlap
        max_copied_count = len(target_words) * max_fraction
        return len(copied_words) > max_copied_count or source_words.issuperset(target_words)

    def _has_repetition(self, source: str, target: str, *_: str) -> bool:
        """Return whether only one side repeats a phrase, as degenerate machine translation does."""
        fractions = [_compute_repeated_fraction(text) for text in (source, target)]
        return max(fractions) > 0.2 and min(fractions) < max(fractions) / 4

    def _has_length_mismatch(self, source: str, target: str, *_: str) -> bool:
        slack = LENGTH_RATIO_SLACK * min(1, self.length_ratio)
        lengths = (len(source) * self.length_ratio + slack, len(target) + slack)
        return max(lengths) > MAX_LENGTH_RATIO * min(lengths)

    def _has_tag_mismatch(self, source: str, target: str, *_: str) -> bool:
        """Return whether only one side has tags. A good translation may change some tags."""
        if "<" not in source and "<" not in target:
            return False
        return bool(_TAG.search(source)) != bool(_TAG.search(target))

    def _has_wrong_script(self, source: str, target: str, *side_letters: str) -> bool:
        """Return whether most letters of a side are in a rare script, apart from shared names."""
        texts = (source, target)
        for side, pattern in enumerate(self.rare_script_patterns):
            letters = side_letters[side]
            sampled_letters = letters[:: max(1, len(letters) // 8)]
            if pattern.search(sampled_letters):
                words = split_words(texts[side])
                unshared_text = "".join(word for word in words if word not in texts[1 - side])
                if 2 * len(pattern.findall(unshared_text)) > len(letters) > 3:
                    return True
        return False

    def _has_number_mismatch(self, source: str, target: str, *_: str) -> bool:
        """Return whether each side has more unmatched numbers than the sides share.

        A number that one side spells out is unmatched on the other side only, so it passes.
        """
        counts = compare_numbers(source, target)
        return min(counts.source_only, counts.target_only) > counts.shared

    def _is_in_test_set(self, source: str, target: str, *side_letters: str) -> bool:
        return any(hash_text(letters) in self.test_sentence_hashes for letters in side_letters)
