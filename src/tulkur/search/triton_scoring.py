"""Candidate selection on the device: for ensembles, shortlists and target prefixes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tulkur.ops.interface import Ints
from tulkur.ops.triton.logits import GpuHead
from tulkur.search.beam import NO_TOKEN


class ModelOutput(NamedTuple):
    """The decoder output of one model of the ensemble."""

    head: GpuHead
    hidden: Tensor  # [sentences * beam_size, hidden_size]
    weight: float  # in the ensemble


def select_candidates(
    outputs: Sequence[ModelOutput],
    k: int,
    suppressed_ids: Ints,
    shortlists: Tensor | None,
    forced_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the ids and the scores [rows, k] of each row's best tokens, best first.

    Args:
        shortlists: [sentences, size], the allowed ids, padded with NO_TOKEN.
        forced_ids: [rows], the only candidate of a row, or NO_TOKEN.
    """
    head = outputs[0].head
    weights = [output.weight for output in outputs]
    logits = [output.head.compute_logits(output.hidden) for output in outputs]
    is_single_model = weights == [1.0]
    log_probabilities = None
    if shortlists is not None:
        ids, scores = _select_from_shortlists(logits, weights, shortlists, k)
    elif is_single_model:
        ids, scores, _ = head.select_top_k(logits[0], k, suppressed_ids)
    else:
        log_probabilities = _sum_log_probabilities(logits, weights)
        ids, scores, normalizers = head.select_top_k(log_probabilities, k, suppressed_ids)
        scores += normalizers  # an ensemble's scores are not renormalized
    if forced_ids is None:
        return ids, scores
    if log_probabilities is None:
        log_probabilities = _sum_log_probabilities(logits, weights)
    forced_ids = forced_ids[:, None]
    forced_scores = torch.full_like(scores, -torch.inf)
    forced_scores[:, :1] = log_probabilities.gather(1, forced_ids.clamp(min=0).long())
    is_forced = forced_ids != NO_TOKEN
    return torch.where(is_forced, forced_ids, ids), torch.where(is_forced, forced_scores, scores)


def _sum_log_probabilities(logits: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = logits[0].log_softmax(-1, dtype=torch.float32).mul_(weights[0])
    for model_logits, weight in zip(logits[1:], weights[1:], strict=True):
        total.add_(model_logits.log_softmax(-1, dtype=torch.float32), alpha=weight)
    return total


def _select_from_shortlists(
    logits: Sequence[Tensor], weights: Sequence[float], shortlists: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """As in Marian, each model's softmax is over the sentence's shortlist alone."""
    beam_size = len(logits[0]) // len(shortlists)
    allowed_ids = shortlists[:, None].expand(-1, beam_size, -1).flatten(0, 1)
    is_padding = allowed_ids == NO_TOKEN
    allowed_ids = allowed_ids.clamp(min=0).long()
    allowed_logits = [
        model_logits.gather(1, allowed_ids).masked_fill_(is_padding, -torch.inf)
        for model_logits in logits
    ]
    scores, columns = _sum_log_probabilities(allowed_logits, weights).topk(k)
    return allowed_ids.gather(1, columns).int(), scores
