"""Training the subword vocabulary and the factor vocabularies of a new model."""

import io
from collections import Counter
from collections.abc import Sequence
from itertools import batched

from sentencepiece import SentencePieceTrainer

from tulkur.errors import TulkurError
from tulkur.text.placeholders import NATIVE_PLACEHOLDERS, mask_pair
from tulkur.text.prompt import split_language_token
from tulkur.text.tokenizer import (
    EOS_TOKEN,
    UNK_TOKEN,
    SentencePieceTokenizer,
    Tokenizer,
    WordLevelTokenizer,
)
from tulkur.translation.codec import InputFormatError, strip_factors

MAX_SENTENCE_CHARACTERS = 1000  # longer sentences are truncated for vocabulary training
MAX_FACTOR_VALUES = 50_000
BYTE_TOKEN_COUNT = 256
MIN_CHARACTER_COVERAGE = 0.98  # the lower limit that SentencePiece accepts
MAX_CHARACTER_COVERAGE = 0.9999


def strip_source_factors(
    pairs: Sequence[tuple[str, str]], source_count: int, factor_count: int
) -> list[tuple[str, str]]:
    """Return `pairs` with the factors removed, and with multiple sources joined into one text.

    Raises:
        TulkurError: If more than half of the sources are malformed. Fewer are skipped.
    """
    stripped_pairs = []
    first_error = None
    for source, target in pairs:
        try:
            source_texts = strip_factors(source, source_count, factor_count)
        except InputFormatError as error:
            first_error = first_error or f"the source {source[:40]!r} is {error}"
        else:
            stripped_pairs.append((" ".join(source_texts), target))
    if 2 * len(stripped_pairs) < len(pairs):
        raise TulkurError(
            f"{len(pairs) - len(stripped_pairs)} of {len(pairs)} sampled source lines are "
            f"malformed; first error: {first_error}"
        )
    return stripped_pairs


def learn_factor_vocabularies(
    pairs: Sequence[tuple[str, str]], factor_count: int
) -> list[Tokenizer]:
    """Return a tokenizer for each factor, from source words such as `cats|cat|noun`."""
    if not factor_count:
        return []
    value_counts = [Counter[str]() for _ in range(factor_count)]
    for source, _ in pairs:
        for word in source.split():
            _, *values = word.rsplit("|", factor_count)
            if len(values) == factor_count:
                for counts, value in zip(value_counts, values, strict=True):
                    counts[value] += 1
    tokenizers: list[Tokenizer] = []
    for counts in value_counts:
        values = [value for value, _ in counts.most_common(MAX_FACTOR_VALUES)]
        tokenizers.append(WordLevelTokenizer(list(dict.fromkeys([EOS_TOKEN, UNK_TOKEN, *values]))))
    return tokenizers


def learn_vocabulary(
    pairs: Sequence[tuple[str, str]], vocab_size: int, language_tokens: Sequence[str] = ()
) -> Tokenizer:
    """Train a joint BPE vocabulary that is lossless: no normalization, and byte fallback.

    Each of `language_tokens` becomes one token, in addition to `vocab_size`.
    """
    if language_tokens:
        pairs = [(split_language_token(source)[1], target) for source, target in pairs]
    sentences = [
        sentence[:MAX_SENTENCE_CHARACTERS]
        for pair in pairs
        for sentence in mask_pair(*pair, "native")
    ]
    vocab_size += len(language_tokens)
    special_tokens = [*NATIVE_PLACEHOLDERS, *language_tokens]
    reserved_count = BYTE_TOKEN_COUNT + len([EOS_TOKEN, UNK_TOKEN, *special_tokens])
    character_counts = Counter[str]()
    for batch in batched(sentences, 1000, strict=False):
        character_counts.update("".join(batch))
    # With thousands of characters, as in Chinese, the rarest are encoded as bytes, so that a tenth
    # of the vocabulary remains for longer subwords.
    max_character_count = vocab_size - reserved_count - vocab_size // 10
    covered_count = sum(count for _, count in character_counts.most_common(max_character_count))
    coverage = min(MAX_CHARACTER_COVERAGE, covered_count / character_counts.total())
    if coverage <= MIN_CHARACTER_COVERAGE:
        coverage = MIN_CHARACTER_COVERAGE
        vocab_size = max(vocab_size, reserved_count + len(character_counts) + 1)
    model_file = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model_file,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=coverage,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_digits=True,
        user_defined_symbols=special_tokens,
        eos_id=0,
        unk_id=1,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model_file.getvalue())
