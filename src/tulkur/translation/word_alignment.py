"""A soft word alignment between a sentence and its translation, from the model's own scores.

A target word corresponds to source words if it attends to them, is spelled like one of them, or
becomes improbable when they are deleted from the source. A pretrained encoder may add evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import regex

from tulkur.ops.interface import Floats
from tulkur.text.scripts import UNSPACED_SCRIPTS
from tulkur.text.sentences import Range
from tulkur.text.tokenizer import Tokenizer

COPY_WEIGHT = 2.0  # relative to attention, which sums to 1
LOSS_SCALE = 10.0  # nats
MAX_FUNCTION_WORD_LENGTH = 4
# The weights of a range's features. They were fitted by softmax regression to 425 tagged phrases
# of t5-small's output, from software documentation and EUR-Lex.
WORD_COST = 5.6
ATTENTION_WEIGHT = 4.0
DELETION_WEIGHT = 5.3
WORD_COUNT_COST = 1.6
CHARACTER_COUNT_COST = 1.9
PUNCTUATION_COST = 1.8
LEADING_FUNCTION_WORD_COST = 2.9
TRAILING_FUNCTION_WORD_COST = 1.4
HYPHEN_COST = 1.8
# These were fitted in the same way, to 700 phrases of t5-small's output and of references.
ENCODER_WEIGHT = 19.4
ENCODER_WORD_COST = 3.6
ENCODER_GAP_WEIGHT = 4.0  # relative to `WordAlignment.weights`

_WORD = regex.compile(
    rf"⟦\d+⟧|[{UNSPACED_SCRIPTS}]\p{{M}}*|\d+(?:[.,]\d+)+|[[\w\p{{N}}]--[{UNSPACED_SCRIPTS}]]+",
    regex.VERSION1,
)
_CLAUSE_PUNCTUATION = regex.compile(r"[\p{Terminal_Punctuation}()\"„“”«»]")


class Words:
    """The words of a text. Hyphens and apostrophes separate words, and a Han character is one."""

    def __init__(self, text: str) -> None:
        self.text = text
        matches = list(_WORD.finditer(text))
        self.forms = [match[0] for match in matches]
        self.starts = [match.start() for match in matches]
        self.ends = [match.end() for match in matches]

    def __len__(self) -> int:
        return len(self.forms)

    def get_gap(self, index: int) -> Range:
        """Return the range between the word `index` and the one before it."""
        start = self.ends[index - 1] if index else 0
        end = self.starts[index] if index < len(self) else len(self.text)
        return start, end

    def list_gaps(self) -> list[str]:
        """Return the text before each word, and after the last."""
        ranges = zip([0, *self.ends], [*self.starts, len(self.text)], strict=True)
        return [self.text[start:end] for start, end in ranges]

    def assign_tokens(self, ids: Sequence[int], tokenizer: Tokenizer) -> Floats:
        """Return a [words, tokens] matrix that is 1 where a token is part of a word.

        `ids` may spell a slightly different text, such as one without placeholders.
        """
        from rapidfuzz.distance import Levenshtein

        spellings = [_spell_token(tokenizer, token) for token in ids]
        spelled_text = "".join(spellings)
        # The word of each character. The index after the last word stands for none.
        word_indices = np.full(len(self.text), len(self))
        for index, (start, end) in enumerate(zip(self.starts, self.ends, strict=True)):
            word_indices[start:end] = index
        spelled_word_indices = np.full(len(spelled_text), len(self))
        opcodes = Levenshtein.opcodes(spelled_text, self.text.replace("\0", " ")).as_list()
        for operation, spelled_start, spelled_end, start, end in opcodes:
            if operation in ("equal", "replace"):
                spelled_word_indices[spelled_start:spelled_end] = word_indices[start:end]
        token_indices = np.arange(len(ids)).repeat(list(map(len, spellings)))
        matrix = np.zeros((len(self) + 1, len(ids)), np.float32)
        matrix[spelled_word_indices, token_indices] = 1
        return matrix[:-1]


def _spell_token(tokenizer: Tokenizer, token: int) -> str:
    subword = tokenizer.tokens[token]
    if token == tokenizer.unk_id or subword.startswith("<0x"):
        return "\ufffd"
    return (
        f" {subword}"
        if tokenizer.placeholder_style == "pretokenized"
        else subword.replace("▁", " ")
    )


def _sum_ranges(values: np.ndarray) -> np.ndarray:
    """Return the matrix whose entry [start, end] is the sum of `values[start:end]`."""
    sums = np.zeros(len(values) + 1)
    sums[1:] = values.cumsum()
    return sums - sums[:, None]


def _mark_punctuation(words: Words) -> np.ndarray:
    """Return 1 for each gap of `words` that has clause punctuation, and 0 for the others."""
    gaps = words.list_gaps()
    return np.array([1 if gap != " " and _CLAUSE_PUNCTUATION.search(gap) else 0 for gap in gaps])


class EncoderAlignment(NamedTuple):
    """The evidence of a pretrained encoder."""

    weights: Floats  # [target words, source words]: the mean of the softmax over each axis
    reliability: float  # from 0, as in a language that the encoder does not know, to 1


@dataclass(frozen=True)
class WordAlignment:
    source: Words
    target: Words
    weights: Floats
    """[target words, source words]; each row sums to 1."""
    deletion_losses: dict[Range, Floats]
    """For a range of source words: the log-probability that each target word loses without it."""
    encoder_alignment: EncoderAlignment | None = None

    @classmethod
    def from_attention(
        cls, source: Words, target: Words, attention: Floats, deletion_losses: dict[Range, Floats]
    ) -> WordAlignment:
        """`attention` is [target words, source words]."""
        weights = attention + 1e-6
        weights /= np.sqrt(weights.sum(axis=0))  # some words draw attention from all
        weights /= weights.sum(axis=1, keepdims=True)
        source_forms = np.array([form.lower() for form in source.forms], str)
        target_forms = np.array([form.lower() for form in target.forms], str)
        weights += COPY_WEIGHT * np.equal.outer(target_forms, source_forms).astype(np.float32)
        weights /= weights.sum(axis=1, keepdims=True)
        return cls(source, target, weights, deletion_losses)

    def score_ranges(self, start: int, end: int) -> Floats:
        """Return [start, end] scores of each range of target words for these source words."""
        if not len(self.target):
            return np.full((1, 1), -np.inf)
        attention = self.weights[:, start:end].sum(axis=1)
        attention /= attention.max()
        losses = self.deletion_losses.get((start, end))
        dependence = attention if losses is None else 1 - np.exp(-losses.clip(min=0) / LOSS_SCALE)
        scores = _sum_ranges(
            ATTENTION_WEIGHT * attention + DELETION_WEIGHT * dependence - WORD_COST
        )
        if self.encoder_alignment:
            encoder_weights, reliability = self.encoder_alignment
            word_scores = ENCODER_WEIGHT * encoder_weights[:, start:end].sum(axis=1)
            scores += reliability * _sum_ranges(word_scores - ENCODER_WORD_COST)
        scores -= self._compute_shape_costs(start, end) + self._compute_edge_costs(start, end)
        boundaries = np.arange(len(scores))
        scores[boundaries <= boundaries[:, None]] = -np.inf
        return scores

    def _compute_shape_costs(self, start: int, end: int) -> Floats:
        """Return [start, end] costs for a length or punctuation unlike that of the source words."""
        source = self.source
        target = self.target
        expected_word_count = (end - start) * len(target) / len(source)
        costs = WORD_COUNT_COST * np.abs(_sum_ranges(np.ones(len(target))) - expected_word_count)

        source_lengths = np.array(list(map(len, source.forms)))
        target_lengths = np.array(list(map(len, target.forms)))
        expected_length = (
            source_lengths[start:end].sum() * target_lengths.sum() / source_lengths.sum()
        )
        length_ratios = _sum_ranges(target_lengths).clip(min=1) / expected_length
        costs += CHARACTER_COUNT_COST * np.abs(np.log(length_ratios))

        expected_count = _mark_punctuation(source)[start + 1 : end].sum()
        marks = _mark_punctuation(target)
        inner_counts = _sum_ranges(marks[:-1]) - marks[:, None]
        return costs + PUNCTUATION_COST * np.abs(inner_counts - expected_count)

    def _compute_edge_costs(self, start: int, end: int) -> Floats:
        """Return [start, end] costs for an edge at a hyphen, an article or a preposition."""
        source_forms = [form.lower() for form in self.source.forms[start:end]]
        is_function_word = np.array(
            [
                len(form) <= MAX_FUNCTION_WORD_LENGTH and form.lower() not in source_forms
                for form in self.target.forms
            ]
        )
        start_costs = np.where(np.array(self.target.list_gaps()) == "-", HYPHEN_COST, 0)
        end_costs = start_costs.copy()
        if len(source_forms[0]) > MAX_FUNCTION_WORD_LENGTH:
            start_costs[:-1][is_function_word] += LEADING_FUNCTION_WORD_COST
        if len(source_forms[-1]) > MAX_FUNCTION_WORD_LENGTH:
            end_costs[1:][is_function_word] += TRAILING_FUNCTION_WORD_COST
        return start_costs[:, None] + end_costs

    def score_gaps(self, source_index: int) -> Floats:
        """Score each target gap by how well it separates the two sides of a source gap."""
        distances = np.arange(len(self.source)) - source_index + 0.5
        sides = -np.sign(distances) * 0.5 ** np.abs(distances)
        word_scores = self.weights @ sides
        if self.encoder_alignment:
            encoder_weights, reliability = self.encoder_alignment
            word_scores += ENCODER_GAP_WEIGHT * reliability * (encoder_weights @ sides)
        return np.concatenate([[0], np.cumsum(word_scores)])

    def insert_word(self, word: str, source_index: int) -> WordAlignment:
        """Return the alignment with `word`, a copy of a source word, added to the target."""
        if source_index == len(self.source) - 1:
            index = len(self.target)
        else:
            index = int(self.score_gaps(source_index).argmax()) if source_index else 0
        start, end = self.target.get_gap(index)
        text = self.target.text
        follows_punctuation = self.source.text[slice(*self.source.get_gap(source_index))].strip(
            " \0"
        )
        offset = start if index and not follows_punctuation else end
        before = text[:offset]
        after = text[offset:]
        if before[-1:].isalnum() or before[-1:] in tuple(".,;:!?⟧"):
            before += " "
        if after[:1].isalnum() or after.startswith("⟦"):
            after = f" {after}"
        row = np.zeros(len(self.source), np.float32)
        row[source_index] = 1
        losses = {
            source_range: np.insert(values, index, 0)
            for source_range, values in self.deletion_losses.items()
        }
        encoder_alignment = self.encoder_alignment
        if encoder_alignment:
            encoder_weights = np.insert(encoder_alignment.weights, index, row, axis=0)
            encoder_alignment = encoder_alignment._replace(weights=encoder_weights)
        return replace(
            self,
            target=Words(before + word + after),
            weights=np.insert(self.weights, index, row, axis=0),
            deletion_losses=losses,
            encoder_alignment=encoder_alignment,
        )
