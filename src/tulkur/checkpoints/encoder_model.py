"""A text encoder in memory: its network, its tokenizer and its sentence embedding head."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tulkur.checkpoints.parsing import ConfigFile
from tulkur.networks.encoder import EncoderConfig
from tulkur.ops.interface import Floats
from tulkur.text.edit_tags import EditTag

if TYPE_CHECKING:
    import tokenizers

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Projection = Literal["Identity", "Tanh", "ReLU", "Sigmoid", "GELU", "Normalize"]
"""The activation of a linear layer after pooling, or L2 normalization."""


class EncoderCheckpoint(NamedTuple):
    """What an importer reads. The tokenizer puts one special token at each end of a text."""

    config: EncoderConfig
    weights: dict[str, Floats]
    tokenizer: tokenizers.Tokenizer
    family: str


class EmbeddingConfig(ConfigFile):
    """How a text becomes an input, and how its hidden states become a sentence vector."""

    max_length: int  # in tokens, with the special ones and the prefix
    prefix: str = ""
    pooling: tuple[PoolingMode, ...] = ("mean",)  # the results are concatenated
    pools_prefix: bool = True
    projections: tuple[Projection, ...] = ()
    is_sentence_model: bool = False  # whether it was trained for sentence vectors


@dataclass
class EncoderModel:
    """A checkpoint with its sentence-transformers modules."""

    config: EncoderConfig
    weights: dict[str, Floats]
    tokenizer: tokenizers.Tokenizer
    embedding: EmbeddingConfig
    projection_weights: dict[str, Floats]  # `N.weight` and `N.bias` for `embedding.projections[N]`
    family: str
    digest: str  # of the weights and both configs
    head_weights: dict[str, Floats] = field(default_factory=dict)  # of a classifier over tokens
    tags: tuple[EditTag, ...] = ()  # the classes of an edit tagger

    @property
    def sentence_width(self) -> int:
        """The dimension of a sentence vector."""
        width = self.config.width * len(self.embedding.pooling)
        for index, projection in enumerate(self.embedding.projections):
            if projection != "Normalize":
                width = len(self.projection_weights[f"{index}.weight"])
        return width

    @property
    def mask_id(self) -> int | None:
        """The id of the mask token, if the vocabulary has one."""
        token_ids = map(self.tokenizer.token_to_id, ("<mask>", "[MASK]"))
        return next((token_id for token_id in token_ids if token_id is not None), None)

    @property
    def default_layer(self) -> int:
        """The layer whose token vectors align words best.

        For 12 layers it is 8 in a masked language model (Jalili Sabet et al. 2020), and 7 after
        training for sentence vectors.
        """
        twelfths = 7 if self.embedding.is_sentence_model else 8
        return max(1, round(self.config.encoder_layers * twelfths / 12))

    def describe(self) -> dict[str, Any]:
        """Return the origin, the sizes and the sentence embedding head as JSON values."""
        config = self.config
        weights = [*self.weights.values(), *self.projection_weights.values()]
        return {
            "origin": f"Hugging Face {self.family}",
            "type": "encoder",
            "parameters": sum(weight.size for weight in weights),
            "vocabulary": config.source_vocabulary,
            "width": config.width,
            "encoder_layers": config.encoder_layers,
            "heads": config.heads,
            "encoder_feed_forward": config.encoder_feed_forward,
            "max_length": self.embedding.max_length,
            "encoder_layer": self.default_layer,
            "encoder_prefix": self.embedding.prefix,
            "pooling": list(self.embedding.pooling),
            "projections": list(self.embedding.projections),
            "sentence_width": self.sentence_width,
        }
