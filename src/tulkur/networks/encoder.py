"""The Transformer without a decoder, as in BERT (Devlin et al. 2019)."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, override

from tulkur.networks.base import Shapes
from tulkur.networks.transformer import (
    PositionEncoding,
    Sublayer,
    Transformer,
    TransformerConfig,
)
from tulkur.ops.interface import Ops, Tensor, View

STACK = "encoder"
LM_HEAD = "lm_head"
FIRST_TOKEN_STATES = "first_token_states"  # the cache entry of `finish_first_tokens`


class EncoderConfig(TransformerConfig):
    """The sizes of a post-norm encoder with learned positions."""

    decoder_layers: Literal[0] = 0
    decoder_feed_forward: int = 0
    output_bias: bool = False
    norm_position: Literal["post"] = "post"
    final_norm: Literal[False] = False
    embedding_norm: Literal[True] = True
    positions: PositionEncoding = "learned"
    scale_embeddings: bool = False
    has_lm_head: bool = False
    """Whether it has the layers that predict a masked token. They require `output_bias`."""

    @override
    def layer_shapes(self) -> Shapes:
        shapes = super().layer_shapes()
        if self.has_lm_head:
            for module in ("up", "down", "norm"):
                rank = 1 if module == "norm" else 2
                shapes[f"{LM_HEAD}.{module}.weight"] = (self.width,) * rank
                shapes[f"{LM_HEAD}.{module}.bias"] = (self.width,)
        return shapes

    @override
    def build(self) -> TransformerEncoder:
        return TransformerEncoder(self)


def format_states_name(layer: int) -> str:
    """Return the name of the cache entry for the output of `layer`."""
    return f"hidden_states.{layer}"


class TransformerEncoder(Transformer):
    """Computes hidden states. Layers are numbered from 1, and 0 is the normalized embeddings."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.self_attention[STACK] = replace(self.attention, transient_keys=True)

    def compute_states(
        self,
        ops: Ops[Tensor, View],
        view: View,
        layers: Collection[int],
        prepare_last_layer: bool = False,
    ) -> None:
        """Cache the output [rows, width] of each of `layers`, and compute no layer above them.

        With `prepare_last_layer`, also cache the last layer's input, keys and values, for
        `finish_first_tokens`.
        """
        last_index = self.config.encoder_layers - 1
        if prepare_last_layer:
            layers = {*layers, last_index}
        embedded = ops.embed(self.embeddings[STACK])
        residual, operand = ops.add_norm(embedded, None, self._build_norm(f"{STACK}.input"), True)
        for layer in range(max(layers) + 1):
            if layer > 0:
                sublayers = self._build_encoder_layer(ops, STACK, view, layer - 1)
                residual, operand = self._apply_sublayers(ops, sublayers, residual, operand)
            if layer in layers:
                ops.cache_encoder_state(residual, view, format_states_name(layer))
        if prepare_last_layer:
            projected = ops.linear(operand, f"{STACK}.{last_index}.self_attention.query_key_value")
            ops.remember(projected, self.attention, view, 0)

    def finish_first_tokens(self, ops: Ops[Tensor, View], view: View) -> None:
        """Run the last layer on each sequence's first token, which is all that CLS pooling reads.

        `view` has one query for each sequence. The output is cached as FIRST_TOKEN_STATES.
        """
        residual, _ = self._run_last_layer(ops, view)
        ops.cache_encoder_state(residual, view, FIRST_TOKEN_STATES)

    def predict_first_tokens(self, ops: Ops[Tensor, View], view: View) -> Tensor:
        """Like `finish_first_tokens`, but return the operand [sequences, width] for the logits."""
        _, operand = self._run_last_layer(ops, view)
        hidden = self._apply_feed_forward(ops, LM_HEAD, operand, operand)
        _, operand = ops.add_norm(hidden, None, self._build_norm(LM_HEAD), True)
        return operand

    def _run_last_layer(self, ops: Ops[Tensor, View], view: View) -> tuple[Tensor, Tensor]:
        def attend_to_cache(name: str, operand: Tensor, _residual: Tensor) -> Tensor:
            projected = ops.linear(operand, f"{name}.query_key_value")
            return ops.linear(ops.attend(projected, self.attention, view, 0), f"{name}.out")

        last_index = self.config.encoder_layers - 1
        states = ops.read_encoder_state(view, format_states_name(last_index))
        residual, operand = ops.add_norm(states, None, None, True)
        self_attention, feed_forward = self._build_encoder_layer(ops, STACK, view, last_index)
        sublayers = [self_attention._replace(forward=attend_to_cache), feed_forward]
        return self._apply_sublayers(ops, sublayers, residual, operand)

    def _apply_sublayers(
        self, ops: Ops[Tensor, View], sublayers: list[Sublayer], residual: Tensor, operand: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the operand after `sublayers`."""
        for name, forward in sublayers:
            update = forward(name, operand, residual)
            residual, operand = ops.add_norm(residual, update, self._build_norm(name), True)
        return residual, operand
