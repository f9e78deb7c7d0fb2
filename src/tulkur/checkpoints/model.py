"""A model in memory, whatever format it came from."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tulkur.networks.base import NetworkConfig, Shapes
from tulkur.networks.inputs import STREAM_SEPARATOR
from tulkur.ops.interface import Floats, Ints
from tulkur.text.prompt import PromptFormat
from tulkur.text.tokenizer import Tokenizer


@dataclass
class Model:
    """A network's config and weights, with the tokenizers and prompt that it was trained with."""

    config: NetworkConfig
    weights: dict[str, Floats]  # as `config.shapes()` names them
    source: Tokenizer
    target: Tokenizer
    source_prefix: str = ""
    """Put before each source sentence unless the user gives another: T5's task, for one."""
    allows_unknown: bool = False
    """Whether search may choose the unknown token, as `transformers` lets it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """JSON values such as `source_language`, `target_language`, its origin."""
    factors: list[Tokenizer] = field(default_factory=list)
    shortlist: Path | None = None
    """The file that came with the model, and that search uses unless told otherwise."""

    @property
    def right_to_left(self) -> bool:
        """Whether it reads and writes backwards, with the end token still last."""
        return bool(self.metadata.get("right_to_left"))

    @property
    def prompt_format(self) -> PromptFormat:
        """The directions that the model translates, and the prefixes that select them."""
        metadata = self.metadata
        if (
            self.config.input_stream_count > 1
        ):  # such a model takes no prefix, so a token stays in its line
            metadata = metadata | {"language_tokens": []}
        tags_source = self.config.framing.source_tag is not None
        return PromptFormat.from_metadata(metadata, self.source, self.source_prefix, tags_source)

    def reverse_if_right_to_left(self, values: Any) -> Any:
        """Convert per-token `values`, a list or array, between reading order and model order.

        Each stream of ids is reversed separately, and its end token stays last.
        """
        if not self.right_to_left:
            return values
        separators = []
        if len(values) and isinstance(values[0], int | np.integer):
            separators = np.flatnonzero(np.asarray(values) == STREAM_SEPARATOR).tolist()
        reversed_values = values.copy()
        start = 0
        for end in (*separators, len(values)):
            reversed_values[start : end - 1] = values[start : end - 1][::-1]
            start = end + 1
        return reversed_values

    @property
    def suppressed_token_ids(self) -> Ints:
        """Target ids that search may not choose."""
        ids = {
            *self.target.control_token_ids,
            *range(self.target.size, self.config.target_vocabulary),
        }
        ids.discard(self.config.step_token)
        ids.discard(self.config.framing.source_bos_token)  # BART may generate it
        return np.array(sorted(ids if self.allows_unknown else ids | {self.target.unk_id}), "i4")

    def list_embedding_tokens(self) -> list[list[str]]:
        """Return a token for each row of the source and of the target embedding matrix."""
        row_counts = (self.config.source_vocabulary, self.config.target_vocabulary)
        return [
            (tokenizer.pieces or tokenizer.tokens)
            + [f"<unused{row}>" for row in range(tokenizer.size, row_count)]
            for tokenizer, row_count in zip((self.source, self.target), row_counts, strict=True)
        ]

    def checksum(self) -> int:
        """Return a CRC of the weights' values."""
        return sum(zlib.crc32(np.ascontiguousarray(weight)) for weight in self.weights.values())

    def describe(self) -> dict[str, Any]:
        """Return the metadata, directions, size and network config as JSON values."""
        description = dict(self.metadata)
        description.pop("task_prefixes", None)
        description["directions"] = self.prompt_format.describe_directions() or "unknown"
        description["parameters"] = sum(weight.size for weight in self.weights.values())
        description["source_prefix"] = self.source_prefix
        return description | self.config.as_json()

    def check(self) -> None:
        """Raise ValueError unless the parts fit together, since kernels trust their shapes."""
        check_weights(self.weights, self.config.get_shapes())
        for vocabulary, rows in (
            *zip(self.factors, self.config.factor_vocabularies, strict=True),
            (self.source, self.config.source_vocabulary),
            (self.target, self.config.target_vocabulary),
        ):
            if vocabulary.size > rows:
                raise ValueError(f"the vocabulary has {vocabulary.size} entries for {rows} rows")


def check_weights(weights: dict[str, Floats], shapes: Shapes) -> None:
    """Raise ValueError unless `weights` are finite, and have exactly the names and `shapes`."""
    for name in sorted(shapes.keys() ^ weights.keys()):
        raise ValueError(f"the weight {name} is {'missing' if name in shapes else 'surplus'}")
    for name, weight in weights.items():
        if weight.shape != shapes[name]:
            raise ValueError(
                f"the weight {name} has the shape {weight.shape}, expected {shapes[name]}"
            )
        if not np.isfinite(weight.sum()):
            raise ValueError(f"the weight {name} holds values that are not finite")
