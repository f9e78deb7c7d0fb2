"""The protocols between networks and backends.

Sequences are packed: a tensor has one row for each token and no padding, and `AttentionMetadata`
says which rows belong together. Networks refer to weights by name, so that each backend can store
them in its own format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Activation = Literal["relu", "swish", "gelu", "gelu-tanh", "gelu-sigmoid"]
GateActivation = Literal["relu", "sigmoid", "tanh"]

START = -1
"""The decoder start token of a model that starts from a zero embedding."""


class Tokens(NamedTuple):
    """The input tokens of one forward pass."""

    ids: Ints  # [rows]
    positions: Ints  # [rows], from 0 in each sequence
    factors: Ints = np.zeros((0, 0), np.int32)  # [factors, rows]


class AttentionMetadata(NamedTuple):
    """The keys that each query attends to, in a paged KV cache with one token per slot.

    Group g has the query rows `query_starts[g]:query_starts[g + 1]`, and attends to the cache slots
    `key_slots[g, :key_counts[g]]`. In self-attention the queries are the last positions of their
    group's keys. Cached keys never move: reordering a beam reorders only `key_slots`.
    """

    query_starts: Ints  # [groups + 1]
    key_slots: Ints  # [groups, at least the maximum key count]
    key_counts: Ints  # [groups]
    new_slots: Ints  # [rows]: the slot to which `Ops.remember` writes each row


@dataclass(frozen=True)
class Embedding:
    """An embedding lookup, scaled, plus optional position embeddings."""

    table: str  # the name of a weight [vocabulary, width]
    scale: float = 1.0
    positions: str | None = None  # the name of learned position embeddings
    frequencies: Floats | None = None  # [width / 2], for sinusoidal position embeddings
    factor: int | None = None  # look up this factor of each token instead of its id
    dropout: bool = True

    def compute_sinusoids(self, position_count: int) -> Floats:
        """Compute the position embeddings [position_count, width]: all sines, then all cosines."""
        assert self.frequencies is not None
        angles = np.outer(np.arange(position_count, dtype=np.float32), self.frequencies)
        return np.hstack([np.sin(angles), np.cos(angles)])


@dataclass(frozen=True)
class Norm:
    """A normalization layer with the weights `name.weight` and, optionally, `name.bias`."""

    name: str
    subtract_mean: bool  # true for LayerNorm, false for RMSNorm
    epsilon: float


@dataclass(frozen=True)
class RelativeBias:
    """T5's learned attention bias for the offset from a query to a key."""

    table: str  # the name of a weight [buckets, heads]
    buckets: Ints  # [2 * max_distance + 1], indexed by the clipped offset + max_distance


@dataclass(frozen=True)
class Attention:
    """Multi-head scaled dot-product attention."""

    heads: int
    head_width: int
    scale: float
    causal: bool = False
    bias: RelativeBias | None = None
    # The weights [2 * max_distance + 1, head_width] that are added to the keys and to the values,
    # by the clipped offset from the query (Shaw et al. 2018).
    representations: tuple[str, str] | None = None
    reported: int = 0  # the number of leading heads whose mean weights give word alignments
    # Bidirectional self-attention over whole sequences, with no relative positions, whose keys no
    # later op reads. A backend may then take them from `projected`, and write no KV cache.
    transient_keys: bool = False


@dataclass(frozen=True)
class OutputProjection:
    """The output layer, by weight names: logits = scale * hidden @ table.T + bias."""

    table: str
    bias: str | None
    scale: float = 1.0


@dataclass(frozen=True)
class Objective:
    """The hyperparameters of the training loss."""

    label_smoothing: float = 0.0
    r_drop: float = 0.0
    """The weight of the R-Drop loss. If it is not 0, the rows are two copies of one batch."""


Tensor = TypeVar("Tensor")
View = TypeVar("View", contravariant=True)


