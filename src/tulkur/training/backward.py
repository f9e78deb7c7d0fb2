"""The forward and backward pass over one micro-batch, in eager PyTorch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tulkur.networks.base import NetworkConfig
from tulkur.ops.interface import Floats, Ints
from tulkur.ops.memory import release_unused_memory
from tulkur.ops.reference.cache_view import Cache, ReferenceView
from tulkur.ops.reference.training import Objective, TrainingOps
from tulkur.training.batches import PackedBatch, get_sequence_lengths, make_padding_examples
from tulkur.training.dataset import Example
from tulkur.training.distributed import DistributedContext
from tulkur.training.gradients import GradientBuffer
from tulkur.training.hyperparameters import Hyperparameters
from tulkur.training.lora import add_lora_support
from tulkur.training.micro_batch import MicroBatch, ViewFactory, run_forward_pass

# oneDNN generates code for each new GEMM shape, so token counts are padded to a multiple of this.
BFLOAT16_TOKEN_MULTIPLE = 32


class EagerBackend:
    """Computes the loss of a micro-batch and accumulates its gradients. It is thread-safe."""

    MAX_WORKERS = 8  # each thread holds a copy of the gradients, and all contend for the GIL

    def __init__(
        self,
        config: NetworkConfig,
        hyperparameters: Hyperparameters,
        alignment_loss_weight: float,
        context: DistributedContext,
    ) -> None:
        self.config = config
        self.network = config.build()
        self.dropout = hyperparameters.dropout
        self.objective = Objective(hyperparameters.label_smoothing, hyperparameters.r_drop)
        self.alignment_loss_weight = alignment_loss_weight
        self.uses_lora = hyperparameters.lora_rank > 0
        self.device = context.device
        self.dtype = context.dtype
        self.ops_class = TrainingOps
        if self.device.type == "cpu" and self.dtype != torch.float16:
            from tulkur.ops.cpu.training import FusedTrainingOps

            self.ops_class = FusedTrainingOps

    def make_padding(self, examples: Sequence[Example]) -> list[Example]:
        """Return zero-weight examples to append to a micro-batch, so that its shapes recur."""
        if self.device.type != "cpu" or self.dtype != torch.bfloat16:
            return []
        multiple = self.config.clamp_length(BFLOAT16_TOKEN_MULTIPLE)
        token_counts = get_sequence_lengths(examples, self.config.input_stream_count).sum(1)
        return make_padding_examples(1, multiple - token_counts % multiple)

    def run_forward_backward(
        self, micro_batch: MicroBatch, loss_weights: Floats, buffer: GradientBuffer
    ) -> Tensor:
        """Add the gradients to `buffer`, and return the summed loss as a scalar.

        `loss_weights` [target_tokens] multiplies each token's loss.
        """

        def make_view(layout_index: int, cache: Cache) -> ReferenceView:
            return ReferenceView(micro_batch.attention_metadata[layout_index], cache, self.device)

        ops_class = self._extend_ops_class(self.ops_class)
        ops = [
            ops_class(buffer.leaves, tokens, self.dropout, seed)
            for tokens, seed in zip(micro_batch.tokens, micro_batch.dropout_seeds, strict=True)
        ]
        return self._run_autograd(
            micro_batch.packed._replace(weights=loss_weights),
            ops,
            make_view,
            torch.from_numpy(micro_batch.packed.target).to(self.device),
            torch.from_numpy(loss_weights).to(self.device),
        )

    def release_memory(self) -> None:
        """Free cached device memory after an out-of-memory error."""
        release_unused_memory(self.device)

    def _extend_ops_class[OpsClass: type](self, ops_class: OpsClass) -> OpsClass:
        return add_lora_support(ops_class) if self.uses_lora else ops_class

    def _run_autograd(
        self,
        packed: PackedBatch,
        ops: Sequence[TrainingOps],
        make_view: ViewFactory,
        target_ids: Tensor,
        loss_weights: Tensor,
    ) -> Tensor:
        """Accumulate the gradients and return the loss. The tensors are `packed`'s, on device."""
        need_weights = len(packed.links) > 0
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden_states, attention_weights = run_forward_pass(
                self.config, self.network, ops, make_view, need_weights
            )
            loss, hidden_gradient = ops[-1].loss_gradient(
                self.config.head, hidden_states, target_ids, loss_weights, self.objective
            )
        outputs = [hidden_states]
        output_gradients = [hidden_gradient]
        if attention_weights is not None:
            alignment_loss = compute_alignment_loss(
                attention_weights, packed.links, packed.weights * self.alignment_loss_weight
            )
            outputs.append(alignment_loss)
            output_gradients.append(torch.ones_like(alignment_loss))
        if hidden_states.requires_grad:
            torch.autograd.backward(outputs, output_gradients)
        return loss


def compute_alignment_loss(attention_weights: Tensor, links: Ints, loss_weights: Floats) -> Tensor:
    """Return the cross-entropy between attention and alignment links (Chen et al. 2016).

    Args:
        attention_weights: [target_tokens, source_length].
        links: [links, 2], each a source position and a target token index.
        loss_weights: [target_tokens]. A token's weight is divided equally among its links.
    """

    def to_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values)).to(attention_weights.device)

    source_positions, target_indices = links.T
    link_counts = np.bincount(target_indices)[target_indices]
    link_weights = to_device((loss_weights[target_indices] / link_counts).astype(np.float32))
    probabilities = attention_weights[to_device(target_indices), to_device(source_positions)]
    return -(link_weights * torch.log(probabilities.float() + 1e-6)).sum()
