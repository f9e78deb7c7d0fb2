"""The reference ops for training: dropout, and the loss with its gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from tulkur.ops.interface import (
    Embedding,
    Norm,
    Objective,
    OutputProjection,
    Tokens,
    TrainableOps,
)
from tulkur.ops.reference.cache_view import ReferenceView
from tulkur.ops.reference.ops import ReferenceOps, compute_logits

LOGITS_PER_BLOCK = 1 << 27


class TrainingOps(ReferenceOps, TrainableOps[Tensor, ReferenceView]):
    """Applies dropout to the embeddings and to each residual update, as Marian does."""

    def __init__(
        self, weights: Mapping[str, Tensor], tokens: Tokens, dropout: float, seed: int
    ) -> None:
        ReferenceOps.__init__(self, weights, tokens)
        self.rate = dropout
        self._seed = seed
        self._generator: torch.Generator | None = None
        self._sequence_masks: dict[str, Tensor] = {}  # [sequences, width] for each linear layer

    def _sample_dropout_mask(self, *shape: int, device: torch.device) -> Tensor:
        """Return a tensor of `shape` whose elements are 0 or 1 / (1 - rate)."""
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed(self._seed)
        keep_probability = 1 - self.rate
        mask = torch.empty(shape, device=device)
        return mask.bernoulli_(keep_probability, generator=self._generator).div_(keep_probability)

    def dropout(self, values: Tensor) -> Tensor:
        """Apply elementwise dropout to `values` [rows, width]."""
        if not self.rate:
            return values
        mask = self._sample_dropout_mask(*values.shape, device=values.device)
        return values * mask.to(values.dtype)

    def embed(self, embedding: Embedding) -> Tensor:
        """Return the embeddings [rows, width], with dropout if `embedding` has it."""
        vectors = super().embed(embedding)
        return self.dropout(vectors) if embedding.dropout else vectors

    def operand(self, values: Tensor, linear_name: str) -> Tensor:
        """Apply dropout with one mask per sequence (Gal and Ghahramani 2016), as Nematus does."""
        if not self.rate:
            return values
        if linear_name not in self._sequence_masks:
            sequence_count = int((self.tokens.positions == 0).sum())
            self._sequence_masks[linear_name] = self._sample_dropout_mask(
                sequence_count, values.shape[1], device=values.device
            )
        masks = self._sequence_masks[linear_name]
        if self.steps:  # in a scan, each row is a sequence, in the same order at every step
            return values * masks[: len(values)]
        _, positions = self.get_token_tensors(None, values.device)
        sequence_indices = (positions == 0).cumsum(0) - 1
        return values * masks[sequence_indices]

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm | None, keep_normalized: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream and norm(residual + dropout(update))."""
        if update is not None:
            update = self.dropout(update)
        return super().add_norm(residual, update, norm, keep_normalized)

    def loss_gradient(
        self,
        head: OutputProjection,
        hidden: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        objective: Objective,
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the token losses, and its gradient [rows, width].

        Rows are processed in blocks, so that the logits of a whole batch are never in memory.
        """
        copy_count = 2 if objective.r_drop else 1
        smoothing = objective.label_smoothing
        hidden = hidden.detach().requires_grad_()
        target_ids = targets.long().view(copy_count, -1, 1)
        token_weights = token_weights.view(copy_count, -1)
        row_count = target_ids.shape[1]
        block_size = max(1, LOGITS_PER_BLOCK // len(self.weights[head.table]) // copy_count)
        total_loss = torch.zeros((), device=hidden.device)
        for start in range(0, row_count, block_size):
            block = slice(start, start + block_size)
            block_hidden = hidden.view(copy_count, row_count, -1)[:, block]
            # [copies, rows, vocabulary]
            log_probs = functional.log_softmax(compute_logits(self.weights, head, block_hidden), -1)
            losses = (smoothing - 1) * log_probs.gather(2, target_ids[:, block])[..., 0]
            losses = losses - smoothing * log_probs.mean(-1)
            if objective.r_drop:  # the symmetric Kullback-Leibler divergence (Liang et al. 2021)
                first, second = log_probs
                divergence = ((first.exp() - second.exp()) * (first - second)).sum(-1) / 2
                losses = losses + objective.r_drop * divergence
            loss = (losses * token_weights[:, block]).sum()
            loss.backward()
            total_loss += loss.detach()
        assert hidden.grad is not None
        return total_loss, hidden.grad
