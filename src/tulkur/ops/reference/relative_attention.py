"""Self-attention with relative position representations (Shaw et al. 2018), in PyTorch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tulkur.ops.interface import Attention
from tulkur.ops.reference.cache_view import ReferenceView


def attend_relatively(
    queries: Tensor,  # [groups, heads, queries, head_dim]
    keys: Tensor,  # [groups, heads, keys, head_dim]
    values: Tensor,  # [groups, heads, keys, head_dim]
    attention: Attention,
    view: ReferenceView,
    weights: Mapping[str, Tensor],
) -> Tensor:
    """Return the attention output [groups, heads, queries, head_dim]."""
    assert attention.representations is not None
    key_table, value_table = (weights[name].to(queries.dtype) for name in attention.representations)
    max_distance = len(key_table) // 2
    table_rows = view.key_offsets.clamp(-max_distance, max_distance) + max_distance
    scores = queries @ keys.mT  # [groups, heads, queries, keys]
    table_rows = table_rows[:, None].expand_as(scores)
    scores = scores + (queries @ key_table.T).gather(-1, table_rows)
    mask = view.get_attention_mask(attention.causal, None, None)
    probabilities = (scores.float() * attention.scale + mask).softmax(-1)
    # The total probability [groups, heads, queries, offsets] of the keys at each clipped offset.
    totals = torch.zeros(*scores.shape[:-1], len(value_table), device=scores.device)
    totals = totals.scatter_add(-1, table_rows, probabilities)
    return probabilities.to(values.dtype) @ values + totals.to(values.dtype) @ value_table