class Ops(Protocol[Tensor, View]):
    """The operations of a forward pass. Each fuses the work between two matrix multiplications.

    An *operand* is a tensor that only `linear` and the output projection read, so a backend may
    store it quantized. A *view* is a backend's form of `AttentionMetadata`, with its cache.
    """

    def embed(self, embedding: Embedding) -> Tensor:
        """Return the embeddings [rows, width] of the tokens of this pass."""

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool, /
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and the operand norm(residual + update), [rows, width].

        The new stream is the normalized sum if `keep_normalized`, and otherwise the sum. It may
        overwrite `residual`.
        """

    def linear(self, operand: Tensor, name: str) -> Tensor:
        """Return operand @ weight.T + bias, for `name.weight` and the optional `name.bias`."""

    def activate(self, inner: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Return the operand activation(inner), or if `gated` activation(left) * right half."""

    def remember(self, projected: Tensor, attention: Attention, view: View, layer: int) -> None:
        """Write the keys and values in the last columns of `projected` to the KV cache."""

    def attend(self, projected: Tensor, attention: Attention, view: View, layer: int) -> Tensor:
        """Attend to the KV cache with the queries in the first columns of `projected`.

        Returns:
            An operand [rows, heads * head_width].
        """

    def operand(self, values: Tensor, linear_name: str, /) -> Tensor:
        """Convert `values` to an operand for the linear layer `linear_name`.

        Training applies variational dropout, with one mask for all positions of a sequence.
        """

    def get_vector(self, name: str) -> Tensor:
        """Return the weight `name` [width], which `combine` broadcasts over the rows."""

    def split(self, values: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Split `values` along the columns, into tensors of `widths` columns."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate `parts` along the columns."""

    def normalize(self, values: Tensor, norm: Norm) -> Tensor:
        """Apply `norm` to each row of `values` [rows, width]."""

    def combine(
        self,
        a: Tensor | None,
        b: Tensor | None = None,
        c: Tensor | None = None,
        then: GateActivation | None = None,
    ) -> Tensor:
        """Return then(a + b * c), elementwise. A missing `a` or `b` is 0, and a missing `c` 1."""

    def mix(self, gate: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Interpolate elementwise: return gate * old + (1 - gate) * new."""

    def scan(
        self,
        step: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        start: Sequence[Tensor | int],
        view: View,
        name: str,
        reverse: bool = False,
    ) -> Sequence[Tensor]:
        """Run step(*inputs, *states) along each sequence, and return its results for all rows.

        `step` returns the new states, followed by any other outputs. A sequence continues from the
        states cached under `name`. A new one begins with `start`, in which an integer stands for a
        zero state of that size.
        """

    def running_mean(self, values: Tensor, view: View, name: str, reverse: bool = False) -> Tensor:
        """Return the cumulative mean [rows, width] in each sequence, from its end if `reverse`."""

    def cache_encoder_state(self, values: Tensor, view: View, name: str) -> None:
        """Cache the encoder states `values` [rows, width] under `name`, for the decoder."""

    def read_encoder_state(self, view: View, name: str, last: bool = False) -> Tensor:
        """Read the encoder state [rows, width] at each row's first key, or at its `last` key."""

    def attend_additively(self, queries: Tensor, view: View, name: str, reported: bool) -> Tensor:
        """Apply Bahdanau attention to the encoder states `name.keys` and `name.values`.

        It is valid only in the step of a scan. A score is tanh(query + key) @ the weight
        `name.vector`. If `reported`, the attention weights give word alignments.
        """


class TrainableOps(Ops[Tensor, View], Protocol[Tensor, View]):
    """The operations of a backend that also computes gradients."""

    def dropout(self, values: Tensor) -> Tensor:
        """Apply elementwise dropout to `values` [rows, width], at the rate of this pass."""

    def loss_gradient(
        self,
        head: OutputProjection,
        hidden: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        objective: Objective,
        /,
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the token losses, and its gradient with respect to `hidden`.

        The gradients of the weights of `head` are added to their `.grad`.

        Args:
            hidden: [rows, width], the decoder output.
            targets: [rows], the target ids.
            token_weights: [rows], the weight of each row's loss.
        """


ForwardFn = Callable[[Ops[Any, Any], Sequence[Any], Any], Any]
"""A forward pass, from (ops, source views, target view) to the output operand."""


class ShortlistBatch(NamedTuple):
    """The allowed tokens of each row: `ids[i, :counts[i]]`, where `i = lists[row]`."""

    lists: Ints  # [rows]
    ids: Ints  # [shortlists, the maximum count]
    counts: Ints  # [shortlists]


class Session(Protocol):
    """The caches and buffers of one inference worker."""

    def reserve(self, slot_counts: Sequence[int], /) -> None:
        """Grow the caches to `slot_counts`: one count for each source, then one for the target."""

    def run(
        self,
        forward: ForwardFn,
        tokens: Tokens,
        metadata: Sequence[AttentionMetadata],
        attention: Floats | None = None,
        /,
    ) -> Any:
        """Run `forward` on `tokens`, and return hidden states that are valid until the next call.

        Args:
            metadata: One entry for each source, then one for the target.
            attention: [rows, keys of the first source], filled with the alignment weights.
        """

    def read_encoder_states(self, name: str, slot_count: int, /) -> Floats:
        """Return a copy [slot_count, width] of the first source's cached encoder states `name`."""

    def top_k(
        self, hidden: Any, k: int, suppressed_ids: Ints, may_screen: bool = False, /
    ) -> tuple[Ints, Floats]:
        """Return the best ids and their log-probabilities [rows, k], in descending order.

        `suppressed_ids` are never returned, but still count in the softmax. With `may_screen`, a
        backend may restrict each row, and its softmax, to the tokens that it estimates as likely.
        """

    def log_probabilities(self, hidden: Any) -> Floats:
        """Return the log-probabilities [rows, vocabulary]."""

    def token_scores(self, hidden: Any, token_ids: Ints, /) -> Floats:
        """Return the log-probability [rows] of each row's token in `token_ids`."""

    def score_shortlist(self, hidden: Any, shortlists: ShortlistBatch, /) -> Floats:
        """Return log-probabilities [rows, maximum count] within each shortlist, padded by -inf."""


def compute_offsets(counts: NDArray[np.integer] | Sequence[int]) -> Ints:
    """Return the start offsets of packed sequences of lengths `counts`, followed by the total."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def compute_packed_positions(counts: Ints) -> Ints:
    """Return each row's position [sum(counts)] within packed sequences of lengths `counts`."""
    offsets = compute_offsets(counts)
    return np.arange(offsets[-1], dtype=np.int32) - np.repeat(offsets[:-1], counts)


def build_packed_metadata(query_counts: Ints, key_counts: Ints) -> AttentionMetadata:
    """Return the metadata of complete sequences whose keys are contiguous, as in training."""
    key_starts = compute_offsets(key_counts)
    key_positions = np.minimum(np.arange(key_counts.max(), dtype=np.int32), key_counts[:, None] - 1)
    return AttentionMetadata(
        query_starts=compute_offsets(query_counts),
        key_slots=key_starts[:-1, None] + key_positions,
        key_counts=key_counts,
        new_slots=np.arange(key_starts[-1], dtype=np.int32),
    )
