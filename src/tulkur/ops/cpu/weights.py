"""A model's weights, quantized to int8 on first use."""

from collections.abc import Mapping
from threading import Lock

import numpy as np

from tulkur.ops.cpu.embeddings import PackedEmbeddings, pack_embeddings
from tulkur.ops.cpu.prepacked import Int8Tensors, PrepackedWeights
from tulkur.ops.cpu.quantize import PackedWeights, pack_weights
from tulkur.ops.cpu.screening import SignCodes, build_sign_codes
from tulkur.ops.cpu.shortlist import build_token_table
from tulkur.ops.interface import Floats, OutputProjection

TOKEN_TABLE_KEY = "token_table"
SIGN_CODES_KEY = "sign_codes"


class Int8Weights:
    """The weights that all workers of a model share. A matrix is packed when first traced."""

    def __init__(self, weights: Mapping[str, Floats]) -> None:
        if isinstance(weights, PrepackedWeights):
            tensors = weights.tensors
        else:
            float_weights = {
                name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()
            }
            out_features = {name: len(weight) for name, weight in weights.items()}
            tensors = Int8Tensors({}, float_weights, out_features)
        self.tensors = tensors  # the disk cache stores these, so all derived arrays belong there
        self.float_weights = tensors.float_weights
        self.out_features = tensors.out_features  # unpadded
        self._packed = tensors.packed
        self._lock = Lock()

    def get_embeddings(self, name: str) -> PackedEmbeddings:
        """Return the embedding matrix `name` for lookups."""
        key = f"{name}.lookup"
        with self._lock:
            if key not in self._packed:
                self._packed[key] = pack_embeddings(self.float_weights[name])
            return self._packed[key]

    def get_linear(self, name: str, smoothing_scales: Floats | None) -> PackedWeights:
        """Return the packed linear layer `name`. Packing releases its float32 weight.

        `smoothing_scales` are those of another layer that reads the same input, if there is one.
        """
        with self._lock:
            if name not in self._packed:
                weight = self.float_weights.pop(f"{name}.weight")
                bias = self.float_weights.get(f"{name}.bias")
                self._packed[name] = pack_weights(weight, bias, smoothing_scales)
            return self._packed[name]

    def get_output_projection(self, head: OutputProjection) -> PackedWeights:
        """Return the packed output projection."""
        with self._lock:
            if head.table not in self._packed:
                weight = self.float_weights[head.table]
                bias = self.float_weights[head.bias] if head.bias else None
                self._packed[head.table] = pack_weights(weight, bias, logits_scale=head.scale)
            return self._packed[head.table]

    def get_token_table(self, head: OutputProjection) -> np.ndarray:
        """Return the output projection in the layout that shortlists read."""
        packed = self.get_output_projection(head)
        with self._lock:
            if TOKEN_TABLE_KEY not in self._packed:
                self._packed[TOKEN_TABLE_KEY] = build_token_table(packed)
            return self._packed[TOKEN_TABLE_KEY]

    def get_sign_codes(self, head: OutputProjection) -> SignCodes:
        """Return the output projection in the layout that screening reads."""
        packed = self.get_output_projection(head)
        token_table = self.get_token_table(head)
        with self._lock:
            if SIGN_CODES_KEY not in self._packed:
                self._packed[SIGN_CODES_KEY] = build_sign_codes(packed, token_table)
            return self._packed[SIGN_CODES_KEY]
