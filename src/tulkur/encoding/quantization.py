"""Smoothing scales that suit BERT's outlier activations. See `ops/cpu/quantize.py`.

The rounding error is least when an input feature is scaled by sqrt(weight magnitude / activation
magnitude). The default scales assume that large weights read small activations, which does not hold
in two places:

- After a LayerNorm, the gain and the bias tell the magnitude of each feature.
- The feed-forward neurons with outlier activations also have large output weights, so the default
  would amplify them. They are not smoothed.
"""

import numpy as np

from tulkur.checkpoints.encoder_model import EncoderModel
from tulkur.networks.encoder import LM_HEAD
from tulkur.ops.cpu.prepacked import PrepackedWeights
from tulkur.ops.cpu.quantize import compute_smoothing_scales, pad_aligned, round_up_to_block
from tulkur.ops.cpu.weights import Int8Weights
from tulkur.ops.interface import Floats

MIN_ACTIVATION_MAGNITUDE = 0.3  # relative to the mean


def quantize_encoder(model: EncoderModel) -> Int8Weights:
    """Return the int8 weights of `model`, with every layer packed. Empties `model.weights`."""
    weights = Int8Weights(model.weights)
    if isinstance(model.weights, PrepackedWeights):
        return weights
    model.weights = {}  # so that packing a layer frees its float weight
    previous_norm = "encoder.input.norm"
    for index in range(model.config.encoder_layers):
        attention = f"encoder.{index}.self_attention"
        feed_forward = f"encoder.{index}.feed_forward"
        _pack_after_norm(weights, f"{attention}.query_key_value", previous_norm)
        weights.get_linear(f"{attention}.out", None)
        _pack_after_norm(weights, f"{feed_forward}.up", f"{attention}.norm")
        scales = compute_smoothing_scales(weights.float_weights[f"{feed_forward}.down.weight"])
        _pack_linear(weights, f"{feed_forward}.down", np.sign(scales))
        previous_norm = f"{feed_forward}.norm"
    if model.config.has_lm_head:
        _pack_after_norm(weights, f"{LM_HEAD}.up", previous_norm)
        weights.get_linear(f"{LM_HEAD}.down", None)
        weights.get_output_projection(model.config.head)
    weights.get_embeddings("embedding")
    del weights.float_weights["embedding"]
    return weights


def _pack_after_norm(weights: Int8Weights, name: str, norm_name: str) -> None:
    float_weights = weights.float_weights
    magnitudes = np.hypot(float_weights[f"{norm_name}.weight"], float_weights[f"{norm_name}.bias"])
    magnitudes = np.maximum(magnitudes / (magnitudes.mean() or 1), MIN_ACTIVATION_MAGNITUDE)
    scales = compute_smoothing_scales(float_weights[f"{name}.weight"])
    _pack_linear(weights, name, np.copysign(np.sqrt(np.abs(scales) / magnitudes), scales))


def _pack_linear(weights: Int8Weights, name: str, smoothing_scales: Floats) -> None:
    padded_size = round_up_to_block(len(smoothing_scales))
    weights.get_linear(name, pad_aligned(smoothing_scales, padded_size))
