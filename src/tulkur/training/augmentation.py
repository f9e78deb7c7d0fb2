"""On-the-fly data augmentation, determined by the seed, the epoch and the example index."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.ops.interface import Ints
from tulkur.text.placeholders import MAX_PLACEHOLDERS, find_spans, mask_pair
from tulkur.text.tokenizer import Tokenizer
from tulkur.training.dataset import Example
from tulkur.training.hyperparameters import Hyperparameters

TextTransform = Callable[[str, str, random.Random], tuple[str, str]]
"""Maps a source and a target sentence to their augmented versions."""

SPECIAL_TOKEN_INITIALS = "<⟦>"  # control and byte tokens, placeholders, and language tokens
# An example's random key is cut into one uniform sample per text transform.
BITS_PER_SAMPLE = 20
SAMPLE_RANGE = 1 << BITS_PER_SAMPLE


class SubwordDropout:
    """An approximation of BPE-dropout on token ids: a subword may be split into two subwords."""

    def __init__(self, tokenizer: Tokenizer, probability: float) -> None:
        self.tokenizer = tokenizer
        self.probability = probability

    @cached_property
    def splits(self) -> dict[int, tuple[int, int]]:
        """For each splittable token id, the split whose rarer half is the most frequent."""
        token_ids = {
            token: token_id
            for token_id, token in enumerate(self.tokenizer.tokens)
            if token[:1] not in SPECIAL_TOKEN_INITIALS
            and token_id not in self.tokenizer.special_token_ids
        }

        def get_rarity(halves: tuple[str, str]) -> int:
            # The ids of merged subwords increase with rarity. Single characters count as frequent.
            return max(token_ids[half] if len(half) > 1 else 0 for half in halves)

        splits = {}
        for token, token_id in token_ids.items():
            candidates = [
                (token[:offset], token[offset:])
                for offset in range(1, len(token))
                if token[:offset] in token_ids and token[offset:] in token_ids
            ]
            if candidates:
                left, right = min(candidates, key=get_rarity)
                splits[token_id] = (token_ids[left], token_ids[right])
        return splits

    def __call__(self, token_ids: Ints, generator: random.Random) -> Ints:
        """Return `token_ids` with random tokens split. The halves may be split again."""
        splits = self.splits
        stack = token_ids.tolist()[::-1]
        output_ids = []
        while stack:
            token_id = stack.pop()
            if generator.random() < self.probability and token_id in splits:
                stack += splits[token_id][::-1]
            else:
                output_ids.append(token_id)
        return np.array(output_ids, np.int32)


class Augmenter:
    """Applies case noise, typos, placeholders and subword dropout to tokenized examples."""

    def __init__(self, model: Model, hyperparameters: Hyperparameters, max_length: int) -> None:
        self.model = model
        self.max_length = max_length
        self.has_subword_dropout = hyperparameters.subword_dropout > 0
        self.source_subword_dropout = SubwordDropout(model.source, hyperparameters.subword_dropout)
        self.target_subword_dropout = SubwordDropout(model.target, hyperparameters.subword_dropout)
        self.text_transforms: list[tuple[float, TextTransform]] = [
            (hyperparameters.case_noise, _change_case),
            (hyperparameters.typo_noise, _add_typo),
            (hyperparameters.marker_noise, self._add_placeholders),
        ]

    def __call__(self, example: Example, random_key: int) -> Example:
        """Return the augmented example, or `example` if the result would exceed `max_length`.

        The text transforms are selected from the bits of `random_key`, a 64-bit hash, so that most
        examples avoid the cost of seeding a generator.
        """
        transforms = [
            transform
            for index, (probability, transform) in enumerate(self.text_transforms)
            if (random_key >> (BITS_PER_SAMPLE * index)) % SAMPLE_RANGE / SAMPLE_RANGE < probability
        ]
        if not transforms and not self.has_subword_dropout:
            return example
        # Per-token weights, alignment links and factors refer to the original token positions.
        if (
            len(example.weights) > 1
            or len(example.links)
            or self.model.config.input_stream_count > 1
        ):
            return example
        generator = random.Random(random_key)
        source = example.source
        target = example.target
        if transforms:
            source, target = self._apply_text_transforms(source, target, transforms, generator)
        if self.has_subword_dropout:
            source = self.source_subword_dropout(source, generator)
            target = self.target_subword_dropout(target, generator)
        if max(len(source), len(target)) > self.max_length:
            return example
        return Example(source, target, example.weights)

    def _apply_text_transforms(
        self,
        source_ids: Ints,
        target_ids: Ints,
        transforms: Sequence[TextTransform],
        generator: random.Random,
    ) -> tuple[Ints, Ints]:
        """Decode both sides, transform the text and encode it. The source prefix is unchanged."""
        source_tokenizer = self.model.source
        target_tokenizer = self.model.target
        prefix_length = self._count_prefix_tokens(source_ids.tolist())
        source = source_tokenizer.decode(source_ids[prefix_length:-1].tolist())
        target = target_tokenizer.decode(target_ids[:-1].tolist())
        if not source.strip() or not target.strip():
            return source_ids, target_ids
        for transform in transforms:
            source, target = transform(source, target, generator)
        prefix_ids = source_ids[:prefix_length]
        new_source_ids = [*prefix_ids, *source_tokenizer.encode(source), source_tokenizer.eos_id]
        new_target_ids = [*target_tokenizer.encode(target), target_tokenizer.eos_id]
        return np.array(new_source_ids, np.int32), np.array(new_target_ids, np.int32)

    @cached_property
    def _direction_prefixes(self) -> list[list[int]]:
        """The ids of the prefix of each direction that the model records, longest first."""
        prompt_format = self.model.prompt_format
        prefixes = {prompt_format.format_prefix(*pair) for pair in prompt_format.directions}
        encoded_prefixes = (self.model.source.encode(prefix.strip()) for prefix in prefixes)
        return sorted(filter(None, encoded_prefixes), key=len, reverse=True)

    def _count_prefix_tokens(self, source_ids: list[int]) -> int:
        for prefix_ids in self._direction_prefixes:
            if source_ids[: len(prefix_ids)] == prefix_ids:
                return len(prefix_ids)
        return self.model.source.count_prefix_tokens(source_ids, self.model.source_prefix)

    def _add_placeholders(
        self, source: str, target: str, generator: random.Random
    ) -> tuple[str, str]:
        """Replace words that occur on both sides with placeholders, or else insert tags."""
        if find_spans(source) or find_spans(target):
            return source, target
        source_words = source.split(" ")
        target_words = target.split(" ")
        shared_words = [word for word in source_words if len(word) > 1 and word in target_words]
        placeholder_count = min(MAX_PLACEHOLDERS, 1 + int(generator.expovariate(0.6)))
        for index in range(placeholder_count):
            word = None
            if shared_words:
                word = shared_words.pop(generator.randrange(len(shared_words)))
            relative_position = generator.random()
            if word and word in source_words and word in target_words:
                for words in (source_words, target_words):
                    words[words.index(word)] = f"{{{index}}}"
            else:
                for words in (source_words, target_words):
                    words.insert(round(relative_position * len(words)), f"<x{index}/>")
        style = self.model.source.placeholder_style
        return mask_pair(" ".join(source_words), " ".join(target_words), style)


def _change_case(source: str, target: str, generator: random.Random) -> tuple[str, str]:
    """Uppercase both sides, or convert only the source to title case or lowercase."""
    match generator.randrange(3):
        case 0:
            return source.upper(), target.upper()
        case 1:
            return source.title(), target
        case _:
            return source.lower(), target


def _add_typo(source: str, target: str, generator: random.Random) -> tuple[str, str]:
    """Delete, double or swap one source letter, or remove the final period from both sides."""
    offsets = [offset for offset in range(len(source) - 1) if source[offset : offset + 2].isalpha()]
    if not offsets or generator.random() < 0.25:
        if source.endswith(".") and target.endswith("."):
            return source[:-1], target[:-1]
        return source, target
    offset = generator.choice(offsets)
    first = source[offset]
    second = source[offset + 1]
    replacement = generator.choice([first, first + first + second, second + first])
    return source[:offset] + replacement + source[offset + 2 :], target
